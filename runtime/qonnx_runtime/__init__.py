"""Quantize ONNX files, and run them on onnxruntime with faster kernels. Needs no PyTorch."""

from qonnx_core.errors import QonnxError
from qonnx_core.placement.rules import Rule
from qonnx_runtime._backends.library import library_path
from qonnx_runtime._decoding.decoder import Decoder
from qonnx_runtime._quantize.api import quantize_onnx
from qonnx_runtime._session.drop_in import InferenceSession, patch_onnxruntime, unpatch_onnxruntime
from qonnx_runtime._session.session import Session

__all__ = [
    "Decoder",
    "InferenceSession",
    "QonnxError",
    "Rule",
    "Session",
    "library_path",
    "patch_onnxruntime",
    "quantize_onnx",
    "unpatch_onnxruntime",
]
