"""Other libraries' models. Pytest does not collect this file: `.ci/check-libraries` runs it."""

from functools import partial

import numpy as np
import pytest
import torch

from helpers import all_operators, export, run_stock
from libraries import recipes
from libraries.recipes import convolutions, perceptron
from qonnx_torch import validate_parity

pytestmark = pytest.mark.filterwarnings("ignore")
# quanto compiles an extension for 4 and 2 bits, which takes longer than all of these.
IN_CI = {
    *("modelopt int8", "modelopt fp8", "modelopt int4", "quanto int8 unfrozen", "quanto w8a8"),
    *("bitsandbytes nf4", "hqq int4", "quark int8", "aimet w8a8", "mct w8a8", "torchao qat 8da4w"),
}


def case(name, network, recipe, bits, quantizers=0, error=1e-5, **options):
    """At most `bits` for each weight in the whole file, and at least that many Q nodes.

    `error` is a share of the largest output. Where activations are rounded, a tie may exceed it.
    """
    marks = [] if name in IN_CI else [pytest.mark.slow]
    return pytest.param(
        network, partial(recipe, **options), bits, quantizers, error, id=name, marks=marks
    )


modelopt, quanto, bitsandbytes = recipes.modelopt, recipes.quanto, recipes.bitsandbytes
FP8, INT8 = "FP8E4M3PerTensorSpec", "Int8PerTensorSpec"
CASES = [
    case("modelopt int8", convolutions, modelopt, 11, 2, 0.005, config="INT8_DEFAULT_CFG"),
    case("modelopt smoothquant", perceptron, modelopt, 11, 2, 0.005, config="INT8_SMOOTHQUANT_CFG"),
    case("modelopt fp8", convolutions, modelopt, 10, 2, config="FP8_DEFAULT_CFG"),
    case(
        "modelopt fp8 per token",
        perceptron,
        modelopt,
        11,
        2,
        config="FP8_PER_CHANNEL_PER_TOKEN_CFG",
    ),
    case("modelopt int4", perceptron, modelopt, 6, config="INT4_BLOCKWISE_WEIGHT_ONLY_CFG"),
    case("modelopt awq", perceptron, modelopt, 6, config="INT4_AWQ_CFG"),
    case("quanto int8 unfrozen", perceptron, quanto, 10, weights="qint8", frozen=False),
    case("quanto int4", perceptron, quanto, 6, weights="qint4"),
    case("quanto int2", convolutions, quanto, 7, weights="qint2"),
    case("quanto w8a8", perceptron, quanto, 10, 2, weights="qint8", activations="qint8"),
    case("quanto fp8", perceptron, quanto, 10, 2, weights="qfloat8", activations="qfloat8"),
    # Its fused kernel, where the CPU has one, computes in bfloat16.
    case("bitsandbytes nf4", perceptron, bitsandbytes, 6, error=0.01, kind="nf4"),
    case("bitsandbytes fp4", perceptron, bitsandbytes, 6, error=0.01, kind="fp4"),
    case("bitsandbytes nf4 unfused", perceptron, bitsandbytes, 6, kind="nf4", fused=False),
    case(
        "bitsandbytes bfloat16",
        perceptron,
        bitsandbytes,
        6,
        error=0.01,
        kind="nf4",
        fused=False,
        compute_dtype=torch.bfloat16,
    ),
    case("bitsandbytes int8", perceptron, bitsandbytes, 11, kind="int8"),
    case("hqq int4", perceptron, recipes.hqq, 6, nbits=4, group_size=64),
    case("hqq int3 strided", perceptron, recipes.hqq, 7, nbits=3, group_size=64, axis=0),
    case("quark int8", convolutions, recipes.quark, 11, 2, 0.005, weight=INT8, activation=INT8),
    case("quark fp8", perceptron, recipes.quark, 10, 2, weight=FP8, activation=FP8),
    case(
        "quark int4",
        perceptron,
        recipes.quark,
        6,
        weight="Uint4PerGroupSpec",
        ch_axis=1,
        group_size=32,
    ),
    case("quark mxfp4", perceptron, recipes.quark, 10, weight="OCP_MXFP4Spec", ch_axis=-1),
    case("aimet w8a8", convolutions, recipes.aimet, 11, 3, 0.005, weight_bits=8),
    case("aimet w4a8", perceptron, recipes.aimet, 7, 3, 0.005, weight_bits=4),
    case("mct w8a8", convolutions, recipes.mct, 12, 3, 0.005),
    case("torchao fp8", perceptron, recipes.torchao, 10, config="Float8WeightOnlyConfig"),
    case("torchao qat 8da4w", perceptron, recipes.torchao_qat, 12),
]


@pytest.mark.parametrize(("network", "recipe", "bits", "quantizers", "error"), CASES)
def test_it_exports_small_and_right(network, recipe, bits, quantizers, error):
    model, shape = network()
    weights = sum(parameter.numel() for parameter in model.parameters())
    x, new = torch.randn(8, *shape), torch.randn(21, *shape)
    model = recipe(model, x)
    proto = export(model, x).model
    assert 8 * proto.ByteSize() / weights <= bits
    assert all_operators(proto)["QuantizeLinear"] >= quantizers

    with torch.no_grad():
        expected = model(new)
    expected = (expected if type(expected) is torch.Tensor else expected.dequantize()).numpy()
    errors = np.abs(run_stock(proto, new)[0] - expected) / np.abs(expected).max()
    assert np.mean(errors > error) <= 0.05
    assert errors.max() < 0.05
    assert validate_parity(model, proto, (new,)).ok
