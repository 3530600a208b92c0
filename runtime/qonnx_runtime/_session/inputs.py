"""Check a call against what a model takes."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError, brief
from qonnx_core.graph.interface import TensorInfo
from qonnx_runtime._session.values import as_ort_value, is_numpy_type

_DLPACK_CUDA = 2


def bind(
    expected: Sequence[TensorInfo],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    optional: Collection[str] = (),
    overridable: Sequence[TensorInfo] = (),
) -> dict[str, Any]:
    """Pair arguments with inputs, as Python would for a function, and check each.

    The inputs named in `optional` may be left out. Those in `overridable` go by name alone.
    """
    if len(args) == len(expected) and not kwargs:
        return {info.name: _checked(info, x) for info, x in zip(expected, args, strict=True)}
    names = [info.name for info in expected]
    known = {info.name: info for info in (*expected, *overridable)}
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        problem = f"got {len(args)}"
    elif unknown := [name for name in kwargs if name not in known]:
        problem = f"got one named '{unknown[0]}'"
    elif twice := [name for name in kwargs if name in given]:
        problem = f"got '{twice[0]}' both by position and by name"
    elif missing := [n for n in names[len(args) :] if n not in kwargs and n not in optional]:
        problem = f"'{missing[0]}' is missing"
    else:
        given.update(kwargs)
        return {name: _checked(info, given[name]) for name, info in known.items() if name in given}
    count = f"{len(names)} input{'' if len(names) == 1 else 's'}"
    raise QonnxError(f"Expected {count} ({'; '.join(map(str, expected))}), but {problem}.")


def _checked(info: TensorInfo, value: Any) -> Any:
    if info.dtype is None:
        return value
    is_array, is_plain = isinstance(value, np.ndarray), is_numpy_type(info.dtype)
    if not is_array and (is_on_gpu(value) or (hasattr(value, "__dlpack__") and not is_plain)):
        return shared_tensor(info, value, "input")
    try:
        if isinstance(value, ort.OrtValue):
            array = value.numpy()
        else:
            # A list has no type of its own, so it takes the input's, as in onnxruntime.
            array = np.asarray(value, info.dtype if isinstance(value, list) else None)
    except Exception as error:
        raise QonnxError(
            f"Expected a NumPy array for input {info}, but cannot make one from this "
            f"{type(value).__name__} ({brief(error)})."
        ) from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    is_text = info.dtype.kind == "O" and array.dtype.kind in "OSU"
    if array.dtype != info.dtype and not is_text and not is_array:
        found = f"a {type(value).__name__} that reads as {array.dtype}"
        raise QonnxError(f"Expected input {info}, but got {found}. Pass a NumPy array.")
    check_tensor(info, info.dtype if is_text else array.dtype, array.shape, "input")
    return array if is_plain else as_ort_value(array)


def check_tensor(info: TensorInfo, dtype: np.dtype, shape: tuple[int, ...], role: str) -> None:
    if dtype != info.dtype:
        module = "numpy" if is_numpy_type(info.dtype) else "ml_dtypes"
        remedy = f"Convert it with .astype({module}.{info.dtype})"
        raise QonnxError(f"Expected {role} {info}, but got {dtype}. {remedy}.")
    if info.shape is not None and not _fits(shape, info.shape):
        hint = " Add the batch axis with x[None]." if _fits((1, *shape), info.shape) else ""
        raise QonnxError(f"Expected {role} {info}, but got shape {list(shape)}.{hint}")


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, ort.OrtValue) and not value.is_tensor():
        return False
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


def any_on_gpu(values: Iterable[Any]) -> bool:
    return any(not isinstance(value, np.ndarray) and is_on_gpu(value) for value in values)


def shared_tensor(info: TensorInfo, value: Any, role: str) -> ort.OrtValue:
    """The same memory, as onnxruntime takes it."""
    try:
        tensor = value if isinstance(value, ort.OrtValue) else ort.OrtValue.from_dlpack(value)
    except Exception as error:
        raise QonnxError(
            f"Cannot share the tensor for the {role} {info} ({brief(error)}). Pass it "
            "after .detach().contiguous()."
        ) from error
    check_tensor(info, ir.DataType(tensor.element_type()).numpy(), tuple(tensor.shape()), role)
    return tensor


@functools.lru_cache(maxsize=256)
def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    # Some tools write -1 for a dynamic axis.
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int) or wanted < 0
        for size, wanted in zip(shape, declared, strict=True)
    )
