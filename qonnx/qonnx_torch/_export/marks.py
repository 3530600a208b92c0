"""Placeholders for quantizers in the ONNX graph, between translation and the last passes.

A mark is a node with one output. What the passes decide about it is noted on it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import only_consumer
from qonnx_runtime._grid import Grid
from qonnx_torch._capture.quantizers import RoundingStep, WeightQuantizer
from qonnx_torch._recognize.fit import Arithmetic
from qonnx_torch._recognize.term import LEVEL

DOMAIN = "qonnx_marks"
_KEY = "qonnx_mark"
# Under this key, the result of a dynamic quantizer has its `Codes`.
DYNAMIC_CODES = "qonnx_dynamic_codes"


@dataclass(eq=False)
class Activation:
    name: str
    grid: Grid
    line: str | None = None
    is_pact: bool = False
    # Set if it was recognized in the user's own code.
    arithmetic: Arithmetic | None = None
    # It only turns values that are on its grid already back into codes.
    is_repeat: bool = False
    # The codes that it can give, once a clamp in front of it is absorbed.
    code_range: tuple[int, int] | None = None
    # Its levels are written as `(code - zero_point) * scale`, as integer kernels need.
    has_zero_point: bool = False
    # Its levels have to be the model's to the last bit.
    keeps_bits: bool = False
    # It is the last step of an integer kernel, which moves about this share of its codes.
    is_fused: bool = False
    moved: float = 0.0
    # The file's codes are the grid's plus this.
    shift: int = 0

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
        return (own.exit if own else grid).levels(np.arange(grid.top + 1))

    @property
    def suits_integer_kernels(self) -> bool:
        """Whether it has one scale, a zero point and codes of at most 8 bits."""
        return self.grid.axis is None and self.grid.top <= 255 and self.grid.zero_point is not None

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
    """A quantizer that fits the range of its last input to the codes up to `top`."""

    name: str
    top: int


@dataclass(frozen=True)
class Recurrence:
    """A call of `recur`, with all its inputs."""

    name: str
    cell: str
    top: int


Mark = Activation | WeightQuantizer | RoundingStep | FunctionCall | Dynamic | Recurrence
AnyMark = TypeVar("AnyMark", bound=Mark)


def set_mark(node: ir.Node, mark: Mark) -> None:
    node.domain, node.op_type, node.name = DOMAIN, type(mark).__name__, mark.name
    node.meta[_KEY] = mark


def get_mark(node: ir.Node | None, kind: type[AnyMark]) -> AnyMark | None:
    mark = None if node is None else node.meta.get(_KEY)
    return mark if isinstance(mark, kind) else None


def marks(graph: ir.Graph, kind: type[AnyMark]) -> Iterator[tuple[ir.Node, AnyMark]]:
    for node in list(graph.all_nodes()):
        if node.graph is not None and (mark := get_mark(node, kind)) is not None:
            yield node, mark


def activation_before(value: ir.Value) -> Activation | None:
    return get_mark(value.producer(), Activation)


def activation_after(value: ir.Value) -> Activation | None:
    return get_mark(only_consumer(value), Activation)
