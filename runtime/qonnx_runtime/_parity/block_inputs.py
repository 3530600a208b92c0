"""Show the codes to which a MatMulNBits rounds its input, so that they can be judged and fed."""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from qonnx_core.formats.manifest import Manifest
from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.graph.functions import CODES
from qonnx_core.graph.layers import rounds_in_blocks
from qonnx_core.lowering.block_rounding import write_block_rounding
from qonnx_core.scheme.blocks import rounded_in_blocks
from qonnx_runtime._stock import open_session

OTHER_ROUNDING = (
    "On this CPU, onnxruntime's MatMulNBits does not round its input in blocks. The check did so "
    "for it, and results here can differ from PyTorch's by about the noise of that rounding."
)
# The sum of 64 inputs, whose weights are all 1.
_PROBE = f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
probe (float[2, 64] x) => (float[2, 1] y)
<uint8[1, 2, 16] codes = {{{"153, " * 31}153}}, float[2] scale = {{1, 1}}, uint8[1] zero = {{136}}>
{{
    y = com.microsoft.MatMulNBits <K = 64, N = 1, block_size = 32, accuracy_level = 4>
        (x, codes, scale, zero)
}}"""


def rounds_otherwise(model: ir.Model) -> bool:
    """Whether it has such products, and this CPU lacks their kernel, as Arm without dots does."""
    return any(map(rounds_in_blocks, model.graph)) and not _has_kernel()


@functools.cache
def _has_kernel() -> bool:
    x = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    (y,) = open_session(onnx.parser.parse_model(_PROBE)).run(None, {"x": x})
    return bool(np.allclose(y, rounded_in_blocks(x, 32).sum(1, keepdims=True), 0, 1e-4))


def expose_block_codes(model: ir.Model, manifest: Manifest, in_float: bool = False) -> None:
    """The results keep their bits, unless the products are to run `in_float` on the levels."""
    listed, opset = {entry.tensor for entry in manifest.activations}, model.opset_imports[""]
    nodes = [n for n in model.graph if rounds_in_blocks(n) and f"{n.name}/{CODES}" in listed]
    for node in nodes:
        builder, given, x = Builder(node, f"{node.name}/input"), node.attributes, first_input(node)
        sizes = given["K"].as_int(), given["block_size"].as_int()
        codes, levels = write_block_rounding(builder, x, *sizes, opset, not in_float)
        codes.name, levels.type, levels.shape = f"{node.name}/{CODES}", x.type, x.shape
        node.replace_input_with(0, levels)
        if in_float:
            del given["accuracy_level"]
    if nodes:
        NameFixPass()(model)
