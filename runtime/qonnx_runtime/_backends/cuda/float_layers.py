"""Fit a QDQ graph to the CUDA provider, which computes layers in float and fuses no Q or DQ."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, replace
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import matches
from qonnx_runtime._stock import NO_OPTIMIZATION, run_once

_FLOAT_OPERATORS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_FOLDED = ("DequantizeLinear", "Cast", "Add", "Sub", "Mul", "Reshape", "Transpose")


def compute_sums_in_float(graph: ir.Graph) -> None:
    """The provider has no integer layer on uint8. As floats, whole numbers are exact to 2^24."""
    for node in graph.all_nodes():
        if (
            not matches(node, *_FLOAT_OPERATORS)
            or not (chain := Chain(node.outputs[0])).take_floats()
        ):
            continue
        # Sub would follow a vector of zero points along the last axis, which suits a matrix alone.
        zeros = node.inputs[2 : 3 if node.op_type == "MatMulInteger" else 4]
        if any(zero and sizes_of(zero) not in ((), (1,)) for zero in zeros):
            continue
        builder, operands = Builder(node, str(node.name)), []
        for place, role in enumerate("xw"):
            value = _as_float(builder, role, node.inputs[place])
            if (zero := operand(node, 2 + place)) is not None:
                value = builder.node(
                    f"{role}.Sub", "Sub", [value, _as_float(builder, f"{role}_zero", zero)]
                )
                value.type = ir.TensorType(ir.DataType.FLOAT)
            operands.append(value)
        op_type = _FLOAT_OPERATORS[node.op_type]
        replace(chain.value, builder.node(op_type, op_type, operands, "", **node.attributes))


def _as_float(builder: Builder, role: str, value: ir.Value | None) -> ir.Value:
    result = builder.node(role, "Cast", [value], to=ir.DataType.FLOAT)
    result.type = ir.TensorType(ir.DataType.FLOAT)
    return result


def fold_weights(model: ir.Model) -> None:
    """Dequantize constants now. The provider would at every run, and has no DQ for int32."""
    for node in model.graph:
        arrays = [constant(value) for value in node.inputs if value is not None]
        if node.domain or not arrays or any(array is None for array in arrays):
            continue
        result = node.outputs[0]
        if node.op_type in _FOLDED and result.dtype in _FLOATS and not result.is_graph_output():
            builder = Builder(node, str(result.name))
            replace(result, builder.constant("folded", _evaluate(model, node)))


def _evaluate(model: ir.Model, node: ir.Node) -> np.ndarray:
    inputs = [
        value and ir.val(f"input_{index}", const_value=ir.convenience.get_const_tensor(value))
        for index, value in enumerate(node.inputs)
    ]
    copied = ir.Node("", node.op_type, inputs, node.attributes)
    graph = ir.Graph(
        [],
        copied.outputs,
        nodes=[copied],
        initializers=[v for v in inputs if v],
        opset_imports={"": model.opset_imports[""]},
        name="fold",
    )
    single = ir.Model(graph, ir_version=max(model.ir_version, 4))
    (result,) = run_once(
        single, {}, graph_optimization_level=NO_OPTIMIZATION, intra_op_num_threads=1
    ).values()
    return result
