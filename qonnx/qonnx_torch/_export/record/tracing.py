"""Capture with dynamic axes, and find out whether they really are.

`torch.export` fixes a size, or assumes something about it, without a word. So the graph is
compared with the model at a second size, at 1, and wherever an assumption of the trace ends.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import filterfalse

import torch
from torch import Tensor

from qonnx_core.errors import QonnxError
from qonnx_core.formats.record import Record
from qonnx_torch._export.capture.axes import Axis, resized
from qonnx_torch._export.capture.program import Capture, Dimension, capture
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.recognize.api import recognize
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.recorder import CaptureMismatch, record
from qonnx_torch._support.torch_internals import size_assumptions, size_symbols

# Assumptions that end beyond this size are not tried.
_LARGEST_TRIAL = 64


@dataclass
class Traced:
    capture: Capture
    findings: Findings
    axes: list[Axis]
    example: Record
    # One for each axis, under a description of its size.
    resized: dict[str, Record] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class _Fixed(Exception):
    def __init__(self, axis: Axis, reason: str, dimensions: list[Dimension] | None = None) -> None:
        self.axis, self.reason, self.dimensions = axis, reason, dimensions or axis.dimensions


def trace(
    reference: Reference, axes: list[Axis], *, exact: bool, other_sizes: bool = True
) -> Traced:
    """Capture and record. An axis that cannot vary is fixed, or an error if it was required."""
    notes = []
    while True:
        try:
            traced = _trace(reference, axes, exact, other_sizes)
        except _Fixed as fixed:
            axis, names = fixed.axis, reference.inputs.names
            where = ", ".join(f"axis {a} of '{names[i]}'" for i, a in fixed.dimensions)
            if axis.required:
                raise QonnxError(
                    f"dynamic_shapes asks for {where} to vary, but {fixed.reason} Change the "
                    "model, or leave that axis out."
                ) from fixed.__cause__
            notes.append(f"The size of {where} is fixed: {fixed.reason}")
            axis.dimensions = [d for d in axis.dimensions if d not in fixed.dimensions]
            axes = [axis for axis in axes if axis.dimensions]
        else:
            traced.notes += notes
            return traced


def _trace(reference: Reference, axes: list[Axis], exact: bool, other_sizes: bool) -> Traced:
    example = tensors = reference.inputs.tensors
    for axis in axes:
        # torch.export takes a size of 1 to be fixed.
        if axis.size(tensors) == 1:
            tensors = resized(tensors, axis.dimensions, 2)
            if _outputs(reference, tensors) is None:
                raise _Fixed(axis, "the model fails at size 2.")
    try:
        captured = capture(reference, tensors, [d for axis in axes for d in axis.dimensions])
    except QonnxError as error:
        if not axes:
            raise
        capture(reference, example)  # raises if the axes are not to blame
        axis = min(axes, key=lambda axis: axis.required)
        raise _Fixed(axis, f"it can only be captured at one size. {error}") from error
    for axis in axes:
        if fixed := [d for d in axis.dimensions if not size_symbols(_size(captured, d))]:
            raise _Fixed(axis, "the model's code or weights depend on it.", fixed)
    findings = recognize(captured, exact)

    try:
        traced = Traced(
            captured, findings, axes, record(captured, findings, example, reference.outputs)
        )
    except CaptureMismatch as error:
        if grown := [axis for axis in axes if axis.size(example) == 1]:
            raise _Fixed(grown[0], "the model takes another path at size 1.") from error
        raise
    for axis in axes if other_sizes else ():
        size, result = _try_other_sizes(reference, traced, axis)
        traced.resized[f"{axis.name} = {size}"] = result
    return traced


def _try_other_sizes(reference: Reference, traced: Traced, axis: Axis) -> tuple[int, Record]:
    example, captured = reference.inputs.tensors, traced.capture
    size, symbols = axis.size(example), size_symbols(_size(captured, axis.dimensions[0]))
    dimensions = axis.dimensions + [
        d
        for other in traced.axes
        for d in other.dimensions
        if other is not axis and size_symbols(_size(captured, d)) == symbols
    ]

    def trials(sizes: list[int]) -> Iterator[tuple[int, Record]]:
        for other in dict.fromkeys(sizes):
            if other == size or not axis.least <= other <= axis.most:
                continue
            tensors = resized(example, dimensions, other)
            if (outputs := _outputs(reference, tensors)) is not None:
                try:
                    yield other, record(captured, traced.findings, tensors, outputs)
                except CaptureMismatch as error:
                    raise _Fixed(axis, f"the model takes another path at size {other}.") from error

    # A large batch is checked at a small size; an image may need a multiple of its stride.
    near = [3, 2] if size > 3 and axis.dimensions[0][1] == 0 else []
    second = next(trials([*near, size + 1, size + 32, 2 * size, size // 2, size - 1]), None)
    if second is None:
        raise _Fixed(axis, "the model fails at every other size that was tried.")
    for _ in trials([1, *_edges(_size(captured, axis.dimensions[0]), max(size, 2))]):
        pass
    return second


def _edges(symbolic: torch.SymInt, traced_at: int) -> list[int]:
    """For each assumption about this size alone, the nearest size at which it is false."""
    reach = max(_LARGEST_TRIAL, 2 * traced_at)
    sizes = sorted(range(2, reach + 2), key=lambda size: abs(size - traced_at))
    edges = (next(filterfalse(holds, sizes), None) for holds in size_assumptions(symbolic))
    return sorted({edge for edge in edges if edge is not None})


def _size(captured: Capture, dimension: Dimension) -> torch.SymInt:
    return captured.inputs[dimension[0]].meta["val"].shape[dimension[1]]


def _outputs(reference: Reference, tensors: list[Tensor]) -> dict[str, Tensor] | None:
    try:
        return reference.run(tensors)
    except QonnxError:
        return None
