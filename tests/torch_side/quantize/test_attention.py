"""`attention="integer"`, from PyTorch and from a file."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import calibrated, export, needs_tuned_kernels, run_stock
from qonnx_runtime import Session, quantize_onnx
from qonnx_torch import validate_parity


class SelfAttention(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.qkv, self.out = form, nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(-1, 19, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
        if self.form == "normed":
            q = F.layer_norm(q, [16])
        if self.form == "spelled":
            y = (q @ k.transpose(2, 3) * 0.25).softmax(-1) @ v
        elif self.form == "scaled first":
            y = ((q * 0.25) @ k.transpose(2, 3)).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v)
        return self.out(y.transpose(1, 2).flatten(2))


def kernels_of(model, x):
    """With other bits, which stay within a step of the layer that follows."""
    session = Session(model, same_bits=False)
    (expected,) = run_stock(model, x.numpy())
    np.testing.assert_allclose(session.run(x.numpy())[0], expected, atol=0.01 * abs(expected).max())
    return set(session.kernels.values())


@needs_tuned_kernels
@pytest.mark.parametrize("form", ["fused", "spelled", "scaled first"])
def test_it_runs_on_codes(form, tmp_path):
    model, x = SelfAttention(form).eval(), torch.randn(8, 19, 32)
    qmodel = calibrated(model, x, attention="integer")
    proto = export(qmodel, x).model
    assert validate_parity(qmodel, proto, (x,)).ok
    assert "IntegerAttention" in kernels_of(proto, x)
    assert "Attention" in kernels_of(export(calibrated(model, x), x).model, x)

    torch.onnx.export(model, (x,), plain := tmp_path / "float.onnx", dynamo=False)
    quantize_onnx(plain, [x.numpy()], f=tmp_path / "q.onnx", attention="integer", verbose=False)
    assert "IntegerAttention" in kernels_of(onnx.load(tmp_path / "q.onnx"), x)


def test_nothing_is_rounded_where_no_kernel_could_gain():
    model, x = SelfAttention("normed").eval(), torch.randn(8, 19, 32)
    assert torch.equal(calibrated(model, x, attention="integer")(x), calibrated(model, x)(x))
