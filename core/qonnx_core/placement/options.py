"""The options that `quantize`, `quantize_onnx` and `calibrate` share. Their docstrings say more."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import WeightRounding
from qonnx_core.placement.rules import Mode, Rule, checked_bits
from qonnx_core.targets.registry import DEFAULT
from qonnx_core.targets.target import Target

Ranges = Literal["least_error", "min_max", "percentile"]
Attention = Literal["float", "integer"]
Metric = Callable[[Any], float]


@dataclass(frozen=True, kw_only=True)
class Options:
    weight_bits: int = 8
    activation_bits: int = 8
    # By scope.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    target: Target = DEFAULT
    ranges: Ranges = "least_error"
    percentile: float = 99.99
    smoothing: bool = True
    bias_correction: bool = True
    rounding: WeightRounding = "auto"
    attention: Attention = "float"
    min_sqnr: float | None = None
    metric: Metric | None = None
    max_drop: float | None = None
    # Other processes quantize the model on other data, and must end with the same tensors.
    is_distributed: bool = False
    # Calibration sets it where static ranges would ruin the Linear layers.
    is_blockwise: bool = False

    def __post_init__(self) -> None:
        for name in ("weight_bits", "activation_bits"):
            object.__setattr__(self, name, checked_bits(name, getattr(self, name)))
        for name, kind in {
            "ranges": Ranges,
            "rounding": WeightRounding,
            "attention": Attention,
        }.items():
            if (value := getattr(self, name)) not in (choices := get_args(kind)):
                raise QonnxError(f"Expected {name} to be one of {choices}, not {value!r}.")
        if not isinstance(self.percentile, int | float) or not 50 < self.percentile <= 100:
            raise QonnxError(
                f"Expected percentile to be above 50 and at most 100: {self.percentile!r}."
            )
        for name in ("min_sqnr", "max_drop"):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if value is not None and not (is_number and value < math.inf):
                raise QonnxError(f"Expected {name} to be a finite number, but got {value!r}.")
        if (self.metric is None) != (self.max_drop is None) or not callable(self.metric or len):
            raise QonnxError(
                "Expected metric and max_drop together: a function from a model to a score, where "
                "higher is better, and how far that may fall below the float model's."
            )
        if (self.max_drop or 0) < 0:
            raise QonnxError(f"Expected max_drop to be at least 0, but got {self.max_drop!r}.")

    def require_no_budget(self) -> None:
        if self.has_budget:
            raise QonnxError("An accuracy budget needs calibration data. Pass some, or drop it.")

    @property
    def default_rule(self) -> Rule:
        mode: Mode = "blockwise" if self.is_blockwise else "static"
        return Rule(weight_bits=self.weight_bits, activation_bits=self.activation_bits, mode=mode)

    @property
    def has_budget(self) -> bool:
        return self.metric is not None or (self.min_sqnr or 0) > 0

    @property
    def accepts_any_noise(self) -> bool:
        return self.min_sqnr is not None and not self.has_budget
