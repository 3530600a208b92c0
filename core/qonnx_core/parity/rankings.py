"""TopK, ArgMax and ArgMin may pick any of several equal scores, and quantized scores often tie."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.record import FLOAT_NOISE, largest_unmasked
from qonnx_core.graph.edits import first_input, is_op, producer


@dataclass(frozen=True)
class Ranking:
    node: ir.Node

    @classmethod
    def behind(cls, indices: ir.Value) -> "Ranking | None":
        while node := producer(indices, "Identity", "Reshape", "Squeeze", "Unsqueeze", "Cast"):
            indices = first_input(node)
        node = producer(indices, "TopK", "ArgMax", "ArgMin")
        return cls(node) if node is not None and indices is node.outputs[-1] else None

    @property
    def scores(self) -> ir.Value:
        return first_input(self.node)

    @property
    def axis(self) -> int:
        return self.node.attributes.get_int("axis", -1 if is_op(self.node, "TopK") else 0)

    @property
    def is_unsorted(self) -> bool:
        return not self.node.attributes.get_int("sorted", 1)

    def are_tied(self, scores: np.ndarray, indices: np.ndarray, others: np.ndarray) -> bool:
        """Whether both sets of indices pick the same scores, up to float noise."""
        shape = list(scores.shape)
        shape[self.axis] = -1
        if not 0 <= others.min() <= others.max() < scores.shape[self.axis]:
            return False
        picked = [
            np.take_along_axis(scores, i.reshape(shape), self.axis) for i in (indices, others)
        ]
        if self.is_unsorted:
            picked = [np.sort(each, self.axis) for each in picked]
        if scores.dtype.kind != "f":
            return np.array_equal(picked[0], picked[1])
        share = max(FLOAT_NOISE, 4 * float(np.finfo(scores.dtype).eps))
        return np.allclose(picked[0], picked[1], share, share * largest_unmasked(scores))
