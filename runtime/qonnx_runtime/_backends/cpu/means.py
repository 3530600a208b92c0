"""Give DQ -> ReduceMean over the pixels of one image to a kernel.

PyTorch's exporter writes global pooling so. A sum of floats depends on its order. onnxruntime
takes one image pixel by pixel, slowly. For a batch, its order depends on the CPU and on the count
of threads, so there its own nodes stay.
"""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    operand,
    replace,
    scalar,
)
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import made_by, matches
from qonnx_runtime._stock import open_session

_PROBE = """<ir_version: 10, opset_import: ["" : 21]>
probe (float[1, h, w, c] x) => (float[1, 1, 1, c] y) <int64[2] axes = {1, 2}>
{ y = ReduceMean (x, axes) }"""


def substitute_means(graph: ir.Graph) -> None:
    for node in graph:
        if not matches(node, "ReduceMean"):
            continue
        axes = node.attributes.get_ints("axes") or constant(operand(node, 1))
        source = made_by(node.inputs[0], "DequantizeLinear")
        if source is None or axes is None or sorted(np.ravel(axes) % 4) != [1, 2]:
            continue
        scale, zero = scalar(source.inputs[1]), scalar(operand(source, 2))
        if scale is None or zero is None or not _is_image(first_input(source)):
            continue
        if _sums_in_order():
            _substitute(node, source, {"scale": scale, "zero": zero})


def _is_image(codes: ir.Value) -> bool:
    """Whether it is uint8 with 4 axes. onnxruntime saves no shapes, but a convolution tells."""
    value = codes
    while (node := value.producer()) is not None and node.op_type == "Table":
        value = first_input(node)
    if node is None or node.op_type not in ("IntegerConv", "QLinearConv"):
        return False
    weights = constant(node.inputs[1 if node.op_type == "IntegerConv" else 3])
    return codes.dtype == ir.DataType.UINT8 and weights is not None and weights.ndim == 4


@functools.cache
def _sums_in_order() -> bool:
    session = open_session(ir.from_proto(onnx.parser.parse_model(_PROBE)), intra_op_num_threads=1)
    for shape in ((19, 21, 37), (99, 1, 8), (1, 99, 8), (30, 30, 1)):
        x = np.random.default_rng(0).random((1, *shape), np.float32)
        pixels = x.reshape(-1, shape[-1])
        expected = pixels.cumsum(0)[-1] / np.float32(len(pixels))
        if session.run(None, {"x": x})[0].tobytes() != expected.tobytes():
            return False
    return True


def _substitute(mean: ir.Node, source: ir.Node, attributes: dict[str, float]) -> None:
    name, codes = mean.name or str(mean.outputs[0].name), first_input(source)
    ours = ir.node("ImageMean", [codes], attributes, domain=KERNEL_DOMAIN, name=name)
    real = ir.Node(source.domain, source.op_type, source.inputs, source.attributes)
    stock = ir.Node("", mean.op_type, [real.outputs[0], *mean.inputs[1:]], mean.attributes)
    branches = {}
    for branch, nodes in (("then_branch", [ours]), ("else_branch", [real, stock])):
        for node in nodes:
            node.outputs[0].name = f"{name}.{node.op_type}"
            node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
        branches[branch] = ir.Graph([], nodes[-1].outputs, nodes=nodes, name=f"{name}.{branch}")
    builder = Builder(mean, name)
    shape = builder.node("shape", "Shape", [codes])
    count = builder.node("count", "Gather", [shape, builder.constant("first", np.int64(0))])
    is_single = builder.node("is_single", "Equal", [count, builder.constant("one", np.int64(1))])
    replace(mean.outputs[0], builder.node("If", "If", [is_single], "", **branches))
