"""Merge neighbouring nodes of ours, so that the tensor between them is never written."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, only_use, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import UINT8
from qonnx_runtime._backends.matching.forms import made_by, maker, next_step
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion, in_order
from qonnx_runtime._backends.matching.reasons import present, require
from qonnx_runtime._backends.matching.substitute import (
    IDENTITY,
    attributes_of,
    set_constant,
    substitute,
)

# The last input of each is a table for its result.
_WITH_TABLE = (
    *("IntegerConv", "IntegerMatMul", "QuantizeCodes", "ScaledCodes", "Table"),
    *("IntegerAdd", "IntegerMul", "IntegerMulAdd", "IntegerAddMul"),
)
_LOOKUP = Op("Table", "x", Const("table"))


def _then(first: str, second: str) -> Op:
    return Op(second, Op(first, "a", "b", Const("inner"), name="first", once=True), "c", "table")


def product_attributes(product: ir.Node, first: ir.Value | None) -> dict[str, Any]:
    """Those of an IntegerMul, for a kernel that takes the factor `first` as `a`."""
    attributes = attributes_of(product)
    for role in () if product.inputs[0] is first else ("scale", "zero"):
        a, b = f"mul_a_{role}", f"mul_b_{role}"
        attributes[a], attributes[b] = attributes[b], attributes[a]
    return attributes


@fusion(_then("IntegerMul", "IntegerAdd"), "IntegerMulAdd")
def _product_and_sum(found: Match, _: Backend) -> None:
    require(np.array_equal(found.array("inner"), IDENTITY), "a table stands between")
    order = {"product_second": found.node.inputs.index(found["first"])}
    attributes = attributes_of(maker(found["first"])) | attributes_of(found.node) | order
    inputs = [found[name] for name in ("a", "b", "c", "table")]
    substitute(found.result, "IntegerMulAdd", inputs, attributes)


@fusion(_then("IntegerAdd", "IntegerMul"), "IntegerAddMul")
def _sum_and_product(found: Match, _: Backend) -> None:
    require(np.array_equal(found.array("inner"), IDENTITY), "a table stands between")
    total, gate, gate_table = found["first"], found["c"], IDENTITY
    if (lookup := _LOOKUP.match(gate)) is not None and lookup["x"].dtype == UINT8:
        gate, gate_table = lookup["x"], lookup.array("table")
    attributes = attributes_of(maker(total)) | product_attributes(found.node, first=total)
    inputs = found["a"], found["b"], gate, gate_table, found["table"]
    substitute(found.result, "IntegerAddMul", inputs, attributes)


@fusion(_LOOKUP)
def _tables(found: Match, _: Backend) -> None:
    x, table = found["x"], found.array("table")
    is_idle = np.array_equal(table, IDENTITY) and x.dtype == UINT8
    if (is_idle and not found.result.is_graph_output()) or append_table(x, table):
        replace(found.result, x)


def append_table(codes: ir.Value | None, table: np.ndarray) -> bool:
    """Let the kernel that makes `codes` apply it too, if it can."""
    node = made_by(codes, *_WITH_TABLE) if codes and only_use(codes) else None
    if node is None or (own := constant(node.inputs[-1])) is None or own.size != table.size:
        return False
    if table.dtype != np.uint8 and node.op_type != "Table":
        return False
    set_constant(node, len(node.inputs) - 1, table[own.view(np.uint8)])
    return True


@fusion(Op("GatherChannels", Const("tables")))
def _gathered_tables(found: Match, _: Backend) -> None:
    tables = found.array("tables").copy()
    for table, image in zip(tables, found.node.inputs[3:], strict=True):
        if not np.array_equal(table, IDENTITY) and append_table(image, table):
            table[:] = IDENTITY
    if not np.array_equal(tables, found.array("tables")):
        set_constant(found.node, 0, tables)


@fusion(Op("HardSigmoid HardSwish Pact PactCodes", Op("Cast", "x")))
def _casts(found: Match, _: Backend) -> None:
    """The kernels take and give float16 by themselves, and compute in float32."""
    require(found["x"].dtype == ir.DataType.FLOAT16, "its input is not float16")
    if found.node.op_type != "PactCodes":
        (narrow,) = present(next_step(found.result, "Cast"), "its result is float32").outputs
        require(narrow.dtype == ir.DataType.FLOAT16, "its result is not float16")
        replace(narrow, found.result)
    found.node.replace_input_with(0, found["x"])


merge_kernels = in_order(_product_and_sum, _sum_and_product, _tables, _gathered_tables, _casts)
