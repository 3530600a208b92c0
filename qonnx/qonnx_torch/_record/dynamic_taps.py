"""Record the codes of a dynamic quantizer, alone or at each step of a recurrence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qonnx_runtime._parity.record import FLOAT_NOISE, Tap
from qonnx_torch._capture.flows.dynamic import RECUR, dynamic_steps


def tap_dynamic(target: Any, args: Any, result: Tensor) -> Tap | None:
    if not (top := args[-1]):
        return None
    if target is not RECUR:
        return Tap(*_codes_and_margins(*args), FLOAT_NOISE * top)
    _, first, weight, *_ = args
    states = torch.cat([first[None], result[:-1]])[..., : weight.shape[1]]
    codes, margins = zip(*(_codes_and_margins(h, h, top) for h in states), strict=True)
    return Tap(np.stack(codes), np.stack(margins), FLOAT_NOISE * top)


def _codes_and_margins(x: Tensor, ranged: Tensor, top: int) -> tuple[np.ndarray, np.ndarray]:
    steps, _, zero_point = dynamic_steps(x, ranged, top)
    codes = (steps.round() + zero_point).clamp(0, 255).to(torch.uint8)
    return codes.numpy(), (steps % 1 - 0.5).abs().half().numpy()
