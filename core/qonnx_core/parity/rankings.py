"""TopK, ArgMax and their kin may pick any of several equal scores, as quantized ones often are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.record import FLOAT_NOISE, largest_unmasked
from qonnx_core.graph.edits import first_input, is_op, producer

# How far a box's edge may be off, as a share of the largest coordinate: some last bits of float32.
_EDGE_NOISE = 2.0**-20


@dataclass(frozen=True)
class Ranking:
    node: ir.Node
    TIE: ClassVar[str] = "scores tie"

    @classmethod
    def behind(cls, indices: ir.Value) -> "Ranking | None":
        while node := producer(indices, "Identity", "Reshape", "Squeeze", "Unsqueeze", "Cast"):
            indices = first_input(node)
        if (column := producer(indices, "Slice")) is not None:
            node = producer(first_input(column), "NonMaxSuppression")
            return None if node is None else Suppression(node)
        node = producer(indices, "TopK", "ArgMax", "ArgMin")
        return cls(node) if node is not None and indices is node.outputs[-1] else None

    @property
    def operands(self) -> list[ir.Value]:
        return [x for x in self.node.inputs if x is not None]

    @property
    def axis(self) -> int:
        return self.node.attributes.get_int("axis", -1 if is_op(self.node, "TopK") else 0)

    @property
    def is_unsorted(self) -> bool:
        return not self.node.attributes.get_int("sorted", 1)

    def are_tied(
        self, operands: Sequence[np.ndarray], indices: np.ndarray, others: np.ndarray
    ) -> bool:
        """Whether both sets of indices pick the same scores, up to float noise."""
        scores, shape = operands[0], list(operands[0].shape)
        shape[self.axis] = -1
        if indices.shape != others.shape:
            return False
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


class Suppression(Ranking):
    """Non-maximum suppression of one class. Which box wins a tie decides which others go."""

    TIE = "scores tie, or an overlap lies on the threshold"

    def are_tied(
        self, operands: Sequence[np.ndarray], indices: np.ndarray, others: np.ndarray
    ) -> bool:
        boxes, scores, _, threshold = (x.astype(np.float64) for x in operands[:4])
        return all(
            _may_survive(kept, boxes.reshape(-1, 4), scores.ravel(), threshold.item())
            for kept in (indices, others)
        )


def _may_survive(kept: np.ndarray, boxes: np.ndarray, scores: np.ndarray, threshold: float) -> bool:
    """Whether suppression can keep just these, in this order, if float noise breaks the ties."""
    if not np.isin(kept, np.arange(len(scores))).all():
        return False
    score_noise = FLOAT_NOISE * largest_unmasked(scores)
    edge_noise = _EDGE_NOISE * largest_unmasked(boxes)
    starts, ends = np.ascontiguousarray(boxes.T).reshape(2, 2, -1)
    areas = (ends - starts).clip(min=0).prod(0)
    may_be_left, must_be_left = np.ones((2, len(scores)), bool)
    for index in kept:
        if not may_be_left[index] or (scores[must_be_left] > scores[index] + score_noise).any():
            return False
        sides = np.minimum(ends, ends[:, [index]]) - np.maximum(starts, starts[:, [index]])
        near = np.flatnonzero((sides > -edge_noise).all(0))
        for is_left, margin in ((may_be_left, -edge_noise), (must_be_left, edge_noise)):
            shared = (sides[:, near] + margin).clip(min=0).prod(0)
            is_left[near] &= shared <= threshold * (areas[near] + areas[index] - shared)
        may_be_left[index] = must_be_left[index] = False
    return not must_be_left.any()
