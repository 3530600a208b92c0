"""Tell a plain float model at a glance, since reading its graph takes longer than opening it."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qonnx_core.formats.loading import COMPILED, ModelSource

# Parts of the names of operators that lead to a rewrite, or hold graphs that might.
_OF_INTEREST = ("Quantize", "QLinear", "Integer", "IsNaN", "If", "Loop", "Scan", "SequenceMap")
# Hard activations are written with both.
_HARD_ACTIVATION = {"Clip", "Div"}
_HAS_NO_NAN = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)


def float_outline(source: ModelSource) -> tuple[list[ir.Value], list[ir.Value]] | None:
    """The inputs and outputs, if there is surely nothing to replace and nothing to refuse."""
    if (proto := _parsed(source)) is None or proto.functions or not proto.graph.output:
        return None
    graph = proto.graph
    kinds = {(node.domain, node.op_type) for node in graph.node}
    if any(domain or any(part in str(name) for part in _OF_INTEREST) for domain, name in kinds):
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


def _parsed(source: ModelSource) -> onnx.ModelProto | None:
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        source = Path(source).read_bytes()
    proto = onnx.load_model_from_string(source) if isinstance(source, bytes) else source
    return proto if isinstance(proto, onnx.ModelProto) else None


def _is_sound(tensor: onnx.TensorProto) -> bool:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return False
    if tensor.data_type != onnx.TensorProto.FLOAT:
        return tensor.data_type in _HAS_NO_NAN
    data = tensor.raw_data
    numbers = np.frombuffer(data, np.float32, len(data) // 4) if data else tensor.float_data
    return not np.isnan(numbers).any()
