"""Capture a model as a graph without side effects."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.record import WeightCodes
from qonnx_core.graph.names import Names
from qonnx_core.scheme.quantizers import Quantizer
from qonnx_torch._export.capture.axes import (
    BATCH,
    CACHE_BATCH,
    Axis,
    FixedAxis,
    example_to_trace,
    with_totals,
)
from qonnx_torch._export.capture.conditions import ConditionLog, Origin, describe_place, symbol_of
from qonnx_torch._export.capture.mode import CaptureMode
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.provenance import History
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.capture.rounding import operator_of
from qonnx_torch._export.capture.side_effects import remove_plain_side_effects
from qonnx_torch._export.capture.simplify import simplify
from qonnx_torch._support.module_scope import raising_line
from qonnx_torch._support.symbolic import expression_of, refusals_unlogged
from qonnx_torch._support.torch_internals import BranchOnData

# An operator and its arguments.
Call = tuple[Any, tuple[Any, ...]]

OPAQUE_REMEDY = (
    "Write that step with other torch functions or, if it is a uniform quantizer, describe it "
    "with qonnx_torch.declare_grid."
)

_RANDOM = [
    getattr(torch.ops.aten, name)
    for name in (
        "rand",
        "rand_like",
        "randn",
        "randn_like",
        "randint",
        "randint_like",
        "bernoulli",
        "uniform",
        "normal",
        "normal_functional",
        "multinomial",
        "poisson",
    )
]


@dataclass
class Capture:
    program: ExportedProgram
    # In the order of the index that each placeholder op carries.
    quantizers: list[Quantizer]
    names: Names
    # These two go by a constant's address: its name in the model, and how it was computed.
    constant_names: dict[int, str]
    histories: dict[int, History]
    log: ConditionLog
    # What each operator that ONNX lacks is made of. None where only a second trace can tell.
    parts: dict[fx.Node, fx.Graph | None] = field(default_factory=dict)
    # What every record says of each weight, by its name.
    weight_codes: dict[str, WeightCodes] = field(default_factory=dict)

    @property
    def graph(self) -> fx.Graph:
        return self.program.graph

    @property
    def inputs(self) -> list[fx.Node]:
        names = self.program.graph_signature.user_inputs
        return [node for node in self.graph.find_nodes(op="placeholder") if node.name in names]

    @property
    def constants(self) -> dict[fx.Node, Tensor]:
        targets = self.program.graph_signature.inputs_to_lifted_tensor_constants
        return {
            node: self.program.constants[targets[node.name]]
            for node in self.graph.find_nodes(op="placeholder")
            if node.name in targets
        }

    def placeholder(self, source: fx.Node, quantizer: Quantizer) -> Call:
        self.quantizers.append(quantizer)
        return PLACEHOLDER, (source, len(self.quantizers) - 1)

    def replace(self, node: fx.Node, call: Call, only_in: fx.Node | None = None) -> None:
        """Let the users of `node`, or one of them, read the result of `call` instead."""
        with self.graph.inserting_before(only_in or node.next):
            new = self.graph.call_function(*call)
        new.meta.update({**(only_in or node).meta, "val": node.meta["val"]})
        node.replace_all_uses_with(new, lambda user: user is not new and only_in in (None, user))
        if self.graph.output_node() in new.users:
            self.program.graph_signature.replace_all_uses(node.name, new.name)


def capture_example(reference: Reference, axes: Sequence[Axis]) -> Capture:
    """Raises `FixedAxis` unless each of `axes` stays symbolic."""
    example = reference.inputs.tensors
    tensors = example_to_trace(example, axes)
    if grown := [axis for axis in axes if axis.size(example) == 1]:
        try:
            reference.run(tensors)
        except QonnxError as error:
            cause = brief(error.__cause__ or error, 200)
            raise FixedAxis(least_wanted(grown), f"the model fails at size 2 ({cause}).") from error
    try:
        captured = capture(reference, tensors, axes)
    except QonnxError as error:
        if not axes:
            raise
        capture(reference, example)  # raises if the axes are not to blame
        reason = f"it can only be captured at one size. {error}"
        raise FixedAxis(least_wanted(axes), reason) from error
    for axis in axes:
        _require_symbolic(captured, axis)
    return captured


def least_wanted(axes: Sequence[Axis]) -> Axis:
    """The one to give up first, where it is not known which is to blame."""
    return min(axes, key=lambda axis: (axis.required, axis.name in (BATCH, CACHE_BATCH)))


def capture(reference: Reference, tensors: Sequence[Tensor], axes: Sequence[Axis] = ()) -> Capture:
    """Trace `reference` on `tensors`. The sizes of `axes` stay symbolic where the model allows."""
    log = ConditionLog(axes, reference.scope)
    mode = CaptureMode(reference.model, reference.scope, reference.frontends)

    # A closure hides the model from torch.export, so that its tensors stay real.
    class Closure(nn.Module):
        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            with log.watching(inputs), fx.traceback.preserve_node_meta(), mode.capturing():
                try:
                    outputs = reference.call(inputs)
                except BranchOnData as error:
                    # If torch.export saw this error, it would print the whole graph so far.
                    raise _refusal(reference, error) from error
                # Each output gets a node of its own, even one that is constant or written to.
                return [output.clone() for output in outputs.values()]

    dynamic = [dimension for axis in with_totals(axes) for dimension in axis.dimensions]
    shapes = [
        {n: Dim.AUTO for position, n in dynamic if position == index}
        for index in range(len(tensors))
    ]
    try:
        with _attributes_restored(reference.model), reference.scope.watching(), quiet():
            program = torch.export.export(
                Closure(), (list(tensors),), dynamic_shapes=(shapes,), strict=False
            )
            _squeeze_fixed_axes_only(program.graph, log)
            if not remove_plain_side_effects(program.graph):
                program.graph_module.recompile()
                with log.resumed():
                    program = program.run_decompositions({})
    except QonnxError:
        raise
    except Exception as error:
        raise _refusal(reference, error) from error
    simplify(program.graph)
    _refuse_randomness(program.graph)
    return Capture(program, mode.quantizers, mode.names, mode.constant_names, mode.histories, log)


def module_of(node: fx.Node) -> str:
    return node.meta.get("custom", {}).get("module", "")


def line_of(node: fx.Node) -> str:
    return node.meta.get("custom", {}).get("line", "")


def place_of(node: fx.Node) -> str:
    return describe_place(module_of(node), line_of(node))


@contextmanager
def quiet() -> Iterator[None]:
    """Hide warnings about PyTorch's own insides, on which the user cannot act."""
    with warnings.catch_warnings(), refusals_unlogged():
        warnings.simplefilter("ignore")
        yield


