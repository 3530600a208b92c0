"""Write a dynamically quantized LSTM or GRU as a Scan, so that its length can vary.

ONNX's own LSTM and GRU cannot quantize the state at each step, as PyTorch does.
"""

import re

import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import OUTER, Builder, replace
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import Dynamic, Recurrence, placeholders, set_placeholder
from qonnx_core.scheme.quantizers import PACKED

_CELLS = {
    "lstm": """
        h, c = Split <axis = 1, num_outputs = 2> (state)
        from_h = Gemm <transB = 1> (h, weight, bias)
        sums = Add (from_x, from_h)
        i, f, g, o = Split <axis = 1, num_outputs = 4> (sums)
        admit = Sigmoid (i)
        forget = Sigmoid (f)
        candidate = Tanh (g)
        emit = Sigmoid (o)
        kept = Mul (forget, c)
        added = Mul (admit, candidate)
        next_c = Add (kept, added)
        squashed = Tanh (next_c)
        next_h = Mul (emit, squashed)
        next = Concat <axis = 1> (next_h, next_c)""",
    "gru": """
        from_h = Gemm <transB = 1> (state, weight, bias)
        reset_x, keep_x, new_x = Split <axis = 1, num_outputs = 3> (from_x)
        reset_h, keep_h, new_h = Split <axis = 1, num_outputs = 3> (from_h)
        reset_sum = Add (reset_x, reset_h)
        reset = Sigmoid (reset_sum)
        keep_sum = Add (keep_x, keep_h)
        keep = Sigmoid (keep_sum)
        gated = Mul (new_h, reset)
        new_sum = Add (new_x, gated)
        new = Tanh (new_sum)
        change = Sub (state, new)
        kept = Mul (change, keep)
        next = Add (kept, new)""",
}
_BODY = """step (float[n, s] state, float[n, g] from_x, float[g, h] weight, float[g] bias)
    => (float[n, s] next, float[n, s] result) {{ {} result = Identity (next) }}"""
# Around a cell, for a packed sequence. Rows that rest must not widen the state's range.
_PACKED = """
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    minus_one = Constant <value_ints = [-1]> ()
    far = Constant <value_ints = [2147483647]> ()
    gates = Slice (from_x, zero, minus_one, one)
    active = Slice (from_x, minus_one, far, one)
    live = Mul (state, active)
    {}
    is_active = Cast <to = 9> (active)
    next = Where (is_active, stepped, state)"""


class LowerRecurrences(LoweringPass):
    def apply(self, graph: ir.Graph) -> None:
        for node, placeholder in placeholders(graph, Recurrence):
            from_x, state, weight, bias = node.inputs
            body = ir.serde.deserialize_graph(
                onnx.parser.parse_graph(_BODY.format(_steps(placeholder.cell)))
            )
            body.meta[OUTER] = graph
            for outer in (bias, weight):
                assert outer is not None
                body.inputs.pop().replace_all_uses_with(outer)
            for value in (*body.inputs, *(value for step in body for value in step.outputs)):
                value.name = f"{placeholder.name}.{value.name}"
                made_by = value.producer()
                is_float = made_by is None or made_by.op_type not in ("Constant", "Cast")
                value.type = ir.TensorType(ir.DataType.FLOAT) if is_float else None
                value.shape = None
            for step in body:
                step.name = step.outputs[0].name
            if placeholder.max_code:
                _quantize_state(body, Dynamic(placeholder.name, placeholder.max_code))

            attributes: dict[str, ir.Graph | int] = {"body": body, "num_scan_inputs": 1}
            scan = ir.node(
                "Scan", [state, from_x], attributes, num_outputs=2, name=f"{placeholder.name}.Scan"
            )
            last, states = scan.outputs
            last.name, states.name = f"{placeholder.name}.last", f"{placeholder.name}.states"
            node.prepend(scan)
            replace(node.outputs[0], states)

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, Recurrence)


def _steps(cell: str) -> str:
    if not cell.endswith(PACKED):
        return _CELLS[cell]
    inner = {"from_x": "gates", "state": "live", "next": "stepped"}
    text = _CELLS[cell.removesuffix(PACKED)]
    return _PACKED.format(re.sub(r"\w+", lambda word: inner.get(word[0], word[0]), text))


def _quantize_state(body: ir.Graph, placeholder: Dynamic) -> None:
    product = next(node for node in body if node.op_type == "Gemm")
    quantized = Builder(product, placeholder.name).node("quantized", "", product.inputs[:1])
    node = quantized.producer()
    assert node is not None
    set_placeholder(node, placeholder)
    product.replace_input_with(0, quantized)
