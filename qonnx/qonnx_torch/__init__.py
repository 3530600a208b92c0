"""Quantize PyTorch models, export them to standard QDQ ONNX, and check the file against them."""

# ruff: noqa: E402
from qonnx_torch._support.torch_release import warn_if_untested

warn_if_untested()  # First, since a name that has moved can fail the imports below.

from qonnx_core.placement.rules import Rule
from qonnx_torch._deployed.api import as_deployed
from qonnx_torch._export.api import export_quantized
from qonnx_torch._export.folder import export_pretrained
from qonnx_torch._export.parity import validate_parity
from qonnx_torch._layers.declared import declare_grid
from qonnx_torch._layers.hard_activations import HardSigmoid, HardSwish
from qonnx_torch._layers.pact import PACT
from qonnx_torch._quantize.api import calibrate, quantize
from qonnx_torch._quantize.calibration.sensitivity import sensitivity
from qonnx_torch._quantize.checkpoint import load_quantized
from qonnx_torch._quantize.training.controls import freeze, in_float, parameter_groups
from qonnx_torch._quantize.training.distillation import Distiller

__all__ = [
    "PACT",
    "Distiller",
    "HardSigmoid",
    "HardSwish",
    "Rule",
    "as_deployed",
    "calibrate",
    "declare_grid",
    "export_pretrained",
    "export_quantized",
    "freeze",
    "in_float",
    "load_quantized",
    "parameter_groups",
    "quantize",
    "sensitivity",
    "validate_parity",
]
