"""Run quantized ONNX files on onnxruntime with faster kernels. Needs no PyTorch."""

from qonnx_runtime._errors import QonnxError
from qonnx_runtime._library import library_path
from qonnx_runtime._session import Session

__all__ = ["QonnxError", "Session", "library_path"]
