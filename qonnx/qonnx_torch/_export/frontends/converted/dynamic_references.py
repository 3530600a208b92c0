"""Float references for dynamic layers and embeddings, which take and give floats."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qonnx_core.scheme.quantizers import PACKED
from qonnx_torch._export.frontends import packing
from qonnx_torch._export.frontends.converted import packed
from qonnx_torch._export.frontends.converted.float_references import (
    CONVOLUTIONS,
    FloatReference,
    reference_in,
)
from qonnx_torch._layers.dynamic import CELLS, dynamic_linear, quantize_dynamically, recur
from qonnx_torch._support.torch_internals import outside_the_trace


def _top(reduce_range: bool) -> int:
    # QNNPACK ignores the option.
    return 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255


def _linear(x: Tensor, weights: Any, reduce_range: bool = False) -> Tensor:
    return dynamic_linear(x, *packed.unpack_linear(weights), _top(reduce_range))


def _cell(cell: str, x: Tensor, hidden: Any, for_x: Any, for_h: Any, *_: Any) -> Any:
    is_lstm = cell == "lstm"
    h, state = (hidden[0], torch.cat(list(hidden), -1)) if is_lstm else (hidden, hidden)
    state = CELLS[cell](_linear(x, for_x, True), _linear(h, for_h, True), state)
    return state.chunk(2, -1) if is_lstm else state


def _recurrent(cell: str, x: Tensor, *args: Any, **_: Any) -> tuple[Tensor, ...]:
    lengths = batch_first = None
    if packing.is_packed_call(args):
        batch_sizes, hidden, parameters, *options = args
        x, lengths = packing.pad(x, batch_sizes, whole=True)
    else:
        hidden, parameters, *options = args
        batch_first = options[5]
    is_bidirectional = options[4]
    first = torch.cat(list(hidden), -1) if cell == "lstm" else hidden
    x = x.transpose(0, 1) if batch_first else x
    active = None if lengths is None else packing.is_active(x.shape[0], lengths)[..., None].float()
    directions, last = 1 + is_bidirectional, []
    for layer in range(0, len(parameters), directions):
        outputs = []
        for backwards in range(directions):
            states, width = _one_direction(
                cell,
                x,
                first[layer + backwards],
                parameters[layer + backwards],
                bool(backwards),
                active,
            )
            last.append(states[-1])
            outputs.append((states.flip(0) if backwards else states)[..., :width])
        # What stands in the padding must not widen the next layer's range.
        x = torch.cat(outputs, -1) if active is None else torch.cat(outputs, -1) * active
    x = x if lengths is None else packing.rows_of(x, lengths)
    return x.transpose(0, 1) if batch_first else x, *torch.stack(last).split(width, -1)


def _one_direction(
    cell: str, x: Tensor, state: Tensor, parameters: Any, backwards: bool, active: Tensor | None
) -> tuple[Tensor, int]:
    with outside_the_trace():
        kind, _, _, flags, (for_x, for_h) = parameters.__getstate__()[0]
    max_code = 0 if kind == "quantized_fp16" else _top(any(flags))
    # PyTorch quantizes the whole input sequence at once.
    from_x = dynamic_linear(x, *packed.unpack_linear(for_x), max_code)
    weight, bias = packed.unpack_linear(for_h)
    bias = torch.zeros(len(weight)) if bias is None else bias
    if active is not None:
        from_x, cell = torch.cat([from_x, active], -1), cell + PACKED
    states = recur(from_x.flip(0) if backwards else from_x, state, weight, bias, cell, max_code, "")
    return states, weight.shape[1]


def _convolve(name: str, x: Tensor, weights: Any, reduce_range: bool = False) -> Tensor:
    """PyTorch rounds the result too, to the grid of the input."""
    max_code = _top(reduce_range)
    result = packed.convolve(name, quantize_dynamically(x, x, max_code, ""), weights)
    return quantize_dynamically(result, x, max_code, "")


_REFERENCES: dict[str, FloatReference] = {
    "linear_dynamic": _linear,
    "linear_dynamic_fp16": packed.linear,
    **{f"{name}_dynamic": partial(_convolve, name) for name in CONVOLUTIONS},
    **{f"quantized_{cell}_cell_dynamic": partial(_cell, cell) for cell in CELLS},
    **{f"quantized_{cell}": partial(_recurrent, cell) for cell in ("lstm", "gru")},
    **{f"embedding_{bits}": packed.embedding for bits in ("byte", "4bit")},
    **{f"embedding_bag_{bits}": packed.embedding_bag for bits in ("byte", "4bit")},
}


def dynamic_reference(name: str) -> FloatReference | None:
    if not name.startswith("quantized"):
        return None
    return reference_in(_REFERENCES, name.removeprefix("quantized::"))
