"""Run quantized ONNX files on onnxruntime with faster kernels. Needs no PyTorch."""

from qonnx_core.errors import QonnxError
from qonnx_runtime._backends.library import library_path
from qonnx_runtime._session.session import Session

__all__ = ["QonnxError", "Session", "library_path"]
