"""`Session` gives uint8 weights to the faster int8 kernels, but only where those are right."""

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization as tq
from torch import nn

from frontends import prepared, stubbed
from helpers import eager, export, integer_weights, on_haswell, run_stock
from qonnx_core.formats.loading import load_model
from qonnx_core.scheme.saturation import Hazard
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu import signed_weights
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from qonnx_runtime._backends.library import options_with_kernels


@pytest.fixture
def full_range():
    x = torch.randn(8, 32, 5, 5)
    layers = nn.Conv2d(32, 16, 3), nn.Flatten(), nn.Linear(144, 32)
    model = prepared(stubbed(*layers), x, qconfig=tq.get_default_qat_qconfig("qnnpack"))
    proto = export(model, x).model
    assert [weight.dtype for weight in integer_weights(proto)] == [np.uint8] * 2
    return model, proto, x


@pytest.mark.parametrize("saturates", [False, True])
def test_weights_are_signed_unless_the_cpu_saturates(full_range, saturates, monkeypatch):
    monkeypatch.setattr(
        signed_weights, "cpu_hazards", lambda: Hazard.X86 if saturates else Hazard.NONE
    )
    monkeypatch.setenv("QONNX_ISA", "portable")
    graph = rewrite_for_cpu(load_model(full_range[1]), options_with_kernels()).model.graph
    types = [node.inputs[3].dtype for node in graph if node.op_type in ("QLinearConv", "QGemm")]
    assert types == [onnx.TensorProto.UINT8 if saturates else onnx.TensorProto.INT8] * 2


@pytest.mark.parametrize("runner", ["onnxruntime", "Session"])
def test_the_same_bits_with_and_without_vnni(full_range, runner, tmp_path):
    model, proto, x = full_range
    (expected,) = run_stock(proto, x)
    assert np.mean(np.abs(expected - eager(model, x)) > 1e-5) < 0.05
    np.testing.assert_array_equal(Session(proto).run(x.numpy())[0], expected)
    np.testing.assert_array_equal(on_haswell(proto, x, tmp_path, runner), expected)
