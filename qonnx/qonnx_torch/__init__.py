"""Quantize PyTorch models, export them to standard QDQ ONNX, and check the file against them."""

from qonnx_torch._declare import declare_grid
from qonnx_torch._export.api import export_quantized
from qonnx_torch._layers.hard_activations import HardSigmoid, HardSwish
from qonnx_torch._layers.pact import PACT
from qonnx_torch._parity import validate_parity
from qonnx_torch._quantize.api import quantize

__all__ = [
    "PACT",
    "HardSigmoid",
    "HardSwish",
    "declare_grid",
    "export_quantized",
    "quantize",
    "validate_parity",
]
