"""Keep the channels last across the few float steps between integer layers.

A layer with a float result gives planes, as ONNX has it, and the next one wants pixels again.
"""

import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, only_use, replace
from qonnx_runtime._backends.cpu.convolutions import substitute_quantizer
from qonnx_runtime._backends.rewrites.convolutions import to_last
from qonnx_runtime._backends.rewrites.matching import matches, next_step
from qonnx_runtime._backends.rewrites.substitute import is_kernel

# onnxruntime's float convolutions have a layout of their own, and these convert to it and back.
BLOCKED = "com.microsoft.nchwc"


def keep_channels_last(graph: ir.Graph) -> None:
    for node in graph:
        if not (rank := _rank_of_planes(node)):
            continue
        values = [node.outputs[0]]
        while (step := next_step(values[-1])) is not None and _ignores_layout(step, values[-1]):
            values.append(step.outputs[0])
        if matches(step, "Transpose") and list(step.attributes.get_ints("perm", ())) == to_last(
            rank
        ):
            if step.outputs[0].is_graph_output():
                continue
            replace(step.outputs[0], values[-1])
        elif step is not None and _converts_planes(step, "ReorderInput"):
            step.attributes["channels_last"] = ir.AttrInt64("channels_last", 1)
        else:
            continue
        for value in values:
            value.shape = None
        if node.domain == BLOCKED:
            node.attributes["channels_last"] = ir.AttrInt64("channels_last", 1)
        else:
            node.op_type = "IntegerConvToFloatPixels"
        if values[-1].dtype == ir.DataType.UINT8:
            substitute_quantizer(values[-1])


def _rank_of_planes(node: ir.Node) -> int:
    """0 unless the node gives floats as planes, and could give them as pixels."""
    if is_kernel(node, "IntegerConvToFloat") and (weights := constant(node.inputs[1])) is not None:
        return weights.ndim
    return 4 if _converts_planes(node, "ReorderOutput") else 0


def _converts_planes(node: ir.Node, op_type: str) -> bool:
    is_ours = (node.domain, node.op_type) == (BLOCKED, op_type)
    return is_ours and not node.attributes.get_int("channels_last")


def _ignores_layout(node: ir.Node, x: ir.Value) -> bool:
    """Whether each result depends on one value of `x`, with the same bits wherever that stands."""
    if only_use(x) is None or first_input(node) is not x:
        return False
    numbers = (constant(value) for value in node.inputs[1:] if value is not None)
    is_exact = matches(node, "Relu", "Clip", "QuantizeLinear", "Add", "Sub", "Mul", "Div")
    return is_kernel(node, "HardSwish", "HardSigmoid", "Table") or (
        is_exact and all(array is not None and array.ndim == 0 for array in numbers)
    )