def _require_symbolic(captured: Capture, axis: Axis) -> None:
    shapes = [node.meta["val"].shape for node in captured.inputs]
    if fixed := [(i, n) for i, n in axis.dimensions if expression_of(shapes[i][n]).is_number]:
        symbol = symbol_of(axis.name)
        places = [
            f", {condition.place}"
            for condition in captured.log.conditions()
            if isinstance(condition.holds, sympy.Eq)
            and condition.holds.free_symbols == {symbol}
            and condition.place
            and not condition.is_implied
        ]
        place = "".join(places[:1])
        raise FixedAxis(axis, f"the model's code or weights depend on it{place}.", fixed)


def _squeeze_fixed_axes_only(graph: fx.Graph, log: ConditionLog) -> None:
    """A file's tensors have one rank each, so there a dynamic axis stays even at size 1."""
    for node in graph.nodes:
        if operator_of(node) is not torch.ops.aten.squeeze:
            continue
        shape = [expression_of(size) for size in node.args[0].meta["val"].shape]
        asked = node.args[1] if node.args[1:] else range(len(shape))
        dims = [asked] if isinstance(asked, int) else list(asked)
        if dynamic := [shape[dim] for dim in dims if shape and not shape[dim].is_number]:
            for size in dynamic:
                log.note(sympy.Ne(size, 1), Origin.SQUEEZE, place_of(node))
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
            if ones := [dim for dim in dims if shape[dim] == 1]:
                node.target, node.args = torch.ops.aten.squeeze.dims, (*node.args, ones)


def _refuse_randomness(graph: fx.Graph) -> None:
    """On some example inputs, such as zeros, noise does not reach the outputs."""
    for node in graph.nodes:
        if node.users and operator_of(node) in _RANDOM:
            raise QonnxError(
                f"The model draws random numbers {place_of(node)}, even in eval mode, so no file "
                "can match it. Turn off random rounding or noise."
            )


@contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """A `forward` that keeps a tensor would otherwise leave a traced one behind."""
    tables: list[dict[str, Any]] = [
        t for m in model.modules() for t in (vars(m), m._buffers, m._parameters)
    ]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            table.update(contents)


def _refusal(reference: Reference, error: Exception) -> QonnxError:
    module, cause = reference.scope.module, _cause(error)
    if "experts" in module and hasattr(reference.model, "set_experts_implementation"):
        cause += ' For these experts, call model.set_experts_implementation("batched_mm") first.'
    return QonnxError(f"Cannot capture {module}{raising_line(error)}: {cause}")


def _cause(error: Exception) -> str:
    if isinstance(error, BranchOnData):
        return (
            "it branches on the values of its input, and a graph has one path. Use torch.where, "
            "or decide from constants. To test for an empty selection, ask len(x[mask])."
        )
    if "numpy" in str(error).lower():
        return f"it hands its input to NumPy, whose calls cannot be traced. {OPAQUE_REMEDY}"
    if "data pointer" in str(error) or "data is not allocated" in str(error):
        return f"it hands its input to compiled code, which cannot be traced. {OPAQUE_REMEDY}"
    return f"{brief(error)} Rewrite that line with operators that torch.export supports."
