"""Record the codes of a dynamic quantizer, alone or at each step of a recurrence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qonnx_core.formats.record import FLOAT_NOISE, RecordedActivation
from qonnx_core.scheme.quantizers import PACKED
from qonnx_torch._layers.dynamic import QUANTIZE_IN_BLOCKS, RECUR, block_steps, dynamic_steps


def record_dynamic(target: Any, args: Any, result: Tensor) -> RecordedActivation | None:
    if target is QUANTIZE_IN_BLOCKS:
        return RecordedActivation.of_blocks(block_steps(args[0], args[-1])[0].numpy())
    if not (max_code := args[-1]):
        return None
    if target is not RECUR:
        return RecordedActivation(*_codes_and_margins(*args), FLOAT_NOISE * max_code)
    from_x, first, weight, _, cell, _ = args
    states = torch.cat([first[None], result[:-1]])[..., : weight.shape[1]]
    if cell.endswith(PACKED):
        states = states * from_x[..., -1:]
    codes, margins = zip(*(_codes_and_margins(h, h, max_code) for h in states), strict=True)
    return RecordedActivation(np.stack(codes), np.stack(margins), FLOAT_NOISE * max_code)


def _codes_and_margins(x: Tensor, ranged: Tensor, max_code: int) -> tuple[np.ndarray, np.ndarray]:
    steps, _, zero_point = dynamic_steps(x, ranged, max_code)
    codes = (steps.round() + zero_point).clamp(0, 255).to(torch.uint8)
    return codes.numpy(), (steps % 1 - 0.5).abs().half().numpy()
