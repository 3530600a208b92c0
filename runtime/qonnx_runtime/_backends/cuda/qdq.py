"""Bring Q and DQ nodes into the form in which onnxruntime fuses them on the CPU.

None of these edits changes a result. The CPU provider makes them for itself, and no other does.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    only_consumer,
    operand,
    replace,
    scalar,
)
from qonnx_runtime._backends.rewrites.matching import made_by, matches, next_step
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel, substitute

# They only pick values, and the CUDA provider has them for uint8. MaxPool gets a kernel of ours.
_RUN_ON_CODES = (
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose"),
    "Unsqueeze",
)


class CodeGrid(NamedTuple):
    scale: np.float32
    zero: int


def grid_of(node: ir.Node | None) -> CodeGrid | None:
    """That of a Q or a DQ between float32 and uint8, if it has one positive, constant scale."""
    if not matches(node, "QuantizeLinear", "DequantizeLinear"):
        return None
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else first_input(node)
    if codes.dtype != ir.DataType.UINT8:
        return None
    scale = constant(node.inputs[1])
    zero = 0 if operand(node, 2) is None else scalar(node.inputs[2])
    if scale is None or scale.size != 1 or zero is None:
        return None
    if not 0 < scale.item() < np.inf:
        return None
    return CodeGrid(scale.flat[0], int(zero))


def source_of(node: ir.Node) -> ir.Node | None:
    """The DQ with a grid that gives `node` its first input."""
    source = made_by(node.inputs[0], "DequantizeLinear")
    return source if grid_of(source) else None


def target_of(node: ir.Node) -> ir.Node | None:
    """The Q with a grid that alone reads the result of `node`."""
    target = next_step(node.outputs[0], "QuantizeLinear")
    return target if grid_of(target) else None


def unsign_activations(graph: ir.Graph) -> None:
    """int8 codes that only DQ nodes read become uint8, with zero points 128 higher."""
    for node in graph:
        codes = node.outputs[0]
        if not matches(node, "QuantizeLinear") or codes.dtype != ir.DataType.INT8:
            continue
        readers = codes.consumers()
        if codes.is_graph_output() or not all(matches(r, "DequantizeLinear") for r in readers):
            continue
        zeros = {each: scalar(operand(each, 2)) for each in (node, *readers)}
        if None in zeros.values() or constant(node.inputs[0]) is not None:
            continue
        builder = Builder(node, str(codes.name))
        for each, zero in zeros.items():
            each.replace_input_with(2, builder.constant("zero", np.uint8((zero or 0) + 128)))
        node.attributes.pop("output_dtype", None)
        codes.type = ir.TensorType(ir.DataType.UINT8)


def drop_idle_clamps(graph: ir.Graph) -> None:
    """A Relu or a Clip is idle before a Q that saturates at its bounds, or within them."""
    for node in graph:
        if not matches(node, "Relu", "Clip"):
            continue
        target = target_of(node)
        if target is None or (grid := grid_of(target)) is None:
            continue
        ends = (0.0 if node.op_type == "Relu" else -np.inf, np.inf)
        given = (operand(node, 1), operand(node, 2))
        bounds = [end if v is None else scalar(v) for v, end in zip(given, ends, strict=True)]
        if None in bounds:
            continue
        with np.errstate(over="ignore"):
            low, high = np.rint(np.array(bounds, np.float32) / grid.scale) + grid.zero
        if low <= 0 and high >= 255:
            target.replace_input_with(0, node.inputs[0])
            graph.remove(node, safe=True)


def quantize_before_moves(graph: ir.Graph) -> None:
    """DQ -> Reshape -> Q becomes DQ -> Q -> Reshape, so that codes move instead of floats."""
    for node in reversed(graph):
        is_moved = matches(node, "QuantizeLinear") and made_by(node.inputs[0], *_RUN_ON_CODES)
        if is_moved and grid_of(node) and _picks_levels(first_input(node)):
            replace(node.outputs[0], _as_codes(first_input(node), node))


def _picks_levels(value: ir.Value) -> bool:
    if grid_of(made_by(value, "DequantizeLinear")):
        return True
    node = made_by(value, *_RUN_ON_CODES)
    if node is None or only_consumer(value) is None:
        return False
    return all(_picks_levels(each) for each in _data_inputs(node))


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    return [v for v in node.inputs[: None if node.op_type == "Concat" else 1] if v is not None]


def _as_codes(value: ir.Value, quantize: ir.Node) -> ir.Value:
    node = value.producer()
    assert node is not None
    if matches(node, "DequantizeLinear"):
        return requantized(node, quantize)
    data = [_as_codes(each, quantize) for each in _data_inputs(node)]
    builder = Builder(quantize, str(node.name))
    inputs = [*data, *node.inputs[len(data) :]]
    codes = builder.node("codes", node.op_type, inputs, "", **node.attributes)
    codes.type, codes.shape = ir.TensorType(ir.DataType.UINT8), value.shape
    return codes


def requantized(source: ir.Node, quantize: ir.Node) -> ir.Value:
    """The codes that `quantize` would make of the DQ `source`, computed in front of `quantize`."""
    if grid_of(source) == grid_of(quantize):
        return first_input(source)
    inputs = [source.outputs[0], *quantize.inputs[1:]]
    builder = Builder(quantize, str(quantize.name))
    codes = builder.node("early", "QuantizeLinear", inputs, quantize.domain, **quantize.attributes)
    codes.type, codes.shape = ir.TensorType(ir.DataType.UINT8), source.outputs[0].shape
    return codes


def substitute_quantizers(graph: ir.Graph) -> None:
    """Our kernel gives NaN the CPU's code, and takes in a Clip or a table after it."""
    for node in graph:
        if matches(node, "QuantizeLinear") and (grid := grid_of(node)):
            inputs, scale = (node.inputs[:1], {"table": IDENTITY}), float(grid.scale)
            substitute(node.outputs[0], "QuantizeCodes", *inputs, scale=scale, zero=grid.zero)


def drop_identity_tables(graph: ir.Graph) -> None:
    for node in graph:
        if not is_kernel(node, "Table") or (result := node.outputs[0]).is_graph_output():
            continue
        table, x = constant(node.inputs[1]), first_input(node)
        if x.dtype == result.dtype and table is not None and np.array_equal(table, IDENTITY):
            result.replace_all_uses_with(x)
            graph.remove(node, safe=True)
