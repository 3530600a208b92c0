"""Write each weight that has no grid for an integer kernel as its stored form and its decoding."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.manifest import EncodedEntry
from qonnx_core.graph.edits import Builder, first_input, is_op, replace
from qonnx_core.lowering.opsets import FIRST_OPSET_WITH_4_BITS, FIRST_OPSET_WITH_FLOAT8
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import placeholders
from qonnx_core.lowering.writer import Writer
from qonnx_core.scheme.decoding import (
    UINT4,
    Decoding,
    Step,
    Stored,
    looked_up,
    parts,
    rewritten,
    without_dequantize,
)
from qonnx_core.scheme.quantizers import EncodedWeight


class LowerEncodedWeights(LoweringPass):
    def __init__(self, writer: Writer, opset: int) -> None:
        self._writer, self._opset = writer, opset
        self.entries: list[EncodedEntry] = []

    def apply(self, graph: ir.Graph) -> None:
        # Tied weights share their decoding.
        written: dict[Decoding, tuple[ir.Value, Any]] = {}
        for node, weight in placeholders(graph, EncodedWeight):
            adapted = self._adapted(weight.decoding, node.outputs[0])
            if not self._writer.decodes(adapted):
                node.outputs[0].replace_all_uses_with(first_input(node))
                graph.remove(node, safe=True)
                continue
            if weight.decoding not in written:
                builder = Builder(node, weight.name)
                written[weight.decoding] = _write(builder, adapted)
            value, recipe = written[weight.decoding]
            self.entries.append(EncodedEntry(weight.name, recipe))
            replace(node.outputs[0], value)

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, EncodedWeight)

    def _adapted(self, decoding: Decoding, value: ir.Value) -> Decoding:
        """In the operators and types that this target has at this opset."""
        steps = [part for part in parts(decoding) if isinstance(part, Step)]
        has_blocks = any("block_size" in each.attributes for each in steps)
        needed = FIRST_OPSET_WITH_4_BITS if has_blocks else FIRST_OPSET_WITH_FLOAT8
        # onnxruntime computes a DQ on every run, and a Conv is quickest with a constant weight.
        is_convolved = any(is_op(reader, "Conv") for reader in value.consumers())
        if self._opset < needed or is_convolved or not self._writer.dequantizes_any_weight:
            decoding = without_dequantize(decoding)
        return rewritten(decoding, self._in_known_types)

    def _in_known_types(self, part: Decoding) -> Decoding:
        if not isinstance(part, Stored):
            return part
        dtype = part.array.dtype
        if dtype == UINT4 and self._opset < FIRST_OPSET_WITH_4_BITS:
            return Stored(part.role, part.array.astype(np.uint8))
        if dtype.name.startswith("float8") and self._opset < FIRST_OPSET_WITH_FLOAT8:
            table = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
            return looked_up(np.nan_to_num(table), part.array.view(np.uint8))
        return part


def _write(builder: Builder, decoding: Decoding) -> tuple[ir.Value, Any]:
    """The decoded value, and its recipe for the manifest."""
    values: dict[Decoding, ir.Value] = {}
    recipes: dict[Decoding, Any] = {}
    for part in parts(decoding):
        if isinstance(part, Stored):
            values[part] = builder.constant(part.role, part.array)
            recipes[part] = values[part].name
        else:
            inputs = [values[operand] for operand in part.inputs]
            values[part] = builder.node(part.op, part.op, inputs, **part.attributes)
            recipes[part] = [part.op, part.attributes, *(recipes[x] for x in part.inputs)]
    return values[decoding], recipes[decoding]
