"""The elements of the short integer vectors in which a graph computes sizes."""

import operator

import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op, operand, producer
from qonnx_runtime._backends.inference.sizes import (
    Size,
    Symbols,
    is_size,
    product,
    quotient,
    sizes_of,
)

# None stands for an element that is unknown.
Contents = tuple[Size | None, ...]

_CONTENTS, _LONGEST = "qonnx_contents", 64
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
_ON_NUMBERS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def contents_of(vector: ir.Value | None) -> Contents | None:
    """None if not even its length is known. A scalar has one element.

    A Reshape gives 0 and -1 other meanings, so a symbol that could be those counts as unknown.
    """
    if (contents := _elements(vector)) is None:
        return None
    return tuple(None if isinstance(n, str) and not is_size(n) else n for n in contents)


def _elements(vector: ir.Value | None) -> Contents | None:
    if vector is None or (length := _length(vector)) is None:
        return None
    if (array := constant(vector)) is not None:
        return tuple(array.ravel().tolist())
    found: Contents = vector.meta.get(_CONTENTS) or ()
    return found if len(found) == length else (None,) * length


def numbers_in(vector: ir.Value | None) -> tuple[int, ...] | None:
    """Its elements, if all are the same at each run."""
    if (contents := contents_of(vector)) is None:
        return None
    numbers = tuple(each for each in contents if isinstance(each, int))
    return numbers if len(numbers) == len(contents) else None


def note_contents(node: ir.Node, symbols: Symbols) -> None:
    """To be called on each node in order, once its result has a type and a shape."""
    if not node.domain and node.inputs and _length(node.outputs[0]) is not None:
        node.outputs[0].meta[_CONTENTS] = _computed(node, symbols)


def _length(vector: ir.Value) -> int | None:
    match sizes_of(vector) if vector.dtype in _INTEGERS else None:
        case ():
            return 1
        case (int(length),) if length <= _LONGEST:
            return length
    return None


def _computed(node: ir.Node, symbols: Symbols) -> Contents | None:
    if is_op(node, "Shape"):
        part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        return None if (sizes := sizes_of(node.inputs[0])) is None else sizes[part]
    if (first := _elements(node.inputs[0])) is None:
        return None
    match node.op_type:
        case "Squeeze" | "Unsqueeze" | "Reshape" | "Identity":
            return first
        case "Cast":  # To int32, the largest int64 would wrap round.
            return tuple(None if isinstance(n, int) and abs(n) >> 31 else n for n in first)
        case "Concat":
            return tuple(each for part in node.inputs for each in _elements(part) or ())
        case "Gather" if (places := numbers_in(node.inputs[1])) is not None:
            return tuple(first[n] if -len(first) <= n < len(first) else None for n in places)
        case "Slice" if operand(node, 4) is None or numbers_in(node.inputs[4]) == (1,):
            start, end = numbers_in(operand(node, 1)), numbers_in(operand(node, 2))
            return first[start[0] : end[0]] if start and end else None
        case "Div" if (dividend := _floored(node)) and (divisor := numbers_in(node.inputs[1])):
            is_known = isinstance(dividend[0], str) and divisor[0] > 0
            return (symbols.floor(str(dividend[0]), 0, divisor[0]),) if is_known else None
        case "Add" | "Sub" | "Mul" | "Div" if second := _elements(node.inputs[1]):
            pairs = zip(first * len(second), second * len(first), strict=True)
            results = tuple(_combined(node.op_type, a, b, symbols) for a, b in pairs)
            return results[: max(len(first), len(second))]
    return None


def _floored(division: ir.Node) -> Contents | None:
    """x, if this is (x - x % d) / d. PyTorch's exporter writes x // d so."""
    if (difference := producer(division.inputs[0], "Sub")) is None:
        return None
    x, rest = difference.inputs[0], producer(difference.inputs[1], "Mod")
    if rest is None or rest.inputs[0] is not x or rest.attributes.get_int("fmod"):
        return None
    return _elements(x) if numbers_in(rest.inputs[1]) == numbers_in(division.inputs[1]) else None


def _combined(op_type: str, a: Size | None, b: Size | None, symbols: Symbols) -> Size | None:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        if op_type == "Div":
            return a // b if a >= 0 and b > 0 else None
        number: int = _ON_NUMBERS[op_type](a, b)
        return None if abs(number) >> 31 else number
    if op_type == "Add" and isinstance(a, int):
        a, b = b, a
    if op_type in ("Add", "Sub") and isinstance(a, str) and isinstance(b, int):
        return symbols.floor(a, b if op_type == "Add" else -b, 1)
    if op_type == "Sub" or not (is_size(a) and is_size(b)):
        return None
    if op_type == "Div":
        return quotient(a, b)
    return symbols.total([a, b]) if op_type == "Add" else product([a, b])
