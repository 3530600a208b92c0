"""Replace a pointwise chain between two 8-bit tensors by a lookup in 256 entries.

The entries come from running the replaced nodes, in onnxruntime, on every code.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import constant, is_op
from qonnx_runtime._ort import NO_OPTIMIZATION, run_once
from qonnx_runtime._rewrites.substitute import keeps_shape, substitute

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
# Only operators whose result cannot depend on an element's place in its tensor.
_POINTWISE = (
    *("QuantizeLinear", "DequantizeLinear"),
    *("Abs", "Add", "Div", "Max", "Min", "Mul", "Neg", "Sub"),
    *("Ceil", "Clip", "Floor", "Round"),
    *("HardSigmoid", "LeakyRelu", "Relu"),
)


def substitute_tables(model: ir.Model) -> None:
    sources = _byte_sources(model.graph)
    order = {node: index for index, node in enumerate(model.graph)}
    # Last first, so that the longest chain wins and takes the shorter ones within it along.
    for result, source in reversed(sources.items()):
        last = result.producer()
        if result.dtype not in _BYTES or last is None or last.graph is None:
            continue
        chain = sorted(_nodes_between(source, last), key=order.__getitem__)
        # A chain that stays in integers is one cheap pass already.
        if any(is_op(node, "DequantizeLinear") for node in chain):
            substitute(result, "Table", source, {"table": _tabulate(model, source, chain)}, chain)


def _byte_sources(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """For each value that is a pointwise function of one 8-bit tensor, that tensor."""
    sources: dict[ir.Value, ir.Value] = {}
    for node in graph:
        if not is_op(node, *_POINTWISE):
            continue
        operands = {value: constant(value) for value in node.inputs if value is not None}
        roots = {sources.get(value, value) for value, array in operands.items() if array is None}
        if len(roots) != 1 or (root := roots.pop()).dtype not in _BYTES:
            continue
        arrays = [array for array in operands.values() if array is not None]
        if all(array.size == 1 and keeps_shape(array, root) for array in arrays):
            sources[node.outputs[0]] = root
    return sources


def _nodes_between(source: ir.Value, last: ir.Node) -> set[ir.Node]:
    nodes, pending = {last}, [last]
    while pending:
        for value in pending.pop().inputs:
            if value is None or value is source or constant(value) is not None:
                continue
            if (node := value.producer()) is not None and node not in nodes:
                nodes.add(node)
                pending.append(node)
    return nodes


def _tabulate(model: ir.Model, source: ir.Value, chain: list[ir.Node]) -> np.ndarray:
    assert source.dtype is not None
    codes = ir.val("codes", source.dtype, [256])
    graph = ir.Graph([codes], [], nodes=[], opset_imports={"": model.opset_imports[""]}, name="t")
    copies: dict[ir.Value | None, ir.Value | None] = {None: None, source: codes}
    for node in chain:
        for value in node.inputs:
            if value not in copies and (array := constant(value)) is not None:
                name = f"constant_{len(copies)}"
                copies[value] = copy = ir.val(name, const_value=ir.tensor(array.reshape(())))
                graph.register_initializer(copy)
        twin = ir.Node("", node.op_type, [copies[v] for v in node.inputs], node.attributes)
        graph.append(twin)
        copies[node.outputs[0]] = twin.outputs[0]
    graph.outputs.append(twin.outputs[0])
    twin.outputs[0].type = chain[-1].outputs[0].type
    (table,) = run_once(
        ir.Model(graph, ir_version=max(model.ir_version, 4)),
        {"codes": np.arange(256, dtype=np.uint8).view(source.dtype.numpy())},
        graph_optimization_level=NO_OPTIMIZATION,
        intra_op_num_threads=1,
    ).values()
    return table
