"""Look an embedding's rows up among its codes, and dequantize only those.

Otherwise the runtime would hold the whole table in float, or compute it on every run.
"""

import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, is_op, producer, replace
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.writer import Writer
from qonnx_core.scheme.quantizers import WeightQuantizer

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
_NIBBLES = (ir.DataType.UINT4, ir.DataType.INT4)
_DECODING = ("Cast", "Add", "Sub", "Mul", "DequantizeLinear")
# For a smaller table, the further nodes cost more than its floats.
_LEAST_SIZE = 4096


class GatherCodes(LoweringPass):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def requires(self, model: ir.Model) -> None:
        self.require_lowered(model, WeightQuantizer)

    def apply(self, graph: ir.Graph) -> None:
        for node in list(graph.all_nodes()) if self._writer.folds_weights else ():
            if not is_op(node, "Gather") or node.attributes.get_int("axis", 0) != 0:
                continue
            table = first_input(node)
            if table.shape is None or len(table.shape) != 2 or not table.shape.is_static():
                continue
            rows, width = table.shape.numpy()
            if rows * width >= _LEAST_SIZE and (steps := _decoding(table)):
                replace(node.outputs[0], _Lookup(node, rows).decoded(steps))


def _decoding(table: ir.Value) -> list[ir.Node]:
    """The nodes that make `table` of constant codes, first to last. Empty if there are none."""
    steps: list[ir.Node] = []
    while table.dtype not in _BYTES + _NIBBLES:
        node = producer(table, *_DECODING)
        if node is None or any(constant(value) is None for value in node.inputs[1:]):
            return []
        if is_op(node, "DequantizeLinear") and not _has_blocks_in_rows(node):
            return []
        steps.insert(0, node)
        table = first_input(node)
    return steps


def _has_blocks_in_rows(node: ir.Node) -> bool:
    return bool(node.attributes.get_int("block_size")) and node.attributes.get_int("axis", 1) == 1


class _Lookup:
    def __init__(self, gather: ir.Node, rows: int) -> None:
        self._builder = Builder(gather, str(gather.name))
        self._indices, self._rows = gather.inputs[1], rows

    def decoded(self, steps: list[ir.Node]) -> ir.Value:
        result = self._gathered(first_input(steps[0]))
        for step in steps:
            attributes = {name: attribute.value for name, attribute in step.attributes.items()}
            if is_op(step, "DequantizeLinear"):
                attributes["axis"] = -1
            operands = [result, *map(self._for_each_index, step.inputs[1:])]
            result = self._builder.node(step.op_type, step.op_type, operands, "", **attributes)
        return result

    def _for_each_index(self, value: ir.Value | None) -> ir.Value | None:
        array = constant(value)
        varies = array is not None and array.ndim == 2 and len(array) == self._rows
        return self._gathered(value) if value is not None and varies else value

    def _gathered(self, table: ir.Value) -> ir.Value:
        if table.dtype in _NIBBLES:
            # Gather takes no 4-bit type. The runtime widens them once, at load.
            wide = _BYTES[_NIBBLES.index(table.dtype)]
            table = self._builder.node("Widen", "Cast", [table], to=wide)
        return self._builder.node("Gather", "Gather", [table, self._indices])
