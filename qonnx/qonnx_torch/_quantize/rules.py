"""`Rule`: what to do with some layers, and which rule holds for each module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, get_args

from torch import nn

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError

Mode = Literal["static", "precise", "dynamic", "weight_only", "float"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Settings for the layers in some modules. Those left as None stay as they are.

    Attributes:
        weight_bits: From 2 to 16.
        activation_bits: From 2 to 16, for the layer's input.
        mode: "static" has a calibrated range for the input, and "dynamic" finds one on each call.
            "precise" is static, but slower and closer to float: the layer has a smoothed input of
            its own, a float result, and gives up no bit. "weight_only" leaves the input in
            float, and "float" the whole layer.
        input_range: The lowest and highest input, in place of a calibrated range. With `(0, 1)`,
            `frames / 255` enter without loss.
    """

    weight_bits: int | None = None
    activation_bits: int | None = None
    mode: Mode | None = None
    input_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in ("weight_bits", "activation_bits"):
            if (bits := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, bits, 2, 16))
        if self.mode not in (None, *get_args(Mode)):
            raise QonnxError(f"Expected mode to be one of {get_args(Mode)}, not {self.mode!r}.")
        if self.input_range is not None:
            try:
                low, high = map(float, self.input_range)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low <= 0 <= high < math.inf or low == high:
                raise QonnxError(
                    "Expected input_range to be (low, high) with zero in it, since a convolution "
                    f"pads with zero, but got {self.input_range!r}."
                )

    def _with(self, other: "Rule") -> "Rule":
        return replace(self, **{k: v for k, v in vars(other).items() if v is not None})


Rules = Mapping[str | type[nn.Module], Rule | Mode]


def resolve(model: nn.Module, rules: Rules | None) -> dict[int, Rule]:
    """The merged rule for each module, by its id. One covers the modules within its own too."""
    if not isinstance(rules, Mapping | None):
        raise QonnxError("Expected rules to be a dict, such as {'head': Rule(weight_bits=8)}.")
    found = {id(module): Rule() for module in model.modules()}
    for key, rule in (rules or {}).items():
        rule = Rule(mode=rule) if isinstance(rule, str) else rule
        if not isinstance(rule, Rule) or not isinstance(key, str | type):
            raise QonnxError(
                "Expected each rule to go from a module's name, a glob or a type to a Rule or a "
                f"mode, but got {key!r}: {rule!r}."
            )
        matched = [
            module
            for path, module in model.named_modules(remove_duplicate=False)
            if (fnmatchcase(path, key) if isinstance(key, str) else isinstance(module, key))
        ]
        if not matched:
            raise QonnxError(f"The rule for {key!r} matches no module. See model.named_modules().")
        for module in {id(inner): inner for m in matched for inner in m.modules()}:
            found[module] = found[module]._with(rule)
    return found
