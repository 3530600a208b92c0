"""Follow a layer's result through the steps that its kernel can take over."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, only_use
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.matching.forms import matches, next_step
from qonnx_runtime._backends.matching.substitute import IDENTITY


@dataclass
class Chain:
    """`value` is how far it has got, and `next` the node that alone reads that."""

    value: ir.Value
    channels: int = 1
    # How many axes follow the channels, and how many there are at least.
    later_axes: int = 0
    rank: int = 1
    next: ir.Node | None = None

    def __post_init__(self) -> None:
        self.next = self.next or (next_step(self.value) if only_use(self.value) else None)

    def is_at(self, *op_types: str) -> ir.Node | None:
        """The next node, if it is one of these. Only a sum or a product may read it second."""
        if not matches(node := self.next, *op_types):
            return None
        return node if node.inputs[0] is self.value or node.op_type in ("Add", "Mul") else None

    def advance(self) -> None:
        assert self.next is not None
        self.value, self.next = self.next.outputs[0], None
        self.__post_init__()

    def take(self, *op_types: str) -> ir.Node | None:
        if (node := self.is_at(*op_types)) is not None:
            self.advance()
        return node

    def other_operand(self) -> ir.Value | None:
        assert self.next is not None
        return self.next.inputs[self.next.inputs[0] is self.value]

    def numbers(self, value: ir.Value | None) -> np.ndarray | None:
        """One for each channel, if `value` is a float32 constant that varies with nothing else."""
        array, rank = constant(value), max(self.rank, len(sizes_of(self.value) or ()))
        if array is None or array.dtype != np.float32 or array.ndim > rank:
            return None
        along = ((1,) * rank + array.shape)[-1 - self.later_axes]
        fits = array.size == along and along in (1, self.channels)
        return np.broadcast_to(array.ravel(), self.channels) if fits else None

    def take_numbers(self, op_type: str) -> np.ndarray | None:
        """The constant of a next step such as Mul."""
        numbers = self.numbers(self.other_operand()) if self.is_at(op_type) else None
        if numbers is not None:
            self.advance()
        return numbers

    def take_floats(self) -> bool:
        """A Cast to float32."""
        cast = self.is_at("Cast")
        return bool(
            cast and cast.attributes.get_int("to") == ir.DataType.FLOAT and self.take("Cast")
        )

    def table(self) -> np.ndarray | None:
        """That of a next step from uint8 to uint8."""
        table = constant(node.inputs[1]) if (node := self.is_at("Table")) else None
        return table if table is not None and table.dtype == np.uint8 else None

    def take_table(self) -> np.ndarray:
        if (table := self.table()) is None:
            return IDENTITY
        self.advance()
        return table
