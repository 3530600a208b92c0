"""Collect the places where a float reference differs from PyTorch's own kernel."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from qonnx_core.errors import QonnxError
from qonnx_core.text import listed
from qonnx_torch._export.frontends.converted.float_references import FloatReference, prelu_gain
from qonnx_torch._export.frontends.converted.formats import Format
from qonnx_torch._support.module_scope import ModuleScope, current_line
from qonnx_torch._support.trees import map_tensors

# Rounding ties move fewer codes than this.
_NOTABLE_SHARE = 0.02
_FLOAT_NOISE = 1e-4

_SATURATES = (
    "PyTorch's own kernel saturates on this CPU in {}, and gives wrong results. The file has the "
    "right ones."
)
GETS_FLOATS = "A quantized operator gets floats in {}, on which PyTorch fails. The file uses them."
_BROKEN_PRELU = (
    "PyTorch's quantized PReLU also scales positive values, in {}, and so does the file. Leave "
    "that module in float, with a qconfig of None."
)
_BROKEN_TRANSPOSE = (
    "PyTorch's own kernel does not compute the convolution of its weights in {}, as happens with "
    "oneDNN. The file does. To compare, convert with torch.backends.quantized.engine = 'fbgemm'."
)
NO_KERNEL = (
    "PyTorch itself fails on a quantized tensor in {}. The file takes it to mean its dequantized "
    "values, and stays in float up to the next quantized result."
)


class WarningLog:
    def __init__(self, scope: ModuleScope) -> None:
        self._scope = scope
        self._places: dict[str, dict[str, None]] = defaultdict(dict)
        self._is_blank: dict[str, bool] = {}

    def add(self, text: str, operator: str, detail: str = "") -> None:
        parts = filter(None, (operator.removeprefix("quantized::"), current_line(), detail))
        self._places[text][f"{self._scope.module} ({', '.join(parts)})"] = None

    def note_range(self, scale: float, zero_point: int) -> None:
        """An observer that never saw data leaves a scale of 1 and a zero point of 0."""
        self._is_blank[self._scope.module] = (scale, zero_point) == (1, 0)

    def check_kernel(
        self,
        name: str,
        kernel: FloatReference,
        reference: FloatReference,
        operands: list[Any],
        real: Tensor,
        ours: Tensor,
    ) -> None:
        """`real` and `ours` are what `kernel` and `reference` gave for `operands`."""
        if name.startswith("quantized::"):
            self.note_range(real.q_scale(), real.q_zero_point())
        if name == "quantized::prelu" and abs(prelu_gain(operands[1]) - 1) > 0.01:
            self.add(_BROKEN_PRELU, name)
        steps = _steps_between(real, ours)
        if name.startswith(("quantized::conv", "quantized::linear")) and (steps > 1).any():
            # On half the codes, no kernel saturates.
            x, *rest = operands
            x = Format(2.01 * x.q_scale(), x.q_zero_point() // 2, x.dtype).quantize(x.dequantize())
            ours = reference(*map_tensors(Tensor.dequantize, [x, *rest]))
            steps = _steps_between(kernel(x, *rest), ours)
            if "transpose" in name and (steps > 1).any():
                self.add(_BROKEN_TRANSPOSE, name)
                return
            self.add(_SATURATES, name)
        operator = name.removeprefix("quantized::")
        if (steps > 1).any():
            raise QonnxError(
                f"PyTorch's quantized {operator} in {self._scope.module} is up to "
                f"{steps.max():.0f} steps from the same operator on dequantized values, so the "
                "file cannot match it. Dequantize before that step, or export the prepared model."
            )
        if (share := float(steps.mean())) > _NOTABLE_SHARE:
            text = "PyTorch's kernel rounds otherwise than the file, by one step, in {}."
            self.add(text, operator, f"{share:.0%} of the values")

    def compare_floats(self, operator: str, real: Tensor, reference: Tensor) -> None:
        if real.shape != reference.shape:
            raise QonnxError(
                f"PyTorch's {operator} in {self._scope.module} gives the shape "
                f"{list(real.shape)}, where its weights call for {list(reference.shape)}. Check "
                "that the module's dtype is that of its weights."
            )
        if not real.numel():
            return
        errors = (real - reference).abs() / real.abs().max().clamp(min=1e-30)
        # A rounding tie in one input moves a row of outputs, but not far.
        if errors.median() > _FLOAT_NOISE or errors.max() > 0.01:
            text = (
                "PyTorch's kernel gives other numbers than the file in {}. On x86 without VNNI, "
                "the likely cause is that it saturates; the file does not."
            )
            self.add(text, operator, f"by up to {errors.max():.2%} of the largest")

    def texts(self) -> list[str]:
        blank = [module for module, is_blank in self._is_blank.items() if is_blank]
        if len(blank) == len(self._is_blank) > 1:
            raise QonnxError(
                f"Every quantizer, starting with {blank[0]}, has scale 1 and zero point 0, as when "
                "its observer never saw data. Calibrate the prepared model before converting it."
            )
        texts = [text.format(listed(list(places))) for text, places in self._places.items()]
        if blank:
            texts.append(
                f"The scale of {listed(blank)} is 1, as when an observer never saw data. If that "
                "is not meant, calibrate on inputs that reach it."
            )
        return texts


def _steps_between(real: Tensor, reference: Tensor) -> Tensor:
    return (real.int_repr().to(torch.float64) - Format.of(real).codes(reference)).abs()
