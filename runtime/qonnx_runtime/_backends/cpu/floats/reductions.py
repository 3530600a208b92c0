"""Give GroupNorm, and sums over middle axes, to kernels that add in another order."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, operand, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.floats.plain_forms import Steps
from qonnx_runtime._backends.cpu.rows.layouts import between_reshapes
from qonnx_runtime._backends.inference.contents import numbers_in
from qonnx_runtime._backends.inference.sizes import have_one_shape, sizes_of
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import present, require
from qonnx_runtime._backends.matching.substitute import add_kernel, substitute

# In the order of the kernel's kinds.
REDUCTIONS = "ReduceSum", "ReduceMean", "ReduceL2"
# The kernel sums a vector of neighbours at a time.
_LEAST_WIDTH = 8


def reduced_axes(node: ir.Node) -> list[int]:
    """In order, or none if they are not known."""
    rank = len(sizes_of(first_input(node)) or ())
    given = node.attributes.get_ints("axes") or numbers_in(operand(node, 1)) or ()
    axes = [axis % rank for axis in given if isinstance(axis, int) and -rank <= axis < rank]
    return sorted(axes) if len(set(axes)) == len(given) else []


@fusion(Op(" ".join(REDUCTIONS), "x"), "ReduceAxes")
def reductions(found: Match, _: Backend) -> None:
    node, axes, sizes = found.node, reduced_axes(found.node), sizes_of(found["x"]) or ()
    require(found["x"].dtype == ir.DataType.FLOAT, "it is not in float32")
    require(axes and axes[-1] - axes[0] < len(axes), "its axes are no neighbours")
    inner = [size if isinstance(size, int) else _LEAST_WIDTH for size in sizes[axes[-1] + 1 :]]
    require(np.prod(inner) >= _LEAST_WIDTH, "it sums the last axes")
    attributes = {"first": axes[0], "count": len(axes), "kind": REDUCTIONS.index(node.op_type)}
    attributes["keepdims"] = node.attributes.get_int("keepdims", 1)
    substitute(found.result, "ReduceAxes", [found["x"]], attributes)


@fusion(Op("InstanceNormalization", "x", Const("gain"), Const("bias")), "GroupMoments")
def group_norms(found: Match, _: Backend) -> None:
    """A GroupNorm is one between a Reshape to [n, groups, -1] and another one back."""
    x, y, gain = found["x"], found.result, found.array("gain")
    sizes = present(sizes_of(x), "its input's rank is not known")
    require(x.dtype == ir.DataType.FLOAT and len(sizes) >= 3, "it is not in float32")
    require(gain.shape == sizes[1:2], "it has no gain for each channel")
    outer = between_reshapes(x, y)
    match sizes_of(outer[0]):
        case (images, int(channels), _, *_) as whole if have_one_shape(*outer):
            if images == sizes[0] and channels % gain.size == 0:
                (x, y), sizes = outer, whole
    attributes = {"epsilon": found.node.attributes.get_float("epsilon", 1e-5), "channels_last": 0}
    inputs = x, gain, found["bias"]
    scale, shift = add_kernel(found.node, "GroupMoments", inputs, attributes, results=2)
    for moment in scale, shift:
        moment.type, moment.shape = x.type, ir.Shape([*sizes[:2], *[1] * len(sizes[2:])])
    step = Steps(found.node, x)
    replace(y, step("Add", step("Mul", x, scale), shift))
