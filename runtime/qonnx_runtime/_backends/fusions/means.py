"""Give DQ -> ReduceMean over an image's pixels, which is PyTorch's global pooling, to a kernel.

A sum of floats depends on its order. onnxruntime takes one image with the channels last pixel by
pixel, slowly. For a batch, its order depends on the CPU and on the count of threads. So to keep its
bits, its own nodes stay for batches.
"""

import functools

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import substitute_on_codes
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import Codes
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.probe import keeps_bits
from qonnx_runtime._backends.matching.reasons import IN_FLOAT, require
from qonnx_runtime._backends.matching.substitute import Attributes

_PROBE = """probe (uint8[1, h, w, c] x) => (float[1, 1, 1, c] y)
<int64[2] axes = {1, 2}, float scale = {0.3}>
{ real = DequantizeLinear (x, scale)  y = ReduceMean (real, axes) }"""


@fusion(Op("ReduceMean GlobalAveragePool", Op("DequantizeLinear", "x", name="real")), "ImageMean")
def means(found: Match, backend: Backend) -> None:
    node, x = found.node, found["x"]
    attributes = Codes.of(maker(found["real"])).grid().attributes()
    given = node.attributes.get_ints("axes") or constant(operand(node, 1))
    given = (2, 3) if node.op_type == "GlobalAveragePool" else given
    axes = [] if given is None else sorted(np.ravel(given) % 4)
    require(len(sizes_of(x) or ()) == 4 and axes in ([1, 2], [2, 3]), "it is not over an image")
    if backend.same_bits:
        require(axes == [1, 2] and _sums_in_order(), IN_FLOAT)
        return _for_one_image(found, attributes)
    substitute_on_codes(node, found.result, "ImageMean", [x], [], attributes, 4 * (axes == [2, 3]))


@functools.cache
def _sums_in_order() -> bool:
    random, shapes = np.random.default_rng(0), ((19, 21, 37), (99, 1, 8), (1, 99, 8), (30, 30, 1))
    calls = ({"x": random.integers(0, 256, (1, *shape), np.uint8)} for shape in shapes)
    return keeps_bits(means, _PROBE, calls)


def _for_one_image(found: Match, attributes: Attributes) -> None:
    mean, source, codes = found.node, maker(found["real"]), found["x"]
    name = mean.name or str(found.result.name)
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
    replace(found.result, builder.node("If", "If", [is_single], "", **branches))
