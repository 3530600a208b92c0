"""A weight's small stored form, as an expression in ONNX operators that NumPy can evaluate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.scheme.grid import Grid

UINT4 = ir.DataType.UINT4.numpy()


@dataclass(frozen=True, eq=False)
class Stored:
    # Such as "codes" or "scale". It ends the initializer's name.
    role: str
    array: np.ndarray


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    inputs: tuple["Decoding", ...]
    attributes: dict[str, Any] = field(default_factory=dict)


Decoding = Stored | Step


def step(op: str, *inputs: Decoding, **attributes: Any) -> Step:
    return Step(op, inputs, attributes)


def cast(x: Decoding, dtype: ir.DataType = ir.DataType.FLOAT) -> Step:
    return step("Cast", x, to=int(dtype))


def rounded_to(x: Decoding, dtype: ir.DataType) -> Decoding:
    """Float32 values as a narrower float type rounds them."""
    return x if dtype == ir.DataType.FLOAT else cast(cast(x, dtype))


def integers(role: str, *numbers: int) -> Stored:
    return Stored(role, np.array(numbers, np.int64))


def reshaped(x: Decoding, shape: tuple[int, ...]) -> Step:
    return step("Reshape", x, integers("shape", *shape))


def sliced(x: Decoding, axis: int, start: int, end: int, stride: int = 1) -> Step:
    bounds = zip(("start", "end", "axis", "stride"), (start, end, axis, stride), strict=True)
    return step("Slice", x, *(integers(*bound) for bound in bounds))


def looked_up(table: np.ndarray, codes: np.ndarray) -> Step:
    indices = cast(stored_codes(codes, len(table) - 1), ir.DataType.INT32)
    return step("Gather", Stored("table", table), indices)


def stored_codes(codes: np.ndarray, max_code: int, role: str = "codes") -> Stored:
    whole = codes.astype(np.uint8 if max_code < 256 else np.uint16)
    return Stored(role, whole.astype(UINT4) if max_code < 16 else whole)


def parts(decoding: Decoding) -> Iterator[Decoding]:
    """Everything in it, each once, and each after its own inputs."""
    seen: set[Decoding] = set()

    def visit(part: Decoding) -> Iterator[Decoding]:
        if part not in seen:
            seen.add(part)
            for operand in part.inputs if isinstance(part, Step) else ():
                yield from visit(operand)
            yield part

    return visit(decoding)


def stored_bytes(decoding: Decoding) -> float:
    arrays = [part.array for part in parts(decoding) if isinstance(part, Stored)]
    return sum(array.size / 2 if array.dtype == UINT4 else array.nbytes for array in arrays)


def of_grid(grid: Grid, codes: np.ndarray) -> Decoding:
    """The levels of these codes. A grid with blocks needs a matrix, and has them along its rows."""
    scale, element = grid.level_scale, grid.element
    if element is not None and element.dtype is None:
        levels = looked_up(element.values, padded(codes, grid.block))
        is_plain = not scale.ndim and scale == 1
        return levels if is_plain else scaled(levels, codes.shape, grid.axis, grid.block, Mul=scale)
    if element is None and grid.code_offset is None:
        levels = cast(stored_codes(padded(codes, grid.block), grid.max_code))
        return scaled(levels, codes.shape, grid.axis, grid.block, Mul=scale, Add=grid.level_offset)
    if element is not None and element.dtype is not None:
        stored = Stored("codes", element.values.astype(element.dtype.numpy())[codes])
        zero = Stored("zero_point", np.zeros(scale.shape, stored.array.dtype))
    else:
        assert grid.code_offset is not None
        stored = stored_codes(codes, grid.max_code)
        zero = stored_codes(grid.code_offset, grid.max_code, "zero_point")
    options = {"axis": grid.axis or 0} | ({"block_size": grid.block} if grid.block else {})
    return step("DequantizeLinear", stored, Stored("scale", scale), zero, **options)


def padded(matrix: np.ndarray, block: int) -> np.ndarray:
    """With the last column repeated until the last block is full."""
    if not block or not (missing := -matrix.shape[1] % block):
        return matrix
    return np.hstack([matrix, matrix[:, -1:].repeat(missing, axis=1)])


def scaled(
    x: Decoding, shape: tuple[int, ...], axis: int | None, block: int, **operands: np.ndarray
) -> Decoding:
    """Apply each operator with its number for the tensor, each channel or each block.

    With blocks, `x` is `padded`, and the result has `shape` again.
    """
    roles = {"Sub": "zero_point", "Mul": "scale", "Add": "offset"}
    x = reshaped(x, (-1, block)) if block else x
    trailing = 1 if block else len(shape) - 1 - (axis or 0)
    for op, numbers in operands.items():
        numbers = numbers.reshape(-1, *[1] * trailing) if numbers.ndim else numbers
        if numbers.dtype == np.float32:
            x = step(op, x, Stored(roles[op], numbers))
        else:
            x = step(op, x, cast(Stored(roles[op], numbers)))
    if not block:
        return x
    x = reshaped(x, (shape[0], -1))
    return sliced(x, 1, 0, shape[1]) if shape[1] % block else x


def rewritten(decoding: Decoding, change: Callable[[Decoding], Decoding]) -> Decoding:
    """With `change` applied to each part, inputs first."""
    new: dict[Decoding, Decoding] = {}
    for part in parts(decoding):
        if isinstance(part, Step):
            new[part] = change(Step(part.op, tuple(new[x] for x in part.inputs), part.attributes))
        else:
            new[part] = change(part)
    return new[decoding]


def without_dequantize(decoding: Decoding) -> Decoding:
    """The same values by plain arithmetic, which runtimes compute once, at load."""

    def change(part: Decoding) -> Decoding:
        if isinstance(part, Stored) or part.op != "DequantizeLinear":
            return part
        codes, scale, zero = map(evaluate, part.inputs)
        axis, block = part.attributes["axis"], part.attributes.get("block_size", 0)
        shift = {"Sub": zero} if zero.astype(np.float32).any() else {}
        x = cast(Stored("codes", padded(codes, block)))
        return scaled(x, codes.shape, axis, block, **shift, Mul=scale)

    return rewritten(decoding, change)


def _dequantize(
    codes: np.ndarray, scale: np.ndarray, zero: np.ndarray, axis: int, block_size: int = 0
) -> np.ndarray:
    def spread(numbers: np.ndarray) -> np.ndarray:
        if block_size:
            return numbers.take(np.arange(codes.shape[axis]) // block_size, axis)
        return numbers.reshape(-1, *[1] * (codes.ndim - 1 - axis))

    return (codes.astype(np.float32) - spread(zero.astype(np.float32))) * spread(scale)


def _scatter(vector: np.ndarray, places: np.ndarray, updates: np.ndarray) -> np.ndarray:
    (result := vector.copy())[places] = updates
    return result


def _slice(x: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    start, end, axis, stride = (bound.item() for bound in bounds)
    return x[(*[slice(None)] * axis, slice(start, end, stride))]


# Sums are taken in float64, so that their order, which differs between machines, does not show.
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Cast": lambda x, to: x.astype(ir.DataType(to).numpy()),
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "DequantizeLinear": _dequantize,
    "Expand": np.broadcast_to,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "GatherElements": lambda x, indices, axis: np.take_along_axis(x, indices, axis),
    "MatMul": lambda a, b: (a.astype(np.float64) @ b).astype(np.float32),
    "ReduceSum": lambda x, axes: x.sum(tuple(axes), np.float64, keepdims=True).astype(np.float32),
    "Reshape": np.reshape,
    "ScatterElements": _scatter,
    "Slice": _slice,
    "Tile": np.tile,
    "Transpose": lambda x, perm: x.transpose(perm),
}


def evaluate(decoding: Decoding) -> np.ndarray:
    if isinstance(decoding, Stored):
        return decoding.array
    with np.errstate(all="ignore"):
        operands = map(evaluate, decoding.inputs)
        return np.asarray(_FUNCTIONS[decoding.op](*operands, **decoding.attributes))
