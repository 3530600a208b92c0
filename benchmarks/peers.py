"""Quantize with onnxruntime's own tool and with Brevitas, in several settings each.

Each function yields the name of a setting and its result, so that a benchmark can take the best.
"""

import contextlib
import copy
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from brevitas import nn as qnn
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.equalize import activation_equalization_mode
from brevitas.graph.quantize import layerwise_quantize
from brevitas.quant import (
    Int8WeightPerChannelFloat,
    ShiftedUint8ActPerTensorFloat,
    Uint8ActPerTensorFloat,
)
from brevitas.quant.scaled_int import Int8WeightPerChannelFloatMSE
from onnxruntime import quantization
from torch import nn

LAYERS = ["Conv", "Gemm", "MatMul"]
# `PEERS=0` measures our side alone.
ENABLED = os.environ.get("PEERS") != "0"


class Logits(nn.Module):
    """The peers want tensors in and out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).logits


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[dict]) -> None:
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def float_file(model: nn.Module, x: torch.Tensor, path: Path) -> None:
    """From PyTorch's own exporter, with one input named "x" and a dynamic batch."""
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("batch")}
    torch.onnx.export(
        model,
        (x,),
        path,
        input_names=["x"],
        dynamic_shapes=shapes.dynamic_shapes(model, (x,)),
        external_data=False,
        verbose=False,
    )


def usual_file(plain: Path, path: Path, feeds: list[dict]) -> None:
    """The tool's fastest form on x86. Unlike ours, it saturates on a CPU without VNNI."""
    logging.disable(logging.WARNING)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        plain, path, _Reader(feeds), per_channel=True, activation_type=unsigned
    )


def by_onnxruntime(
    plain: Path, feeds: list[dict], dynamic: bool = False
) -> Iterator[tuple[str, Path]]:
    """8 bits, with a scale for each channel. Its files saturate on a CPU without VNNI."""
    if not ENABLED:
        return
    logging.disable(logging.WARNING)
    path, methods = plain.with_name("peer.onnx"), quantization.CalibrationMethod
    for method in (methods.MinMax, methods.Percentile):
        for scope in ("all operators", "layers", "layers' inputs"):
            exclude = LAYERS if scope == "layers' inputs" else []
            with contextlib.redirect_stdout(None):
                quantization.quantize_static(
                    plain,
                    path,
                    _Reader(feeds),
                    op_types_to_quantize=None if scope == "all operators" else LAYERS,
                    per_channel=True,
                    activation_type=quantization.QuantType.QUInt8,
                    calibrate_method=method,
                    extra_options={
                        "OpTypesToExcludeOutputQuantization": exclude,
                        "MatMulConstBOnly": True,
                    },
                )
            yield f"{method.name}, {scope}", path
    if dynamic:
        quantization.quantize_dynamic(plain, path, ["MatMul", "Gemm"], per_channel=True)
        yield "dynamic", path


def brevitas_layers(model: nn.Module, bits: int = 8, outer: tuple[str, ...] = ()) -> nn.Module:
    """A copy with quantized weights and inputs on each layer. Those named `outer` keep 8 bits."""

    # Brevitas calls only lambdas.
    width = lambda module, name: 8 if name in outer else bits  # noqa: E731
    weights = Int8WeightPerChannelFloat
    if bits < 8:
        # Learned scales, from a start with the least squared error.
        weights = Int8WeightPerChannelFloatMSE.let(
            narrow_range=False, scaling_impl_type="parameter_from_stats"
        )
    options = {
        "weight_quant": weights,
        "input_quant": ShiftedUint8ActPerTensorFloat if bits == 8 else Uint8ActPerTensorFloat,
        "weight_bit_width": width,
        "input_bit_width": width,
        "return_quant_tensor": False,
    }
    layers = {nn.Conv2d: (qnn.QuantConv2d, options), nn.Linear: (qnn.QuantLinear, options)}
    return layerwise_quantize(copy.deepcopy(model), compute_layer_map=layers)


def by_brevitas(model: nn.Module, batches: list) -> Iterator[tuple[str, nn.Module]]:
    """8 bits, with bias correction. Every other tensor stays in float."""
    if not ENABLED:
        return

    def run(module):
        for batch in batches:
            module(*batch) if isinstance(batch, tuple) else module(batch)

    for equalized in (False, True):
        with torch.no_grad():
            source = copy.deepcopy(model)
            if equalized:
                # transformers reads that layer's weight, which Brevitas's wrapper would hide.
                spared = [
                    n for n, _ in source.named_modules() if n.endswith("embeddings.projection")
                ]
                with activation_equalization_mode(
                    source, 0.5, add_mul_node=True, layerwise=True, blacklist_layers=spared
                ):
                    run(source)
            quantized = brevitas_layers(source).eval()
            with calibration_mode(quantized):
                run(quantized)
            with bias_correction_mode(quantized):
                run(quantized)
        yield "equalized" if equalized else "plain", quantized


def for_training(model: nn.Module, batches: list, bits: int, outer: tuple[str, ...]) -> nn.Module:
    """Brevitas with learned scales, calibrated."""
    quantized = brevitas_layers(model, bits, outer).eval()
    with torch.no_grad(), calibration_mode(quantized):
        for batch in batches:
            quantized(batch)
    return quantized
