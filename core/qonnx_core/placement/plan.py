"""The quantizers of one model. Placement creates them, and the algorithms fill in their numbers.

An array or a code that is None is one that the quantizer may not have.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from qonnx_core.placement.graph import ANY_VALUE
from qonnx_core.placement.grids import activation_grid, weight_grid
from qonnx_core.scheme.grid import Grid

# For a planned layer, "auto" is GPTQ on that layer alone, if its statistics promise a gain.
WeightRounding = Literal["auto", "gptq", "learned", "nearest"]
# Of NumPy or of a framework.
Array = TypeVar("Array", bound=Any)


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
    # If it has other factors than the tensor that it is computed from, channel by channel: that
    # tensor's quantizer, and that of the gate by which it is multiplied.
    origin: "PlannedActivation | None" = field(default=None, repr=False)
    gate: "PlannedActivation | None" = field(default=None, repr=False)
    # The layer whose own input it is. It then comes after that layer's smoothing.
    reader: "PlannedLayer | None" = field(default=None, repr=False)
    # The same in every plan for one model.
    name: Hashable = None

    @classmethod
    def for_input(cls, bits: int, bounds: tuple[float, float] | None) -> "PlannedActivation":
        if bounds is None:
            return cls(bits)
        return cls(bits, is_pinned=True, bounds=np.array(bounds, np.float32))

    @property
    def max_code(self) -> int:
        return self.reduced_code or 2**self.bits - 1

    @property
    def live_bounds(self) -> tuple[float, float]:
        """Clipping to these changes nothing for any reader."""
        return (0, np.inf) if self.positive_only else self.live_range

    def felt_errors(self, x: Array, levels: Array) -> Array:
        """The errors of rounding `x`, as far as any reader can tell."""
        bounds = self.live_bounds
        if self.addend is not None:
            bounds = float(self.bounds[0] / self.channel_factors.max()), bounds[1]
        return levels.clip(*bounds) - x.clip(*bounds)

    @property
    def channel_factors(self) -> np.ndarray:
        """What each channel is multiplied by before it is rounded, or a single 1."""
        factors = self.factors if self.reader is None else self.reader.smoothing
        return np.ones(1, np.float32) if factors is None else factors.ravel()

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
    # Whether it rounds its input as it runs, with a scale for each of the weight's groups.
    is_blockwise: bool = False
    # What rounds its input and its result. A layer that is called twice can have several.
    sources: list[Source] = field(default_factory=list)
    results: list[PlannedActivation] = field(default_factory=list)
    rounding: WeightRounding = "nearest"
    is_observed: bool = True
    # Whether another layer reads its weight. The file stores that once if both round it alike.
    shares_weight: bool = False
    # For an embedding, the head whose rounded weight it reads.
    tied_to: "PlannedLayer | None" = None
    # The largest input code, if a pair of products could saturate. It bounds the weight's codes.
    saturating_code: int | None = None
    smoothing: np.ndarray | None = None
    bias: np.ndarray | None = None
    fitted: FittedWeight | None = None
    # Whether zero has to be among the weight's levels, even if they are few.
    needs_zero: bool = False
    # The same in every plan for one model.
    name: Hashable = None

    def grid(self, rows: np.ndarray, saturating_code: int | None) -> Grid:
        """For rounding to nearest."""
        bits, size = self.weight_bits, self.group_size
        return weight_grid(rows, bits, saturating_code, size, self.needs_zero)

    @property
    def is_rounded_in_sequence(self) -> bool:
        return self.rounding in ("gptq", "learned")

    @property
    def needs_statistics(self) -> bool:
        """Whether anything about it is decided from its inputs."""
        has_numbers = self.bias is not None or self.rounding != "nearest"
        is_free = self.is_observed and self.tied_to is None
        return is_free and bool(self.sources or self.dynamic_code or has_numbers)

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
    """Activations that share their factors, and the layers that take those as their smoothing.

    The activations stand in the order in which they are computed.
    """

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

    @property
    def has_ranges_around_swishes(self) -> bool:
        """Whether it has a range for each channel on both sides of some swish or gate."""
        return any(activation.origin for activation in self.activations)

    def quantizers_by_scope(self) -> dict[str, set[Quantizer]]:
        """An activation that is another layer's input is that layer's to answer for."""
        inputs = {source for layer in self.layers for source in layer.planned_sources}
        found: dict[str, set[Quantizer]] = {}
        for layer in self.layers:
            own = found.setdefault(layer.scope, set())
            own.update([layer], layer.planned_sources, set(layer.results) - inputs)
        return found

    def noise_sources(self) -> dict[str, set[Quantizer]]:
        """The same, and the activations that no layer answers for."""
        found = self.quantizers_by_scope()
        rest = self.quantizers.difference(*found.values())
        return found | ({"(between layers)": rest} if rest else {})
