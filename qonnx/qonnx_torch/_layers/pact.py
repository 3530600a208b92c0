"""A quantizer that learns where to clip (Choi et al., arXiv 1805.06085), in its general form."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError
from qonnx_torch._layers.functional import pact

Bound = float | Sequence[float] | Tensor


class PACT(nn.Module):
    """Rounds to evenly spaced levels from `low` to `high`, and learns those bounds.

        k = clamp(floor((x - low) / (step * scale) + 0.5), 0, levels - 1)
        y = low + step * scale * k,     where step * scale = (high - low) / (levels - 1)

    The gradient reaches `x` on [low, high), `low` from where x < low, and `high` from where
    x >= high.

    Args:
        bits: From 1 to 16.
        clip: The starting value of `high`, or of `-low` if signed. A vector gives each channel
            its own.
        signed: Learn `low` alone, and mirror it: `high` is `-low`, less one level if the count
            is even and zero is one of them.
        rounding: "nearest", or "floor" to leave out the 0.5.
        levels: Fewer than `2 ** bits`, such as 3 for ternary weights.
        step: 2 puts a signed grid on the odd multiples of `scale`, without zero. It is 2 for two
            signed levels, and 1 otherwise.
        low: Learn an unsigned grid's lower bound too, from this value. Otherwise it stays 0.
        channels: Give this many channels a bound each.
        axis: Where the channels lie: 1 for activations, 0 for weights.
        clip_gradient: False lets the gradient reach `x` outside the bounds too.
    """

    _version = 1

    def __init__(
        self,
        bits: int = 4,
        clip: Bound = 6.0,
        signed: bool = False,
        rounding: Literal["nearest", "floor"] = "nearest",
        *,
        levels: int | None = None,
        step: int | None = None,
        low: Bound | None = None,
        channels: int | None = None,
        axis: int = 1,
        clip_gradient: bool = True,
    ) -> None:
        super().__init__()
        self.bits = check_integer("PACT's bits", bits, 1, 16)
        self.levels = 2**self.bits
        if levels is not None:
            self.levels = check_integer("PACT's levels", levels, 2, self.levels)
        self.step = 2 if signed and self.levels == 2 else 1
        if step is not None:
            self.step = check_integer("PACT's step", step, 1, 2)
        if self.step == 2 and (not signed or self.levels % 2):
            raise QonnxError("PACT's step=2 needs signed=True and an even number of levels.")
        if rounding not in ("nearest", "floor"):
            raise QonnxError(f"Expected PACT's rounding to be 'nearest' or 'floor': {rounding!r}.")
        if signed and low is not None:
            raise QonnxError("A signed PACT starts at low = -clip. Leave out low, or signed.")
        self.signed, self.rounding, self.clip_gradient = signed, rounding, clip_gradient
        self.axis = check_integer("PACT's axis", axis, -64, 63)

        start, end = _starting_bounds(0.0 if low is None else low, clip, channels)
        self.low = nn.Parameter(-end if signed else start) if signed or low is not None else None
        self.high = None if signed else nn.Parameter(end)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest level, in float32."""
        if self.high is not None:
            high = self.high.float()
            return torch.zeros_like(high) if self.low is None else self.low.float(), high
        assert self.low is not None
        low = self.low.float()
        mirrored = self.levels % 2 == 1 or self.step == 2
        return low, -low if mirrored else -low * ((self.levels - 2) / self.levels)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise QonnxError(f"PACT expected floats, but got {x.dtype}. Convert with .float().")
        low, high = self.bounds()
        if low.ndim:
            if not -x.ndim <= self.axis < x.ndim or x.shape[self.axis] != len(low):
                raise QonnxError(
                    f"PACT expected {len(low)} channels on axis {self.axis}, but got shape "
                    f"{list(x.shape)}. Set its channels and axis to match."
                )
            shape = [-1] + [1] * (x.ndim - 1 - self.axis % x.ndim)
            low, high = low.reshape(shape), high.reshape(shape)
        return pact(x, low, high, self.levels, self.rounding == "nearest", self.clip_gradient)

    def extra_repr(self) -> str:
        text = f"bits={self.bits}, signed={self.signed}, rounding={self.rounding!r}"
        text += f", levels={self.levels}" if self.levels != 2**self.bits else ""
        text += ", step=2" if self.step == 2 else ""
        bound = self.bounds()[0]
        return text + (f", channels={len(bound)}, axis={self.axis}" if bound.ndim else "")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        if (version := metadata.get("version", 1)) > self._version:
            raise QonnxError(
                f"The checkpoint's PACT '{prefix.rstrip('.')}' has format version {version}, but "
                f"this release reads up to {self._version}. Upgrade qonnx-toolchain."
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def _starting_bounds(low: Bound, clip: Bound, channels: int | None) -> tuple[Tensor, Tensor]:
    shape = () if channels is None else (check_integer("PACT's channels", channels, 1, 2**31),)
    try:
        bounds = [torch.as_tensor(bound, dtype=torch.float32).detach() for bound in (low, clip)]
        shape = torch.broadcast_shapes(shape, *(bound.shape for bound in bounds))
    except (RuntimeError, TypeError, ValueError):
        shape = (0,)
    if len(shape) > 1 or 0 in shape:
        raise QonnxError(
            "Expected PACT's clip and low to be numbers, or vectors with one for each channel."
        )
    start, end = (bound.expand(shape).clone() for bound in bounds)
    if not end.is_meta and not (torch.isfinite(end - start).all() and (end > start).all()):
        raise QonnxError(f"Expected PACT's clip to be finite and above {low}, but got {clip}.")
    return start, end
