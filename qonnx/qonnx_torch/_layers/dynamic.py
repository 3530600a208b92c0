"""The operators that stand for dynamic quantization in a captured graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from qonnx_core.scheme.blocks import LARGEST_CODE, SMALLEST_PEAK
from qonnx_core.scheme.quantizers import PACKED, SMALLEST_SCALE
from qonnx_torch._support.devices import beside, widened


def dynamic_steps(x: Tensor, ranged: Tensor, max_code: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where `x` lies, in steps, and the scale and zero point that fit `ranged` to the codes."""
    low, high = map(widened, torch.cat([ranged.flatten(), ranged.new_zeros(1)]).aminmax())
    step = (high - low) / beside(high, max_code)
    zero_point = (
        (-low / step.clamp(min=torch.finfo(torch.float64).tiny)).round().float().to(x.device)
    )
    scale = step.float().clamp(min=SMALLEST_SCALE).to(x.device)
    return x * (1 / scale), scale, zero_point


@torch.library.custom_op("qonnx_toolchain::quantize_dynamically", mutates_args=())
def quantize_dynamically(x: Tensor, ranged: Tensor, max_code: int, name: str) -> Tensor:
    """Recognition fills in the name, here and in the others."""
    steps, scale, zero_point = dynamic_steps(x, ranged, max_code)
    return (steps.round().clamp(-zero_point, 255 - zero_point) * scale).contiguous()


@quantize_dynamically.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def block_steps(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """As in the core's `scheme/blocks.py`, on any device."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % block)).reshape(-1, block)
    peaks = blocks.abs().amax(1, keepdim=True).clamp(min=SMALLEST_PEAK)
    largest = beside(peaks, LARGEST_CODE).float()
    return blocks * (largest / peaks), peaks / largest


@torch.library.custom_op("qonnx_toolchain::quantize_in_blocks", mutates_args=())
def quantize_in_blocks(x: Tensor, width: int, block: int, name: str) -> Tensor:
    """`width` is the size of the last axis."""
    steps, scales = block_steps(x, block)
    levels = steps.round_().mul_(scales).view(*x.shape[:-1], width + -width % block)
    return levels[..., :width].contiguous()


@quantize_in_blocks.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def dynamic_linear(x: Tensor, weight: Tensor, bias: Tensor | None, max_code: int) -> Tensor:
    """A `max_code` of 0 leaves `x` as it is, as layers with float16 weights do."""
    return torch.nn.functional.linear(
        quantize_dynamically(x, x, max_code, "") if max_code else x, weight, bias
    )


def _lstm(from_x: Tensor, from_h: Tensor, state: Tensor) -> Tensor:
    admit, forget, candidate, emit = (from_x + from_h).chunk(4, -1)
    cell = forget.sigmoid() * state.chunk(2, -1)[1] + admit.sigmoid() * candidate.tanh()
    return torch.cat([emit.sigmoid() * cell.tanh(), cell], -1)


def _gru(from_x: Tensor, from_h: Tensor, state: Tensor) -> Tensor:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = from_x.chunk(3, -1), from_h.chunk(3, -1)
    new = (new_x + new_h * (reset_x + reset_h).sigmoid()).tanh()
    return (state - new) * (keep_x + keep_h).sigmoid() + new


# From both products and the state to the next state. An LSTM's state is h, followed by c.
CELLS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_x, from_h, _: (from_x + from_h).tanh(),
    "rnn_relu": lambda from_x, from_h, _: (from_x + from_h).relu(),
}


@torch.library.custom_op("qonnx_toolchain::recur", mutates_args=())
def recur(
    from_x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, cell: str, max_code: int, name: str
) -> Tensor:
    """The state after each step along the first axis. Each step quantizes h anew.

    With a cell that ends in `PACKED`, a last column of `from_x` is 1 for the rows that take a step.
    """
    states = []
    for step in from_x:
        active, live = None, state
        if cell.endswith(PACKED):
            step, active, live = step[:, :-1], step[:, -1:], state * step[:, -1:]
        from_h = dynamic_linear(live[:, : weight.shape[1]], weight, bias, max_code)
        stepped = CELLS[cell.removesuffix(PACKED)](step, from_h, live)
        states.append(state := stepped if active is None else stepped.where(active > 0, state))
    return torch.stack(states)


@recur.register_fake
def _(from_x: Tensor, state: Tensor, *_: object) -> Tensor:
    return state.new_empty(from_x.shape[0], *state.shape)


QUANTIZE_DYNAMICALLY = torch.ops.qonnx_toolchain.quantize_dynamically.default
QUANTIZE_IN_BLOCKS = torch.ops.qonnx_toolchain.quantize_in_blocks.default
RECUR = torch.ops.qonnx_toolchain.recur.default
DYNAMIC_OPERATORS = (QUANTIZE_DYNAMICALLY, QUANTIZE_IN_BLOCKS, RECUR)
