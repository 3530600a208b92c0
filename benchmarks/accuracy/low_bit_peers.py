"""NNCF and Brevitas at their best post-training settings for a ResNet from timm.

Both are scored in PyTorch. Neither keeps clear of saturation, and Brevitas rounds only the layers'
inputs, so their task is easier than that of our file.
"""

import copy
from collections.abc import Iterator

import nncf
import torch
from brevitas import nn as qnn
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.gptq import gptq_mode
from brevitas.graph.quantize import layerwise_quantize
from brevitas.quant import ShiftedUint8ActPerTensorFloat, Uint8ActPerTensorFloat
from brevitas.quant.scaled_int import Int8WeightPerChannelFloatMSE
from nncf.quantization.advanced_parameters import (
    AdvancedQuantizationParameters,
    OverflowFix,
    QuantizationParameters,
)
from torch import nn
from torch.fx.experimental.optimization import fuse

# As ours do, these keep 8 bits.
_OUTER = ("conv1", "fc")


def quantized(
    model: nn.Module, batches: list, weight_bits: int, activation_bits: int
) -> Iterator[tuple[str, nn.Module]]:
    folded = fuse(copy.deepcopy(model))
    yield "NNCF", _by_nncf(copy.deepcopy(folded), batches, weight_bits, activation_bits)
    yield "Brevitas with GPTQ", _by_brevitas(folded, batches, weight_bits, activation_bits)


class _Eager(nn.Module):
    """NNCF would take a bare GraphModule for one from torch.export."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)


def _by_nncf(model: nn.Module, batches: list, weight_bits: int, activation_bits: int) -> nn.Module:
    """It has no GPTQ for convolutions, and 4 bits only as far as Intel's NPU has.

    That takes symmetric activations, and none for pools. So below 8 bits it rounds only the inner
    convolutions' inputs and weights.
    """
    advanced = AdvancedQuantizationParameters(
        overflow_fix=OverflowFix.DISABLE,
        weights_quantization_params=QuantizationParameters(num_bits=weight_bits),
        activations_quantization_params=QuantizationParameters(num_bits=activation_bits),
    )
    is_low, presets = min(weight_bits, activation_bits) < 8, nncf.QuantizationPreset
    in_float = [".*(pool|add)", *(f"model/{name}/" for name in _OUTER)]
    return nncf.quantize(
        _Eager(model),
        nncf.Dataset(batches),
        preset=presets.MIXED if activation_bits == 8 else presets.PERFORMANCE,
        target_device=nncf.TargetDevice.NPU if is_low else nncf.TargetDevice.CPU,
        subset_size=len(batches),
        ignored_scope=nncf.IgnoredScope(patterns=in_float if is_low else []),
        advanced_parameters=advanced,
    )


@torch.no_grad()
def _by_brevitas(
    model: nn.Module, batches: list, weight_bits: int, activation_bits: int
) -> nn.Module:
    # Brevitas calls only lambdas.
    options = {
        "weight_quant": Int8WeightPerChannelFloatMSE.let(
            narrow_range=False, scaling_impl_type="parameter_from_stats"
        ),
        "input_quant": lambda module, name: (
            ShiftedUint8ActPerTensorFloat if name == _OUTER[0] else Uint8ActPerTensorFloat
        ),
        "weight_bit_width": lambda module, name: 8 if name in _OUTER else weight_bits,
        "input_bit_width": lambda module, name: 8 if name in _OUTER else activation_bits,
        "return_quant_tensor": False,
    }
    layers = {nn.Conv2d: (qnn.QuantConv2d, options), nn.Linear: (qnn.QuantLinear, options)}
    model = layerwise_quantize(model, compute_layer_map=layers).eval()
    with calibration_mode(model):
        for batch in batches:
            model(batch)
    model(batches[0])  # It sets the weights' scales, which calibration leaves out.
    with gptq_mode(model, use_quant_activations=True, act_order=True) as gptq:
        for _ in range(gptq.num_layers):
            for batch in batches:
                gptq.model(batch)
            gptq.update()
    with bias_correction_mode(model):
        for batch in batches:
            model(batch)
    return model
