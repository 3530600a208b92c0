"""Give each value of a graph its type, and a shape that holds on every input."""

from contextlib import suppress

import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op
from qonnx_core.graph.traits import ONNXRUNTIME_DOMAINS
from qonnx_runtime._backends.inference.contents import Contents, note_contents
from qonnx_runtime._backends.inference.shape_rules import rule_for
from qonnx_runtime._backends.inference.sizes import Symbols, sizes_of
from qonnx_runtime._backends.inference.standard import schema_of, standard_results
from qonnx_runtime._backends.inference.types import result_types

_DECLARED = "qonnx_declared_shapes"


def infer_tensors(graph: ir.Graph) -> None:
    """Every shape is replaced, until `restore_interface`. One that cannot be derived is None."""
    symbols = Symbols()
    _save_interface(graph)
    for x in graph.inputs:
        # Nothing checks that two axes of one name have one size.
        axes = (size if isinstance(size, int) else None for size in x.shape or ())
        _set_shape(x, None if x.shape is None else tuple(axes), symbols)
    _infer_nodes(graph, graph.opset_imports.get("", 1), symbols)


def restore_interface(graph: ir.Graph) -> None:
    """The inputs and outputs get back the shapes that the file declares."""
    ends = (*graph.inputs, *graph.outputs)
    for value, shape in zip(ends, graph.meta.pop(_DECLARED), strict=True):
        value.shape = shape


def _save_interface(graph: ir.Graph) -> None:
    graph.meta[_DECLARED] = [value.shape for value in (*graph.inputs, *graph.outputs)]


def _infer_nodes(graph: ir.Graph, opset: int, symbols: Symbols) -> None:
    for value in graph.initializers.values():
        if not value.is_graph_input() and (tensor := value.const_value) is not None:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node in graph:
        bodies = [a.as_graph() for a in node.attributes.values() if a.type == a.type.GRAPH]
        for body in bodies:
            _save_interface(body)
            for x in body.inputs:
                x.shape = None
            _infer_nodes(body, opset, symbols)
        _infer_results(node, bodies, opset, symbols)
        note_contents(node, symbols)
        # A loop that never runs takes the shapes of its results from there.
        for body in bodies:
            restore_interface(body)


def _infer_results(node: ir.Node, bodies: list[ir.Graph], opset: int, symbols: Symbols) -> None:
    types = result_types(node, None if node.domain else schema_of(node.op_type, opset))
    shapes: list[Contents | None] = []
    if is_op(node, "If"):
        ends = zip(*(body.outputs for body in bodies), strict=True)
        shapes = [_either(*map(sizes_of, pair)) for pair in ends]
    elif is_op(node, "Constant") and (array := constant(node.outputs[0])) is not None:
        types, shapes = [ir.DataType.from_numpy(array.dtype)], [array.shape]
    elif node.domain in ONNXRUNTIME_DOMAINS and (rule := rule_for(node)) is not None:
        # A node in a branch that is never taken need not fit its inputs.
        with suppress(IndexError, ValueError):
            shapes = [first := rule(node, symbols)]
            shapes += [None, None, first] * node.op_type.startswith("Skip")
    elif not node.domain and (results := standard_results(node, opset)):
        types, shapes = [dtype for dtype, _ in results], [sizes for _, sizes in results]
    for place, y in enumerate(node.outputs):
        if y.type is None and place < len(types) and (dtype := types[place]) is not None:
            y.type = ir.TensorType(dtype)
        is_known = place < len(shapes) and isinstance(y.type, ir.TensorType)
        _set_shape(y, shapes[place] if is_known else None, symbols)


def _either(a: Contents | None, b: Contents | None) -> Contents | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(size if size == other else None for size, other in zip(a, b, strict=True))


def _set_shape(value: ir.Value, sizes: Contents | None, symbols: Symbols) -> None:
    axes = (n if isinstance(n, str) or (n is not None and n >= 0) else None for n in sizes or ())
    value.shape = (
        None if sizes is None else ir.Shape(symbols.new() if n is None else n for n in axes)
    )
