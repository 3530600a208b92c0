"""Tell at a glance that a model has nothing for us, since reading its graph takes long."""

import numpy as np
import onnx
import onnx_ir as ir

from qonnx_core.formats.loading import COMPILED
from qonnx_core.graph.traits import MICROSOFT

# Parts of the names of operators that lead to a rewrite, or hold graphs that might.
_OF_INTEREST = ("uantize", "QLinear", "Integer", "IsNaN", "If", "Loop", "Scan", "SequenceMap")
# Hard activations are written with both.
_HARD_ACTIVATION = {"Clip", "Div"}


def plain_outline(proto: onnx.ModelProto) -> tuple[list[ir.Value], list[ir.Value]] | None:
    """The inputs and outputs, if there is surely nothing to replace and nothing to refuse."""
    if proto.functions:
        return None
    graph = proto.graph
    kinds = {(node.domain, node.op_type) for node in graph.node}
    if any(part in str(name) for part in _OF_INTEREST for _, name in kinds):
        return None
    if not {domain for domain, _ in kinds} <= {"", MICROSOFT}:
        return None
    if {name for _, name in kinds} >= _HARD_ACTIVATION or graph.sparse_initializer:
        return None
    constants = (
        a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.t.dims
    )
    if not all(map(_is_sound, (*graph.initializer, *constants))):
        return None
    ends = (*graph.input, *graph.output)
    if not all(isinstance(end.name, str) and end.type.HasField("tensor_type") for end in ends):
        return None
    if any(entry.key == COMPILED for entry in proto.metadata_props):
        return None
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    read = ir.serde.deserialize_value_info_proto
    return [read(value, None) for value in inputs], [read(value, None) for value in graph.output]


def _is_sound(tensor: onnx.TensorProto) -> bool:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return False
    if tensor.data_type != onnx.TensorProto.FLOAT:
        return not ir.DataType(tensor.data_type).is_floating_point()
    data = tensor.raw_data
    numbers = np.frombuffer(data, np.float32, len(data) // 4) if data else tensor.float_data
    return not np.isnan(numbers).any()
