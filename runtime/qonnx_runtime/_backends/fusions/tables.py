"""Replace a pointwise chain between two 8-bit tensors by a lookup in 256 entries.

The entries come from running the replaced nodes, in onnxruntime, on every code.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.patterns import keeps_shape
from qonnx_runtime._backends.matching.probe import Probe
from qonnx_runtime._backends.matching.substitute import name_of, substitute

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
# Their constants are scales and zero points, which do not broadcast, but for these places.
_DATA_PLACES = {"QLinearAdd": (0, 3), "QLinearMul": (0, 3)} | dict.fromkeys(
    ("QuantizeLinear", "DequantizeLinear", "QLinearSigmoid", "QLinearLeakyRelu"), (0,)
)


def tables(graph: ir.Graph, _: Backend) -> None:
    sources = _byte_sources(graph)
    order = {node: index for index, node in enumerate(graph)}
    # Last first, so that the longest chain wins and takes the shorter ones within it along.
    for result, table in reversed(_tabulate(graph, sources).items()):
        last, source = result.producer(), sources[result]
        if last is not None and last.graph is not None:
            chain = sorted(_nodes_between(source, last), key=order.__getitem__)
            substitute(result, "Table", [source, table], name=name_of(*chain))


def _byte_sources(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """For each value that is a pointwise function of one 8-bit tensor, that tensor."""
    sources: dict[ir.Value, ir.Value] = {}
    for node in graph:
        is_ours = matches(node, "IntegerAdd", "IntegerMul", "Table")
        if not (is_ours or has_trait(node, Trait.POINTWISE)) or _may_trap(node):
            continue
        if node.attributes.get_int("block_size"):  # Its scales need an input of their own rank.
            continue
        # The probe runs on the CPU provider, which has next to nothing for that type.
        if node.outputs[0].dtype == ir.DataType.BFLOAT16:
            continue
        # The last input of our kernels is a table.
        inputs = node.inputs[:-1] if is_ours else node.inputs
        arrays = [constant(value) for value in inputs]
        pairs = zip(inputs, arrays, strict=True)
        roots = {sources.get(value, value) for value, array in pairs if value and array is None}
        if len(roots) != 1 or (root := roots.pop()).dtype not in _BYTES:
            continue
        places = _DATA_PLACES.get(node.op_type, range(len(arrays)))
        if all(
            (value is None or place in places)
            if array is None
            else array.size == 1 and (place not in places or keeps_shape(array, root))
            for place, (value, array) in enumerate(zip(inputs, arrays, strict=True))
        ):
            sources[node.outputs[0]] = root
    return sources


def _may_trap(node: ir.Node) -> bool:
    """The probe would divide integers by codes that the model never gives."""
    dtype = first_input(node).dtype
    return is_op(node, "Div") and (dtype is None or not dtype.is_floating_point())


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


def _tabulate(graph: ir.Graph, sources: dict[ir.Value, ir.Value]) -> dict[ir.Value, np.ndarray]:
    """The table of each 8-bit value whose codes do not depend on their place in the tensor."""
    results = [value for value in sources if value.dtype in _BYTES]
    if not results:
        return {}
    probe = Probe(graph.opset_imports)
    inputs = {dtype: probe.input(dtype.name, dtype) for dtype in _BYTES}
    copies: dict[ir.Value | None, ir.Value] = {}
    for value, source in sources.items():
        node = maker(value)
        assert source.dtype is not None
        copies[source] = inputs[source.dtype]
        copies[value] = probe.copy(node, [copies.get(operand) for operand in node.inputs])
    session = probe.open([(copies[value], value.dtype) for value in results])

    def run(codes: np.ndarray) -> list[np.ndarray]:
        return session.run(None, {dtype.name: codes.view(dtype.numpy()) for dtype in _BYTES})

    # A vectorized function can round otherwise in its scalar tail, or when it broadcasts.
    codes = np.arange(256, dtype=np.uint8)
    tails = zip(*(run(codes[start : start + 3]) for start in range(0, 256, 3)), strict=True)
    return {
        value: table
        for value, table, column, pieces in zip(
            results, run(codes), run(codes[:, None]), tails, strict=True
        )
        if table.tobytes() == column.tobytes() == b"".join(piece.tobytes() for piece in pieces)
    }
