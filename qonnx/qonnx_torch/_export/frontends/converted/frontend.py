"""The frontend for models with quantized tensors."""

import inspect
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qonnx_torch._export.frontends.base import Frontend, Outputs
from qonnx_torch._export.frontends.converted.mode import QuantizedTensors
from qonnx_torch._export.frontends.converted.warning_log import WarningLog
from qonnx_torch._export.frontends.known_grids import (
    AffineParameters,
    ParameterReader,
)


class Converted(Frontend):
    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        context = self.context
        log = WarningLog(context.scope) if check else None
        with QuantizedTensors(log) as mode:
            outputs = forward()
        if log:
            context.warnings += log.texts()
            gives_quantized = any(map(mode.stands_for_quantized, outputs.values()))
            if gives_quantized or any(x.is_quantized for x in context.given):
                context.notes.append("For quantized inputs and outputs, the file has float ones.")
        return outputs

    def explain(self, error: Exception) -> str | None:
        got_a_method = re.search(r"\b(function|method)\b", str(error))
        if not isinstance(error, AttributeError | TypeError) or not got_a_method:
            return None
        layers = (
            m for m in self.context.model.modules() if type(m).__module__.startswith("torch.ao.")
        )
        if not any(inspect.ismethod(getattr(layer, "weight", None)) for layer in layers):
            return None
        return (
            "A converted layer's `weight` and `bias` are methods, no longer tensors. Export "
            "`quantize(model, batches)` of the float model, whose layers keep theirs."
        )

    def weight_parameters(self) -> Mapping[str, ParameterReader]:
        return {"dequantize": _of_tensor}


def _of_tensor(x: Tensor) -> AffineParameters | None:
    if not isinstance(x, Tensor) or not x.is_quantized:
        return None
    if x.qscheme() == torch.per_tensor_affine:
        return AffineParameters(x.q_scale(), x.q_zero_point())
    return AffineParameters(
        x.q_per_channel_scales(), x.q_per_channel_zero_points(), x.q_per_channel_axis()
    )
