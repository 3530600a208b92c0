"""Run the model and its captured graph side by side, at sizes other than the example's."""

import enum
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.record import Record
from qonnx_torch._export.capture.axes import Axis, Sizes, resized, sizes_of, sizes_of_dimensions
from qonnx_torch._export.capture.program import Capture
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.bounds import at
from qonnx_torch._export.record.recorder import (
    CaptureMismatch,
    Recorder,
    graph_runs,
    record,
    shapes_fit,
)
from qonnx_torch._support.symbolic import expression_of

# A trial may compute this many values in all, or this multiple of what the example does.
_MOST_VALUES, _MOST_GROWTH = 2**26, 4
# Under this key, a node says that its traced shape does not hold at every size.
OPEN_SHAPE = "qonnx_open_shape"


class Outcome(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    # The model raises an error, although its operators would take the size.
    MODEL_REFUSES = enum.auto()
    BOTH_FAIL = enum.auto()


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    outcome: Outcome
    cause: str = ""
    record: Record | None = None


class Trials:
    def __init__(
        self, reference: Reference, capture: Capture, findings: Findings, axes: Sequence[Axis]
    ) -> None:
        self._reference, self._capture, self._findings = reference, capture, findings
        self._axes = axes
        self._done: dict[tuple[int, ...], Trial] = {}
        values = (node.meta.get("val") for node in capture.graph.nodes if node.op != "placeholder")
        shapes = Counter(
            tuple(map(expression_of, x.shape)) for x in values if isinstance(x, Tensor)
        )
        self._shapes: list[tuple[list[sympy.Basic], int]] = [
            ([capture.log.in_axes(size) for size in shape], count)
            for shape, count in shapes.items()
        ]
        self._example = sizes_of(axes, reference.inputs.tensors)

    def is_affordable(self, sizes: Sizes) -> bool:
        return self._values(sizes) <= max(_MOST_VALUES, _MOST_GROWTH * self._values(self._example))

    def is_refused(self, sizes: Sizes) -> bool:
        """By the graph's operators, as a text longer than a table of positions is."""
        example = [list(x.shape) for x in self._reference.inputs.tensors]
        shapes = [list(shape) for shape in example]
        for (index, number), size in sizes_of_dimensions(self._axes, sizes).items():
            shapes[index][number] = size
        return not shapes_fit(self._capture, shapes) and shapes_fit(self._capture, example)

    def inputs(self, sizes: Sizes) -> list[Tensor]:
        return resized(self._reference.inputs.tensors, self._axes, sizes)

    def run(self, sizes: Sizes, *, varied: bool = True) -> Trial:
        """Unless `varied`, on the example's own values, cut or repeated."""
        key = tuple(sizes[axis.name] for axis in self._axes)
        if key not in self._done:
            self._done[key] = self._compare(sizes, varied)
        return self._done[key]

    def _compare(self, sizes: Sizes, varied: bool) -> Trial:
        plain = self.inputs(sizes)
        tensors = list(map(_varied, plain, self._reference.inputs.tensors)) if varied else plain
        try:
            outputs = self._reference.run(tensors)
        except QonnxError as error:
            if varied:
                return self._compare(sizes, varied=False)
            runs = graph_runs(self._capture, tensors)
            outcome = Outcome.MODEL_REFUSES if runs else Outcome.BOTH_FAIL
            return Trial(sizes, outcome, brief(error.__cause__ or error, 200))
        if varied and any(y.isnan().any() for y in outputs.values()):
            return self._compare(sizes, varied=False)
        recorder = Recorder(self._capture, self._findings)
        try:
            result = record(self._reference, recorder, tensors, outputs)
        except CaptureMismatch as error:
            return Trial(sizes, Outcome.DIFFERS, error.cause)
        self._note_other_shapes(sizes, recorder.shapes)
        return Trial(sizes, Outcome.AGREES, record=result)

    def _note_other_shapes(self, sizes: Sizes, shapes: Mapping[fx.Node, torch.Size]) -> None:
        """`x[:100]` is right at any length, but the trace gave it one of two shapes."""
        bounds = at(sizes)
        for node, shape in shapes.items():
            traced = getattr(node.meta.get("val"), "shape", ())
            for size, actual in zip(traced, shape, strict=False):
                low, high = bounds.of(self._capture.log.in_axes(expression_of(size)))
                if not low <= actual <= high:
                    node.meta[OPEN_SHAPE] = True

    def _values(self, sizes: Sizes) -> int:
        bounds = at(sizes)

        def extent(size: sympy.Basic) -> int:
            low, high = bounds.of(size)
            # Otherwise the data decides it.
            return max(low, 1) if low == high else 1

        return sum(count * math.prod(map(extent, shape)) for shape, count in self._shapes)


def _varied(x: Tensor, example: Tensor) -> Tensor:
    """Repeated rows, or an example of zeros, would hide many a difference."""
    if not x.is_floating_point() or not x.numel():
        return x
    random = torch.Generator().manual_seed(0)
    if example.min() == example.max():
        return x + torch.rand(x.shape, generator=random).to(x.dtype)
    others = example.flatten()[torch.randint(example.numel(), x.shape, generator=random)]
    return torch.where(torch.rand(x.shape, generator=random) < 0.5, x, others)
