"""Bring Q and DQ nodes into the form in which onnxruntime fuses them on the CPU.

None of these edits changes a result. The CPU provider makes them for itself, and no other does.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, only_consumer, operand, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import requantized
from qonnx_runtime._backends.layers.codes import INT8, UINT8, CodeGrid, Codes, grid_of
from qonnx_runtime._backends.matching.forms import made_by, maker, matches
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import fixed, require
from qonnx_runtime._backends.matching.substitute import set_constant

# They only pick values, and the CUDA provider has them for uint8. MaxPool gets a kernel of ours.
_RUN_ON_CODES = "Concat Expand Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze"


@fusion(Op("QuantizeLinear", "x"))
def unsign_activations(found: Match, _: Backend) -> None:
    """int8 codes that only DQ nodes read become uint8, with zero points 128 higher."""
    codes, readers = found.result, found.result.consumers()
    if codes.dtype != INT8 or codes.is_graph_output() or constant(found["x"]) is not None:
        return
    require(all(matches(node, "DequantizeLinear") for node in readers), "its codes are read")
    zeros = {node: Codes.of(node).grid(INT8).unsigned_zero for node in (found.node, *readers)}
    for node, zero in zeros.items():
        node.resize_inputs(3)
        set_constant(node, 2, np.array(zero, np.uint8))
    found.node.attributes.pop("output_dtype", None)
    codes.type = ir.TensorType(UINT8)


@fusion(Op("QuantizeLinear", Op("Relu Clip", "x", name="clamped", once=True)))
def drop_idle_clamps(found: Match, _: Backend) -> None:
    """A Relu or a Clip is idle before a Q that saturates at its bounds, or within them."""
    clamp, grid = maker(found["clamped"]), Codes.of(found.node).grid()
    bounds = np.array([0 if clamp.op_type == "Relu" else -np.inf, np.inf], np.float32)
    for place in (0, 1):
        if (given := operand(clamp, place + 1)) is not None:
            bounds[place] = fixed(given, "bounds").item()
    if grid.codes(bounds).tolist() == [0, 255]:
        replace(found["clamped"], found["x"])


@fusion(Op("QuantizeLinear", Op(_RUN_ON_CODES, name="moved")))
def quantize_before_moves(found: Match, _: Backend) -> None:
    """DQ -> Reshape -> Q becomes DQ -> Q -> Reshape, so that codes move instead of floats."""
    grid = Codes.of(found.node).grid()
    if _picks_levels(found["moved"]):
        replace(found.result, _as_codes(found["moved"], found.node, grid))


def _picks_levels(value: ir.Value) -> bool:
    if grid_of(made_by(value, "DequantizeLinear")):
        return True
    node = made_by(value, *_RUN_ON_CODES.split())
    return bool(node and only_consumer(value) and all(map(_picks_levels, _data_inputs(node))))


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    return [v for v in node.inputs[: None if node.op_type == "Concat" else 1] if v is not None]


def _as_codes(value: ir.Value, anchor: ir.Node, grid: CodeGrid) -> ir.Value:
    if source := grid_of(node := maker(value)):
        return requantized(anchor, first_input(node), source, grid)
    data = [_as_codes(each, anchor, grid) for each in _data_inputs(node)]
    inputs = [*data, *node.inputs[len(data) :]]
    codes = Builder(anchor, str(node.name)).node(
        "codes", node.op_type, inputs, "", **node.attributes
    )
    codes.type, codes.shape = ir.TensorType(UINT8), value.shape
    return codes
