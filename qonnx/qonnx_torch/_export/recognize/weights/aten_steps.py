"""The ATen operators that a weight's decoding may use, as steps in ONNX.

Each function takes `of`, which gives the decoding of an operand, then the result, and then the
operator's own arguments. Operands and the result have a `shape`. All values are float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.scheme.decoding import Decoding, Stored, cast, integers, reshaped, sliced, step

Of = Callable[[Any], Decoding]


class Unsupported(Exception):
    """These arguments have no step."""


def _same(of: Of, result: Any, x: Any, **_: Any) -> Decoding:
    return of(x)


def _binary(op: str, of: Of, result: Any, *operands: Any, **options: Any) -> Decoding:
    if len(operands) != 2 or options.get("alpha", 1) != 1 or options.get("rounding_mode"):
        raise Unsupported
    return step(
        op,
        *(Stored("number", np.array(x, np.float32)) if np.isscalar(x) else of(x) for x in operands),
    )


def _reshape(of: Of, result: Any, x: Any, *_: Any) -> Decoding:
    # `view` can also read the same bytes as another type.
    if x.dtype != result.dtype:
        raise Unsupported
    return of(x) if x.shape == result.shape else reshaped(of(x), result.shape)


def _permute(of: Of, result: Any, x: Any, axes: list[int]) -> Decoding:
    return step("Transpose", of(x), perm=[axis % len(axes) for axis in axes])


def _transpose(of: Of, result: Any, x: Any, first: int = 0, second: int = -1) -> Decoding:
    axes = list(range(len(x.shape)))
    if len(axes) < 2:
        return of(x)
    axes[first], axes[second] = axes[second], axes[first]
    return _permute(of, result, x, axes)


def _slice(
    of: Of, result: Any, x: Any, axis: int = 0, start: Any = None, end: Any = None, stride: int = 1
) -> Decoding:
    return sliced(of(x), axis % len(x.shape), *slice(start, end, stride).indices(x.shape[axis]))


def _select(of: Of, result: Any, x: Any, axis: int, index: int) -> Decoding:
    return step("Gather", of(x), Stored("index", np.array(index, np.int64)), axis=axis)


def _lookup(op: str, of: Of, result: Any, x: Any, axis: int, indices: Any, **_: Any) -> Decoding:
    # Indices pass through float32, which holds whole numbers up to this.
    if x.shape[axis] > 2**24:
        raise Unsupported
    if (
        op == "GatherElements"
        and np.delete(x.shape, axis).tolist() != np.delete(indices.shape, axis).tolist()
    ):
        raise Unsupported
    return step(op, of(x), cast(of(indices), ir.DataType.INT32), axis=axis)


def _index(of: Of, result: Any, x: Any, indices: list[Any]) -> Decoding:
    *before, last = indices
    if any(each is not None for each in before) or str(last.dtype) in ("torch.bool", "torch.uint8"):
        raise Unsupported
    return _lookup("Gather", of, result, x, len(before), last)


def _take(of: Of, result: Any, x: Any, indices: Any) -> Decoding:
    return step("Gather", reshaped(of(x), (-1,)), cast(of(indices), ir.DataType.INT32))


def _repeat(of: Of, result: Any, x: Any, times: list[int]) -> Decoding:
    shape = (*[1] * (len(times) - len(x.shape)), *x.shape)
    return step("Tile", reshaped(of(x), shape), integers("times", *times))


def _stack(of: Of, result: Any, xs: list[Any], axis: int = 0) -> Decoding:
    shape = list(result.shape)
    shape[axis] = 1
    return step("Concat", *(reshaped(of(x), tuple(shape)) for x in xs), axis=axis)


def _cat(of: Of, result: Any, xs: list[Any], axis: int = 0) -> Decoding:
    return step("Concat", *(of(x) for x in xs if 0 not in x.shape), axis=axis)


def _sum(of: Of, result: Any, x: Any, axes: Any = None, *_: Any, **__: Any) -> Decoding:
    if not axes:
        raise Unsupported
    return reshaped(step("ReduceSum", of(x), integers("axes", *axes)), result.shape)


STEPS: dict[str, Callable[..., Decoding]] = {
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"), _reshape),
    **{op.lower(): partial(_binary, op) for op in ("Add", "Sub", "Mul", "Div")},
    "mm": partial(_binary, "MatMul"),
    "rsub": lambda of, result, a, b, *rest, **kw: _binary("Sub", of, result, b, a, *rest, **kw),
    "neg": lambda of, result, x: step("Neg", of(x)),
    "sum": _sum,
    "expand": lambda of, result, x, *_, **__: step(
        "Expand", of(x), integers("shape", *result.shape)
    ),
    "repeat": _repeat,
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "slice": _slice,
    "select": _select,
    "cat": _cat,
    "stack": _stack,
    "index": _index,
    "index_select": partial(_lookup, "Gather"),
    "gather": partial(_lookup, "GatherElements"),
    "embedding": lambda of, result, x, indices, *_: _lookup("Gather", of, result, x, 0, indices),
    "take": _take,
}
