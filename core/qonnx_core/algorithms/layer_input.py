"""One call of a convolution or a linear layer, seen as a product of matrices."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Window:
    """How a convolution slides over its input, for each spatial axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # Before and after.
    pads: tuple[tuple[int, int], ...]
    # Then the strides spread the input, and the pads crop the result, or extend it if negative.
    is_transposed: bool = False


@dataclass(frozen=True)
class LayerInput:
    """What a layer is given, in float32 and without NaN or infinity.

    A linear layer has `x` as [rows, channels], and no window. A convolution has it as
    [batch, channels, ...]. Either has its output channels first in `weight`.
    """

    x: np.ndarray
    weight: np.ndarray
    window: Window | None = None

    @property
    def groups(self) -> int:
        return int(self.x.shape[1] // self.weight.shape[1])

    @property
    def matrix(self) -> np.ndarray:
        """The weight as [groups, outputs, columns]."""
        return self.weight.reshape(self.groups, len(self.weight) // self.groups, -1)

    @property
    def row_count(self) -> int:
        """How many results each output channel has."""
        if self.window is None:
            return len(self.x)
        window = self.window
        axes = zip(self.x.shape[2:], self._spans(), window.pads, window.strides, strict=True)
        if window.is_transposed:
            return len(self.x) * math.prod((n - 1) * s + span - sum(p) for n, span, p, s in axes)
        return len(self.x) * math.prod((n + sum(p) - span) // s + 1 for n, span, p, s in axes)

    def rows(self, most: int, seed: int = 0) -> np.ndarray:
        """What `matrix` multiplies, as [groups, rows, columns]. A seed always draws the same."""
        chosen = np.arange(count := self.row_count)
        if count > most:
            chosen = np.sort(np.random.default_rng(seed).choice(count, most, replace=False))
        patches = self._patches(self.x)
        positions = patches.shape[: self.x.ndim - 1]
        rows = patches[np.unravel_index(chosen, positions)]
        return rows.reshape(len(chosen), self.groups, -1).swapaxes(0, 1)

    def mean_row(self) -> np.ndarray:
        """The mean of all rows, padding included, as [groups, 1, columns]."""
        patches = self._patches(
            self.x.mean(0, np.float64 if self.window is None else None, keepdims=True)
        )
        return patches.mean(tuple(range(self.x.ndim - 1)), np.float64).reshape(self.groups, 1, -1)

    def by_column(self, factors: np.ndarray | None) -> np.ndarray:
        return by_column(factors, self.groups, math.prod(self.weight.shape[2:]))

    def _spans(self) -> list[int]:
        assert self.window is not None
        sizes = zip(self.weight.shape[2:], self.window.dilations, strict=True)
        return [(size - 1) * dilation + 1 for size, dilation in sizes]

    def _patches(self, x: np.ndarray) -> np.ndarray:
        """A view, as [batch, positions..., channels, kernel...]."""
        if (window := self.window) is None:
            return x
        if window.is_transposed:
            x = self._spread(x, window)
            steps = (1,) * x.ndim + tuple(-dilation for dilation in window.dilations)
        else:
            x = np.pad(x, ((0, 0), (0, 0), *window.pads)) if any(map(any, window.pads)) else x
            steps = (1, 1, *window.strides, *window.dilations)
        view = sliding_window_view(x, tuple(self._spans()), tuple(range(2, x.ndim)))
        return np.moveaxis(view[tuple(slice(None, None, step) for step in steps)], 1, x.ndim - 1)

    def _spread(self, x: np.ndarray, window: Window) -> np.ndarray:
        """With zeros between and around its values, for a flipped kernel to slide over."""
        sizes, places, kept = [], [slice(None)] * 2, [slice(None)] * 2
        axes = zip(x.shape[2:], self._spans(), window.pads, window.strides, strict=True)
        for n, span, (before, after), stride in axes:
            end = span + (n - 1) * stride
            sizes.append(end + span - 1 - min(after, 0))
            places.append(slice(span - 1, end, stride))
            kept.append(slice(before, sizes[-1] - max(after, 0)))
        spread = np.zeros((*x.shape[:2], *sizes), x.dtype)
        spread[tuple(places)] = x
        return spread[tuple(kept)]


def by_column(factors: np.ndarray | None, groups: int, kernel_size: int) -> np.ndarray:
    """A factor for each input channel, as [groups, 1, columns]. None stands for ones."""
    if factors is None:
        return np.ones((1, 1, 1), np.float32)
    return factors.repeat(kernel_size).reshape(groups, 1, -1)
