"""Show the codes to which a MatMulNBits rounds its input, so that they can be judged and fed."""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from qonnx_core.formats.manifest import Manifest
from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.graph.functions import CODES
from qonnx_core.graph.layers import rounds_in_blocks
from qonnx_core.lowering.block_rounding import write_block_rounding


def expose_block_codes(model: ir.Model, manifest: Manifest) -> None:
    """The model's results keep their bits."""
    listed, opset = {entry.tensor for entry in manifest.activations}, model.opset_imports[""]
    nodes = [n for n in model.graph if rounds_in_blocks(n) and f"{n.name}/{CODES}" in listed]
    for node in nodes:
        builder, given = Builder(node, f"{node.name}/input"), node.attributes
        sizes = given["K"].as_int(), given["block_size"].as_int()
        codes, levels = write_block_rounding(builder, x := first_input(node), *sizes, opset, True)
        codes.name, levels.type, levels.shape = f"{node.name}/{CODES}", x.type, x.shape
        node.replace_input_with(0, levels)
    if nodes:
        NameFixPass()(model)
