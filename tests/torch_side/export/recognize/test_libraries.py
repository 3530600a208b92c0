"""Brevitas and NNCF go through the same path as any other user's code."""

import brevitas.nn as qnn
import nncf
import numpy as np
import pytest
import torch
from brevitas import quant
from torch import nn

from helpers import (
    Lambda,
    SmallResNet,
    assert_mostly_same_codes,
    assert_same_floats,
    batch_norm,
    eager,
    export,
    images,
    integer_weights,
    optimized_operators,
    run_stock,
)
from qonnx_torch import validate_parity


def warmed(*layers):
    model = nn.Sequential(*layers).train()
    with torch.no_grad():
        for _ in range(5):
            model(images(8))
    return model.eval()


def assert_agrees(proto, model):
    """One moved code moves all of its image's outputs, so the fused file is judged by layer."""
    x = images(64)
    assert validate_parity(model, proto, (x,)).ok
    assert_mostly_same_codes(export(model, images(), exact=True).model, model, x)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_bit_width": 4},
        {"weight_quant": quant.Int8WeightPerChannelFloat},
        {"weight_quant": quant.ShiftedUint8WeightPerChannelFloat},
        {"weight_quant": quant.Int8WeightPerTensorFixedPoint},
        {"weight_quant": quant.SignedBinaryWeightPerTensorConst},
    ],
    ids=["4_bits", "per_channel", "shifted", "fixed_point", "binary"],
)
def test_brevitas_weights(options):
    model = warmed(
        qnn.QuantConv2d(3, 8, 3, **options), nn.Flatten(), qnn.QuantLinear(800, 5, **options)
    )
    proto = export(model, images(), strict=True).model
    assert [weight.itemsize for weight in integer_weights(proto)] == [1, 1]
    assert_same_floats(proto, model, images(7))


@pytest.mark.parametrize("tensors", [False, True], ids=["floats", "quant_tensors"])
def test_brevitas_weights_and_activations(tensors):
    passes_on = {"return_quant_tensor": tensors}
    layer = {"weight_bit_width": 4, "bias_quant": quant.Int32Bias if tensors else None}
    model = warmed(
        qnn.QuantIdentity(**passes_on),
        qnn.QuantConv2d(3, 8, 3, **layer),
        batch_norm(8),
        qnn.QuantReLU(bit_width=4, **passes_on),
        nn.MaxPool2d(2),
        qnn.QuantConv2d(8, 8, 3, **layer, **passes_on),
        qnn.QuantReLU(bit_width=4, **passes_on),
        nn.Flatten(),
        qnn.QuantLinear(72, 20, output_quant=quant.Int8ActPerTensorFloat, **layer),
    )
    proto = export(model, images(), strict=True).model
    kernels = optimized_operators(proto)
    assert (len(integer_weights(proto)), kernels["QLinearConv"], kernels["QGemm"]) == (3, 2, 1)
    assert_agrees(proto, model)


def test_a_quant_tensor_as_the_result_gives_its_values():
    model, x = warmed(qnn.QuantReLU(bit_width=3, return_quant_tensor=True)), images(7)
    actual = run_stock(export(model, images(), strict=True).model, x)[0]
    np.testing.assert_array_equal(actual, model(x).value.detach())


@pytest.mark.parametrize(
    "options",
    [
        {"act_quant": quant.ShiftedUint8ActPerTensorFloat},
        {"act_quant": quant.Int8ActPerTensorFixedPoint},
        {"act_quant": quant.SignedBinaryActPerTensorConst},
        {"act_quant": quant.SignedTernaryActPerTensorConst},
        {"float_to_int_impl_type": "floor"},
        {"float_to_int_impl_type": "round_to_zero"},
        {
            "scaling_per_output_channel": True,
            "per_channel_broadcastable_shape": (1, 3, 1, 1),
            "scaling_stats_permute_dims": (1, 0, 2, 3),
        },
    ],
    ids=["shifted", "fixed_point", "binary", "ternary", "floor", "to_zero", "per_channel"],
)
def test_brevitas_activations(options):
    model, x = warmed(qnn.QuantIdentity(**options)), 2 * images(64)
    result = export(model, images(), strict=True, exact=True)
    assert "0 weights, 1 activations" in result.summary
    np.testing.assert_array_equal(run_stock(result.model, x)[0], eager(model, x))


@pytest.mark.parametrize("preset", ["performance", "mixed"])
def test_nncf(preset, monkeypatch):
    # Its C++ extension takes a minute to build. Without it, NNCF does the same in Python.
    monkeypatch.setattr("torch.utils.cpp_extension.load", None)
    data = nncf.Dataset([images() for _ in range(4)])
    model = nncf.quantize(
        SmallResNet().eval(), data, subset_size=4, preset=nncf.QuantizationPreset(preset)
    )
    result = export(model, images(), strict=True)
    assert len(integer_weights(result.model)) == 4
    assert optimized_operators(result.model)["QLinearConv"] >= 2
    assert_agrees(result.model, model)


def test_nncf_compressed_weights():
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
    model = Lambda(lambda m, x: m.layers(x), layers=model).eval()
    model = nncf.compress_weights(model, dataset=nncf.Dataset([torch.randn(2, 64)]))
    proto = export(model, torch.randn(2, 64), strict=True).model
    assert len(integer_weights(proto)) == 2
    assert_same_floats(proto, model, torch.randn(7, 64))
