"""Account for what capture assumed about sizes that the data decides, as in `x[x > 0]`.

No input is known that selects no box, or just five. So the model and the graph are both run with
their masks overwritten to select that many, and have to agree.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from qonnx_core.errors import QonnxError
from qonnx_torch._export.capture.conditions import TYPICAL_COUNT, Condition, Origin
from qonnx_torch._export.capture.program import Capture, line_of
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.bounds import FALSE, at
from qonnx_torch._export.record.recorder import CaptureMismatch, Recorder, require_same_outputs
from qonnx_torch._export.record.solver import Undecided, solve
from qonnx_torch._support.module_scope import current_line
from qonnx_torch._support.symbolic import expression_of
from qonnx_torch._support.torch_internals import operator_name

_ALL = 2**31
_COUNT = sympy.Symbol("count", integer=True, nonnegative=True)
# For each line of the user's that selects, how many it is made to.
Counts = Mapping[str, int]


def try_selections(reference: Reference, capture: Capture) -> None:
    """Raise unless each assumption is shown harmless where it is false."""
    if not (assumptions := capture.log.assumptions):
        return
    sources = _sources(capture.graph)
    lines = {name: line_of(node) for name, (node, _) in sources.items()}
    everything = dict.fromkeys(lines.values(), _ALL)
    seen: dict[Any, dict[str, int] | None] = {}

    def breaks(assumption: Condition, counts: Counts) -> bool:
        if (key := frozenset(counts.items())) not in seen:
            seen[key] = _compare(reference, capture, sources, counts, assumption)
        # Where the model itself fails, there is nothing to be wrong about.
        return (sizes := seen[key]) is None or at(sizes).of(assumption.holds) == FALSE

    for assumption in assumptions.values():
        own = [lines[s.name] for s in assumption.holds.free_symbols if s.name in lines]
        for count in _counts_that_break(assumption.holds):
            counts = dict.fromkeys(own, count)
            # Too few may reach these lines unless the earlier ones let all through.
            if breaks(assumption, counts) or breaks(assumption, everything | counts):
                continue
            if assumption.origin is Origin.BRANCH:
                raise _refusal(assumption, "No trial reached its other side.")


def _counts_that_break(holds: sympy.Basic) -> Iterator[int]:
    """The nearest below a typical count, and the nearest above."""
    broken = sympy.Not(holds.xreplace(dict.fromkeys(holds.free_symbols, _COUNT)))
    for within in ((0, TYPICAL_COUNT), (TYPICAL_COUNT, _ALL)):
        with suppress(Undecided):
            if found := solve([broken], {_COUNT.name: TYPICAL_COUNT}, {_COUNT.name: within}):
                yield found[_COUNT.name]


def _sources(graph: fx.Graph) -> dict[str, tuple[fx.Node, int]]:
    """For the symbol of each size that the data decides, the first node and axis that have it."""
    sources: dict[str, tuple[fx.Node, int]] = {}
    known = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        for axis, size in enumerate(map(expression_of, getattr(value, "shape", ()))):
            if size.is_Symbol and size not in known:
                known.add(size)
                if node.op != "placeholder":
                    sources[size.name] = node, axis
    return sources


def _compare(
    reference: Reference,
    capture: Capture,
    sources: Mapping[str, tuple[fx.Node, int]],
    counts: Counts,
    assumption: Condition,
) -> dict[str, int] | None:
    """The sizes that came about, by their symbols. None if the model fails."""
    example = reference.inputs.tensors
    try:
        with _Selecting(counts, current_line):
            expected = reference.run(example)
    except QonnxError:
        return None
    recorder = _LineRecorder(capture, Findings())
    try:
        with _Selecting(counts, lambda: recorder.line):
            require_same_outputs(recorder, [x.clone() for x in example], expected)
    except CaptureMismatch as error:
        count = min(counts.values(), default=0)
        raise _refusal(assumption, f"With {count} selected, {error.cause}") from error
    return {name: recorder.shapes[node][axis] for name, (node, axis) in sources.items()}


def _refusal(assumption: Condition, detail: str) -> QonnxError:
    return QonnxError(
        f"The model branches on how many values it has selected, {assumption.place}, and a graph "
        f"has one path. {detail} Remove the branch, or let both sides give the same result."
    )


class _LineRecorder(Recorder):
    line = ""

    def run_node(self, node: fx.Node) -> Any:
        self.line = line_of(node)
        return super().run_node(node)


class _Selecting(TorchDispatchMode):
    def __init__(self, counts: Counts, line: Callable[[], str]) -> None:
        super().__init__()
        self._counts, self._line = counts, line

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        masks = _masks(func, args)
        is_other = torch.Tag.dynamic_output_shape in func.tags or "nms" in operator_name(func)
        count = self._counts.get(self._line()) if masks or is_other else None
        if count is None:
            return func(*args, **(kwargs or {}))
        for mask in masks:
            # In place, so that whatever else reads the mask stays consistent with it.
            mask.copy_((torch.arange(mask.numel()) < count).view(mask.shape))
        result = func(*args, **(kwargs or {}))
        is_gather = operator_name(func) == "index"
        return result if masks or is_gather or not isinstance(result, Tensor) else result[:count]


def _masks(func: Any, args: Any) -> list[Tensor]:
    places = {"nonzero": args[:1], "masked_select": args[1:2], "index": args[1] if args[1:] else ()}
    candidates = places.get(operator_name(func), ())
    return [x for x in candidates if isinstance(x, Tensor) and x.dtype == torch.bool]
