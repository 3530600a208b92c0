"""ONNX's own inference, for one node at a time, so that it sees nothing that the file declares."""

import functools

import numpy as np
import onnx
import onnx_ir as ir

from qonnx_runtime._backends.inference.contents import Contents, numbers_in
from qonnx_runtime._backends.inference.sizes import Sizes, sizes_of

# The element type, the sizes, and the elements of a short constant vector.
_Input = tuple[ir.DataType, Sizes | None, tuple[int, ...] | None]
Result = tuple[ir.DataType | None, Contents | None]
# For some other operators, such as Attention, ONNX computes as if an unknown size were 0.
_RIGHT_ON_SYMBOLS = (
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Shape", "Split"),
    *("DepthToSpace", "Pad", "SpaceToDepth", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
    *("ArgMax", "ArgMin", "CumSum", "Dropout", "IsInf", "IsNaN", "LogSoftmax", "Mod", "Softmax"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LpNormalization"),
    *("ConvTranspose", "DynamicQuantizeLinear", "GRU", "LRN", "LSTM", "RNN", "TopK"),
)


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def standard_results(node: ir.Node, opset: int) -> list[Result]:
    """The type and the sizes of each output. The list is empty where ONNX cannot tell."""
    inputs: list[_Input | None] = []
    for x in node.inputs:
        if x is None:
            inputs.append(None)
        elif isinstance(x.type, ir.TensorType):
            inputs.append((x.type.dtype, sizes_of(x), numbers_in(x)))
        else:
            return []
    if node.op_type == "Constant" or any(a.type == a.type.GRAPH for a in node.attributes.values()):
        return []
    attributes = (ir.serde.serialize_attribute(a) for a in node.attributes.values())
    texts = tuple(attribute.SerializeToString() for attribute in attributes)
    results = _inferred(node.op_type, opset, texts, tuple(inputs), len(node.outputs))
    is_static = all(x is None or (x.shape is not None and x.shape.is_static()) for x in node.inputs)
    if is_static or node.op_type in _RIGHT_ON_SYMBOLS or node.op_type.startswith("Reduce"):
        return results
    return [(dtype, sizes and (None,) * len(sizes)) for dtype, sizes in results]


# The layers of a network repeat.
@functools.lru_cache(maxsize=1024)
def _inferred(
    op_type: str,
    opset: int,
    attributes: tuple[bytes, ...],
    inputs: tuple[_Input | None, ...],
    count: int,
) -> list[Result]:
    if (schema := schema_of(op_type, opset)) is None:
        return []
    node = onnx.NodeProto(op_type=op_type, output=[f"y{place}" for place in range(count)])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    types, data = {}, {}
    for place, described in enumerate(inputs):
        node.input.append(name := f"x{place}" if described else "")
        if described:
            dtype, sizes, elements = described
            types[name] = onnx.helper.make_tensor_type_proto(dtype, sizes)
            if elements is not None:
                array = np.array(elements, dtype.numpy()).reshape([-1] * len(sizes or ()))
                data[name] = onnx.numpy_helper.from_array(array, name)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []
    return [_read(found.get(name, onnx.TypeProto()).tensor_type) for name in node.output]


def _read(tensor: onnx.TypeProto.Tensor) -> Result:
    sizes = tuple(
        axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    return dtype, sizes if tensor.HasField("shape") else None
