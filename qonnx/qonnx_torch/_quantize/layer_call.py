"""One call of a layer, whatever the order and the names of its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class _Layout:
    names: tuple[str, ...]
    x: int
    weight: int
    bias: int | None
    # Where the output channels lie in the weight.
    axis: int


_LAYOUTS = {
    "conv": _Layout(("input", "weight", "bias"), 0, 1, 2, 0),
    "conv_transpose": _Layout(("input", "weight", "bias"), 0, 1, 2, 1),
    "linear": _Layout(("input", "weight", "bias"), 0, 1, 2, 0),
    "embedding": _Layout(("input", "weight"), 0, 1, None, 0),
    "addmm": _Layout(("input", "mat1", "mat2"), 1, 2, 0, 1),
    "matmul": _Layout(("input", "other"), 0, 1, None, 1),
    "mm": _Layout(("input", "mat2"), 0, 1, None, 1),
}


class LayerCall:
    def __init__(
        self, operator: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._is_conv = operator.startswith("conv")
        self._layout = layout = _LAYOUTS[operator[:-2] if self._is_conv else operator]
        self._func, self._kwargs = func, dict(kwargs)
        self._args = [*args, *(self._kwargs.pop(name, None) for name in layout.names[len(args) :])]
        self.x: Tensor = self._args[layout.x]
        self.weight: Tensor = self._args[layout.weight]
        self.bias: Tensor | None = None if layout.bias is None else self._args[layout.bias]
        self.axis, self.takes_bias = layout.axis, layout.bias is not None

    def run(self, x: Tensor, weight: Tensor, extra_bias: Tensor | None = None) -> Tensor:
        args, layout = list(self._args), self._layout
        args[layout.x], args[layout.weight] = x, weight
        if extra_bias is not None and layout.bias is not None:
            extra_bias = extra_bias.to(weight.dtype)
            args[layout.bias] = extra_bias if self.bias is None else self.bias + extra_bias
        return self._func(*args, **self._kwargs)

    def by_channel(self, result: Tensor) -> Tensor:
        """`result` with a column for each output channel."""
        result = result.movedim(1 - self.weight.ndim, -1) if self._is_conv else result
        return result.reshape(-1, result.shape[-1])
