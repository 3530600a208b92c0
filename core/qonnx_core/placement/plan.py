"""The quantizers of one model. Placement creates them, and the algorithms fill in their numbers.

An array or a code that is None is one that the quantizer may not have.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from qonnx_core.placement.graph import ANY_VALUE
from qonnx_core.placement.grids import activation_grid
from qonnx_core.scheme.grid import Grid

# "auto" is GPTQ if a trial shows that it pays.
WeightRounding = Literal["auto", "gptq", "nearest"]


@dataclass(eq=False)
class PlannedActivation:
    """It rounds `x * factors`, and divides the result by them."""

    bits: int
    # Whether a later ReLU drops the negative values anyway.
    positive_only: bool = False
    # Whether a rule has fixed its bounds.
    is_pinned: bool = False
    is_symmetric: bool = False
    bounds: np.ndarray = field(default_factory=lambda: np.array([0, 1], np.float32))
    # Its largest code, if it may give up part of its range.
    reduced_code: int | None = None
    # For each channel, shaped to broadcast against the tensor.
    factors: np.ndarray | None = None
    # Its readers are flat beyond these bounds, so no level is spent there.
    live_range: tuple[float, float] = ANY_VALUE
    # What is added to it, if all that reads it is that sum, and then a ReLU.
    addend: "PlannedActivation | None" = field(default=None, repr=False)

    @classmethod
    def for_input(cls, bits: int, bounds: tuple[float, float] | None) -> "PlannedActivation":
        if bounds is None:
            return cls(bits)
        return cls(bits, is_pinned=True, bounds=np.array(bounds, np.float32))

    @property
    def max_code(self) -> int:
        return self.reduced_code or 2**self.bits - 1

    def live_part(self, x: np.ndarray) -> np.ndarray:
        """`x`, clipped as far as no reader can tell."""
        bounds = (0, np.inf) if self.positive_only else self.live_range
        return x if bounds == ANY_VALUE else x.clip(*bounds)

    def grid(self, bounds: np.ndarray, max_code: int) -> Grid:
        return activation_grid(bounds, max_code, self.is_symmetric)


# A number is the largest code of a quantizer that the model brought along.
Source = PlannedActivation | int


@dataclass(frozen=True, eq=False)
class FittedWeight:
    """A weight that was moved so that plain rounding on `grid` gives the chosen codes.

    Both have a row for each output channel, and include the smoothing.
    """

    values: np.ndarray
    grid: Grid


@dataclass(eq=False)
class PlannedLayer:
    """It computes `layer(x * smoothing, round(weight / smoothing)) + bias`."""

    scope: str
    # 0 if the model rounds the weight by itself.
    weight_bits: int
    # 0 for one scale in each output channel.
    group_size: int = 0
    # The largest code of a dynamic input, or 0.
    dynamic_code: int = 0
    # What rounds its input and its result. A layer that is called twice can have several.
    sources: list[Source] = field(default_factory=list)
    results: list[PlannedActivation] = field(default_factory=list)
    rounding: WeightRounding = "nearest"
    # Whether another layer reads its weight. The file stores that once if both round it alike.
    shares_weight: bool = False
    # For an embedding, the head whose rounded weight it reads.
    tied_to: "PlannedLayer | None" = None
    # The largest input code, if a pair of products could saturate. It bounds the weight's codes.
    saturating_code: int | None = None
    smoothing: np.ndarray | None = None
    bias: np.ndarray | None = None
    fitted: FittedWeight | None = None

    @property
    def planned_sources(self) -> list[PlannedActivation]:
        return [s for s in dict.fromkeys(self.sources) if isinstance(s, PlannedActivation)]

    @property
    def max_input_code(self) -> int:
        """0 for a float input."""
        codes = (s if isinstance(s, int) else s.max_code for s in self.sources)
        # A dynamic quantizer can give one code more than its range has.
        return min(self.dynamic_code + 1, 255) if self.dynamic_code else max(codes, default=0)


Quantizer = PlannedActivation | PlannedLayer


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Activations that share their factors, and the layers that take those as their smoothing."""

    activations: list[PlannedActivation]
    readers: list[PlannedLayer]


@dataclass
class Plan:
    activations: list[PlannedActivation]
    layers: list[PlannedLayer]
    channel_groups: list[ChannelGroup]

    @property
    def quantizers(self) -> set[Quantizer]:
        return {*self.activations, *self.layers}

    @property
    def has_low_bits(self) -> bool:
        """Whether it rounds anything to fewer than 8 bits."""
        bits = [activation.bits for activation in self.activations]
        for layer in self.layers:
            bits += layer.weight_bits, layer.dynamic_code.bit_length()
        return any(0 < count < 8 for count in bits)

    def quantizers_by_scope(self) -> dict[str, set[Quantizer]]:
        """An activation that is another layer's input is that layer's to answer for."""
        inputs = {source for layer in self.layers for source in layer.planned_sources}
        found: dict[str, set[Quantizer]] = {}
        for layer in self.layers:
            own = found.setdefault(layer.scope, set())
            own.update([layer], layer.planned_sources, set(layer.results) - inputs)
        return found
