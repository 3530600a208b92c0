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
        self._layout = layout = _LAYOUTS[operator[:-2] if operator.startswith("conv") else operator]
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

    def by_channel(self, y: Tensor) -> Tensor:
        """Its input or its result, with a column for each channel."""
        y = y.movedim(1 - self.weight.ndim, -1)
        return y.reshape(-1, y.shape[-1])

    def smoothed(self, factors: Tensor | None) -> tuple[Tensor, Tensor]:
        """The input with each channel times its factor, and the weight that makes up for it."""
        x, weight = self.x, self.weight
        # Elsewhere it is cheaper to multiply than to look.
        if factors is None or (factors.is_cpu and (factors == 1).all()):
            return x, weight
        factors = factors.reshape(-1, *[1] * (weight.ndim - 2))
        divided = weight / (factors[:, None] if self.axis else factors)
        return (x * factors).to(x.dtype), divided.to(weight.dtype)
