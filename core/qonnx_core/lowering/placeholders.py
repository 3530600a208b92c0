"""Placeholder ops, which stand for quantizers in the ONNX graph until lowering writes them out.

Each is a node with one output, and an immutable description in its `meta`.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import only_consumer
from qonnx_core.scheme.arithmetic import Arithmetic
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import (
    EncodedWeight,
    Float8Quantizer,
    RoundingStep,
    WeightQuantizer,
)
from qonnx_core.scheme.term import LEVEL

DOMAIN = "qonnx_placeholders"
_KEY = "qonnx_placeholder"
# Under this key, the result of a dynamic quantizer has its `Codes`.
DYNAMIC_CODES = "qonnx_dynamic_codes"


class LevelForm(enum.Flag):
    """How a quantizer's levels are to be computed from its codes."""

    # As `(code - zero_point) * scale`, which integer kernels need.
    ZERO_POINT = enum.auto()
    # To the model's last bit.
    EXACT = enum.auto()


@dataclass(frozen=True, eq=False)
class ActivationPlaceholder:
    name: str
    grid: Grid
    line: str | None = None
    is_pact: bool = False
    # Set if it was recognized in the user's own code.
    arithmetic: Arithmetic | None = None
    # It only turns values that are on its grid already back into codes.
    is_repeat: bool = False
    # From SplitChannelScales: the model's grid, whose scales now lie in the layers around it.
    own_grid: Grid | None = None
    # From AbsorbClamps: the codes that it can give.
    code_range: tuple[int, int] | None = None
    # From ChooseLevelForms.
    level_form: LevelForm | None = None
    # From LowerLayers or FuseOperators, if it is the last step of an integer kernel: about this
    # share of its codes then differs from the model's.
    fusion_error: float | None = None

    @property
    def has_zero_point(self) -> bool:
        assert self.level_form is not None
        return LevelForm.ZERO_POINT in self.level_form

    @property
    def keeps_bits(self) -> bool:
        assert self.level_form is not None
        return LevelForm.EXACT in self.level_form

    @property
    def is_fused(self) -> bool:
        return self.fusion_error is not None

    @property
    def has_even_thresholds(self) -> bool:
        return self.arithmetic is None or self.arithmetic.is_even

    def codes(self, x: np.ndarray) -> np.ndarray:
        """The model's own codes, for a grid with one scale."""
        if self.arithmetic is None:
            return self.grid.codes(x)
        return self.arithmetic.entry.codes(self.arithmetic.head(x))

    def exact_levels(self) -> np.ndarray | None:
        """The model's own value for each code, if the grid has one scale and gives just those."""
        grid, own = self.grid, self.arithmetic
        if grid.axis is not None or (own and (own.tail is not LEVEL or own.axis is not None)):
            return None
        return (own.exit if own else grid).levels(np.arange(grid.max_code + 1))

    @property
    def suits_integer_kernels(self) -> bool:
        """Whether it has one scale, a zero point and codes of at most 8 bits."""
        return (
            self.grid.axis is None
            and self.grid.max_code <= 255
            and self.grid.zero_point is not None
        )

    @property
    def input_zero_point(self) -> int:
        """The zero point for a Q that stands for it after an integer layer."""
        code = round(float(-self.grid.offset / self.grid.scale)) - self.grid.qmin
        return min(max(code, 0), 255)


@dataclass(frozen=True)
class FunctionCall:
    name: str
    function: str
    # The user's source line, if they made it by hand.
    line: str | None


@dataclass(frozen=True)
class Dynamic:
    """A quantizer that fits the range of its last input to the codes up to `max_code`."""

    name: str
    max_code: int
    # Whether it is ONNX's DynamicQuantizeLinear. PyTorch's arithmetic differs in the last bit.
    is_standard: bool = False
    # False where no record can have its codes, as in a branch of a file.
    is_recorded: bool = True


@dataclass(frozen=True)
class BlockInput:
    """It rounds rows of `width` values, as `scheme/blocks.py` does."""

    name: str
    width: int
    block: int
    is_recorded: bool = True


@dataclass(frozen=True)
class Recurrence:
    """A call of `recur`, with all its inputs."""

    name: str
    cell: str
    max_code: int


Placeholder = (
    ActivationPlaceholder
    | Float8Quantizer
    | WeightQuantizer
    | EncodedWeight
    | RoundingStep
    | FunctionCall
    | Dynamic
    | BlockInput
    | Recurrence
)
AnyPlaceholder = TypeVar("AnyPlaceholder", bound=Placeholder)


def set_placeholder(node: ir.Node, placeholder: Placeholder) -> None:
    node.domain, node.op_type, node.name = DOMAIN, type(placeholder).__name__, placeholder.name
    node.meta[_KEY] = placeholder


def get_placeholder(node: ir.Node | None, kind: type[AnyPlaceholder]) -> AnyPlaceholder | None:
    placeholder = None if node is None else node.meta.get(_KEY)
    return placeholder if isinstance(placeholder, kind) else None


def placeholders(
    graph: ir.Graph, kind: type[AnyPlaceholder]
) -> Iterator[tuple[ir.Node, AnyPlaceholder]]:
    for node in list(graph.all_nodes()):
        if node.graph is not None and (placeholder := get_placeholder(node, kind)) is not None:
            yield node, placeholder


def activation_before(value: ir.Value) -> ActivationPlaceholder | None:
    return get_placeholder(value.producer(), ActivationPlaceholder)


def activation_after(value: ir.Value) -> ActivationPlaceholder | None:
    return get_placeholder(only_consumer(value), ActivationPlaceholder)
