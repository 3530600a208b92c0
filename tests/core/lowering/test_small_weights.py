"""Weights take no more room than their bits, in the file and in memory."""

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao

from helpers import Lambda, calibrated, eager, export, run_stock, with_constant
from qonnx_core.formats.external_data import weight_bytes
from qonnx_core.formats.loading import load_model
from qonnx_runtime._stock import optimize
from qonnx_torch import PACT, Rule, as_deployed, validate_parity


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_large_weight_is_packed_by_default_and_parity_reads_it(bits):
    parts = {"layer": nn.Linear(256, 255), "a": PACT(4, 3.0), "w": PACT(bits, 0.05, signed=True)}
    model = Lambda(lambda m, x: nn.functional.linear(m.a(x), m.w(m.layer.weight)), **parts)
    proto = export(model, x := torch.randn(3, 7, 256)).model
    assert proto.ByteSize() < 256 * 255 * bits / 8 + 4000
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=2e-5)
    if bits < 4:
        (name,) = (t.name for t in proto.graph.initializer if t.name.endswith(".codes"))
        report = validate_parity(model, with_constant(proto, name, np.flip), (x,))
        (row,) = (row for row in report.layers if row.kind == "weight")
        assert row.differing > 0.9
        np.testing.assert_allclose(as_deployed(model, (x,))(x), eager(model, x), atol=2e-5)


def embedding(kind):
    model, ids = nn.Sequential(nn.Embedding(900, 64)), torch.randint(900, (2, 5))
    if kind != "blocks":
        return calibrated(model, ids, rules={"*": Rule(mode="weight_only", weight_bits=kind)})
    config = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32))
    ao.quantize_(model, config, lambda module, _: isinstance(module, nn.Embedding))
    return model


@pytest.mark.parametrize("kind", [8, 4, "blocks"])
def test_an_embedding_stays_in_bytes_when_it_is_loaded(kind):
    model, ids = embedding(kind), torch.randint(900, (3, 5))
    proto = export(model, ids[:2]).model
    np.testing.assert_array_equal(run_stock(proto, ids)[0], eager(model, ids))
    loaded = optimize(load_model(proto))
    assert weight_bytes(loaded) < 1.3 * 900 * 64
    (first, *_) = (node for node in loaded.graph if node.op_type in ("Gather", "DequantizeLinear"))
    assert first.op_type == "Gather"
