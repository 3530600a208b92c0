"""One call of a layer, whatever the order and the names of its arguments."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qonnx_core.algorithms.layer_input import Window
from qonnx_core.graph.layers import suits_sub_pixel_form

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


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
    "embedding_bag": _Layout(("input", "weight"), 0, 1, None, 0),
    "addmm": _Layout(("input", "mat1", "mat2"), 1, 2, 0, 1),
    "matmul": _Layout(("input", "other"), 0, 1, None, 1),
    "mm": _Layout(("input", "mat2"), 0, 1, None, 1),
}
# A convolution's arguments after its bias, in order, with their defaults.
_CONV_OPTIONS = {"stride": 1, "padding": 0, "dilation": 1}
_TRANSPOSED_OPTIONS = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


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
        self.axis = layout.axis
        # A scaled addmm would scale a correction too.
        self.takes_bias = layout.bias is not None and not {"alpha", "beta"} & kwargs.keys()
        self._is_transposed = operator.startswith("conv_transpose")
        self._is_lookup = operator.startswith("embedding")

    def run(self, x: Tensor, weight: Tensor, extra_bias: Tensor | None = None) -> Tensor:
        args, layout = list(self._args), self._layout
        args[layout.x], args[layout.weight] = x, weight
        if extra_bias is not None and layout.bias is not None:
            extra_bias = extra_bias.to(weight.dtype)
            args[layout.bias] = extra_bias if self.bias is None else self.bias + extra_bias
        return self._func(*args, **self._kwargs)

    def without_input(self) -> "LayerCall":
        """A copy that keeps no activation alive."""
        call = copy.copy(self)
        call.x, call._args = self.x.new_empty(0), []
        return call

    def scaled_input(self, factors: Tensor | None) -> Tensor:
        """With each channel times its factor. An embedding has its result scaled instead."""
        if factors is None or self._is_lookup:
            return self.x
        return (self.x * factors.reshape(-1, *[1] * (self.weight.ndim - 2))).to(self.x.dtype)

    def scaled_result(self, result: Tensor, factors: Tensor | None) -> Tensor:
        if factors is None or not self._is_lookup:
            return result
        return (result * factors).to(result.dtype)

    def scaled_weight(self, factors: Tensor | None) -> Tensor:
        """Divided by the factors, to make up for them."""
        weight = self.weight
        if factors is None:
            return weight
        if self.axis:
            return (weight / factors.reshape(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)
        factors = factors.reshape(-1, weight.shape[1], *[1] * (weight.ndim - 2))
        if len(factors) > 1:
            factors = factors.repeat_interleave(len(weight) // len(factors), 0)
        return (weight / factors).to(weight.dtype)

    @property
    def has_sub_pixel_form(self) -> bool:
        """Whether it is a transposed convolution that a file can run in integers."""
        if not self._is_transposed or (window := self.window()) is None:
            return False
        return suits_sub_pixel_form(window.strides, window.dilations, self._options()["groups"])

    def _options(self) -> dict[str, Any]:
        defaults = _TRANSPOSED_OPTIONS if self._is_transposed else _CONV_OPTIONS
        return defaults | dict(zip(defaults, self._args[3:], strict=False)) | self._kwargs

    def window(self) -> Window | None:
        """That of a convolution."""
        if not (rank := self.weight.ndim - 2):
            return None
        given = self._options()
        strides, dilations = (_for_each_axis(given[name], rank) for name in ("stride", "dilation"))
        if given["padding"] == "same":
            totals = [d * (n - 1) for d, n in zip(dilations, self.weight.shape[2:], strict=True)]
            return Window(strides, dilations, tuple((n // 2, n - n // 2) for n in totals))
        pads = _for_each_axis(0 if given["padding"] == "valid" else given["padding"], rank)
        extra = _for_each_axis(given.get("output_padding", 0), rank)
        sides = tuple((n, n - more) for n, more in zip(pads, extra, strict=True))
        return Window(strides, dilations, sides, self._is_transposed)


def recurrent_weights(args: tuple[Any, ...]) -> tuple[int, list[Tensor]]:
    """Where the weights and biases stand among the arguments, and those. Packing adds one."""
    index = 2 if isinstance(args[3], bool) else 3
    return index, args[index]


def _for_each_axis(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(map(int, value)) if isinstance(value, tuple | list) else (int(value),)
    return values * rank if len(values) == 1 else values
