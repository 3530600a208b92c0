"""Merge neighbouring nodes of ours, so that the tensor between them is never written."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    only_use,
    replace,
)
from qonnx_runtime._backends.rewrites.matching import made_by, next_step
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel, substitute

# The last input of each is a table for its result.
_WITH_TABLE = (
    "IntegerConv",
    "IntegerMatMul",
    "QuantizeCodes",
    "IntegerAdd",
    "IntegerMul",
    "IntegerMulAdd",
    "IntegerAddMul",
    "ScaledCodes",
)


def merge_kernels(graph: ir.Graph) -> None:
    for node in graph:
        if is_kernel(node, "IntegerAdd"):
            _merge_product_into(node)
        elif is_kernel(node, "IntegerMul"):
            _merge_sum_into(node)
    for node in graph:
        if is_kernel(node, "Table"):
            _merge_table(node)
        elif is_kernel(node, "GatherChannels"):
            _merge_gather_tables(node)
        elif is_kernel(node, "HardSigmoid", "HardSwish", "Pact", "PactCodes"):
            _merge_casts(node)


def _only_for(value: ir.Value | None, *kernels: str) -> ir.Node | None:
    """The kernel that makes `value`, if that is used once."""
    if value is None or only_use(value) is None:
        return None
    return node if is_kernel(node := value.producer(), *kernels) else None


def _bare(value: ir.Value | None, kernel: str) -> ir.Node | None:
    """The same, if it has no table of its own yet."""
    node = _only_for(value, kernel)
    return node if node is not None and np.array_equal(_table(node), IDENTITY) else None


def _table(node: ir.Node) -> np.ndarray:
    table = constant(node.inputs[-1])
    return np.empty(0) if table is None else table


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def product_attributes(product: ir.Node, first: int) -> dict[str, Any]:
    """Those of an IntegerMul, for a kernel that takes the factor at place `first` as `a`."""
    attributes = attribute_values(product)
    for role in ("scale", "zero") if first else ():
        a, b = f"mul_a_{role}", f"mul_b_{role}"
        attributes[a], attributes[b] = attributes[b], attributes[a]
    return attributes


def _merge_product_into(add: ir.Node) -> None:
    for place in (0, 1):
        if (product := _bare(add.inputs[place], "IntegerMul")) is not None:
            operands = [*product.inputs[:2], add.inputs[1 - place], add.inputs[2]]
            attributes = (
                attribute_values(product) | attribute_values(add) | {"product_second": place}
            )
            return substitute(add.outputs[0], "IntegerMulAdd", operands, {}, [], **attributes)


def _merge_sum_into(product: ir.Node) -> None:
    for place in (0, 1):
        if (add := _bare(product.inputs[place], "IntegerAdd")) is None:
            continue
        attributes = attribute_values(add) | product_attributes(product, first=place)
        gate, table = product.inputs[1 - place], IDENTITY
        lookup = None if gate is None else gate.producer()
        if is_kernel(lookup, "Table") and _is_unsigned(lookup):
            gate, table = first_input(lookup), _table(lookup)
        constants = {"gate": table, "table": _table(product)}
        operands = [*add.inputs[:2], gate]
        return substitute(product.outputs[0], "IntegerAddMul", operands, constants, **attributes)


def _is_unsigned(lookup: ir.Node) -> bool:
    return first_input(lookup).dtype == ir.DataType.UINT8 and _table(lookup).dtype == np.uint8


def _merge_table(lookup: ir.Node) -> None:
    if _is_unsigned(lookup) and _append_table(first_input(lookup), _table(lookup)):
        replace(lookup.outputs[0], first_input(lookup))


def _merge_gather_tables(gather: ir.Node) -> None:
    tables = np.array(constant(gather.inputs[0]))
    for table, image in zip(tables, gather.inputs[3:], strict=True):
        if not np.array_equal(table, IDENTITY) and _append_table(image, table):
            table[:] = IDENTITY
    gather.replace_input_with(0, Builder(gather, str(gather.name)).constant("tables", tables))


def _append_table(codes: ir.Value | None, table: np.ndarray) -> bool:
    """Let the kernel that makes `codes` apply it too, if it can."""
    if (node := _only_for(codes, *_WITH_TABLE)) is None or _table(node).size != table.size:
        return False
    both = Builder(node, str(node.name)).constant("table", table[_table(node)])
    node.replace_input_with(len(node.inputs) - 1, both)
    return True


def _merge_casts(node: ir.Node) -> None:
    """The kernels take and give float16 by themselves, and compute in float32."""
    widen, narrow = made_by(node.inputs[0], "Cast"), next_step(node.outputs[0], "Cast")
    if widen is None or first_input(widen).dtype != ir.DataType.FLOAT16:
        return
    if node.op_type != "PactCodes":
        if narrow is None or narrow.outputs[0].dtype != ir.DataType.FLOAT16:
            return
        replace(narrow.outputs[0], node.outputs[0])
    node.replace_input_with(0, first_input(widen))
