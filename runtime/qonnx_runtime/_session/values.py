"""Element types that NumPy lacks, such as bfloat16, pass to and from onnxruntime as OrtValues."""

import ctypes
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

_ADDED_BY_A_LIBRARY = 2


def is_numpy_type(dtype: np.dtype | None) -> bool:
    return dtype is None or dtype.isbuiltin != _ADDED_BY_A_LIBRARY


def comes_back_as_array(dtype: np.dtype | None) -> bool:
    """From onnxruntime's own `run`, which gives this one float8 type as its bytes."""
    return is_numpy_type(dtype) or dtype == ir.DataType.FLOAT8E4M3FN.numpy()


def as_ort_value(array: np.ndarray) -> ort.OrtValue:
    """On the same memory, if it is in C order and has 8 bits or more."""
    if is_numpy_type(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    dtype, array = ir.DataType.from_numpy(array.dtype), np.asarray(array, order="C")
    if dtype.bitwidth < 8:
        # onnxruntime takes the shape from the array, and the packed values from its start.
        array = np.resize(np.frombuffer(ir.tensor(array).tobytes(), np.uint8), array.shape)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, dtype.value)


def as_array(value: ort.OrtValue) -> Any:
    """For a value on the CPU. Whatever is no tensor stays as it is."""
    if not value.is_tensor():
        return value
    if comes_back_as_array(ir.DataType(value.element_type()).numpy()):
        return value.numpy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor).copy()
