"""The quantizers of one model. Placement creates them, and the algorithms fill in their numbers.

An array or a code that is None is one that the quantizer may not have.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class PlannedActivation:
    bits: int
    # Whether a later ReLU drops the negative values anyway.
    positive_only: bool = False
    # Whether a rule has fixed its bounds.
    is_pinned: bool = False
    is_symmetric: bool = False
    name: str = ""
    bounds: np.ndarray = field(default_factory=lambda: np.array([0, 1], np.float32))
    # Its largest code, if it may give up part of its range.
    reduced_code: int | None = None

    @classmethod
    def for_input(cls, bits: int, bounds: tuple[float, float] | None) -> "PlannedActivation":
        if bounds is None:
            return cls(bits)
        return cls(bits, is_pinned=True, bounds=np.array(bounds, np.float32))

    @property
    def max_code(self) -> int:
        return self.reduced_code or 2**self.bits - 1


# A number is the largest code of a quantizer that the model brought along.
Source = PlannedActivation | int


@dataclass(eq=False)
class PlannedLayer:
    """It computes `layer(x * smoothing, round(weight / smoothing)) + bias`."""

    scope: str
    # 0 if the model rounds the weight by itself.
    weight_bits: int
    # The largest code of a dynamic input, or 0.
    dynamic_code: int = 0
    # What rounds its input and its result. A layer that is called twice can have several.
    sources: list[Source] = field(default_factory=list)
    results: list[PlannedActivation] = field(default_factory=list)
    # The largest input code, if a pair of products could saturate. It bounds the weight's codes.
    saturating_code: int | None = None
    smoothing: np.ndarray | None = None
    bias: np.ndarray | None = None

    @property
    def planned_sources(self) -> list[PlannedActivation]:
        return [s for s in dict.fromkeys(self.sources) if isinstance(s, PlannedActivation)]

    @property
    def max_input_code(self) -> int:
        """0 for a float input."""
        codes = (s if isinstance(s, int) else s.max_code for s in self.sources)
        # A dynamic quantizer can give one code more than its range has.
        return min(self.dynamic_code + 1, 255) if self.dynamic_code else max(codes, default=0)


@dataclass
class Plan:
    activations: list[PlannedActivation]
    layers: list[PlannedLayer]
