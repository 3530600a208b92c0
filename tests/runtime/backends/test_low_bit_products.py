"""Linear layers of one or two bits run on the convolutions' kernel, with stock's bits."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import calibrated, export, needs_tuned_kernels, run_stock
from low_bit_models import binarized, sign
from qonnx_runtime import Session
from qonnx_torch import PACT

pytestmark = [needs_tuned_kernels, pytest.mark.filterwarnings("ignore::UserWarning")]


def looked_up(model, x):
    session = Session(proto := export(model, x).model)
    for rows in (x[:1].numpy(), x.numpy()):
        np.testing.assert_array_equal(session.run(rows)[0], run_stock(proto, rows)[0])
    return sum("IntegerMatMul" in kernel for kernel in session.kernels.values())


@pytest.mark.parametrize("shape", [(70, 8), (5, 9, 8)])
@pytest.mark.parametrize("activation", [nn.ReLU, lambda: PACT(2, 1.0)])
@pytest.mark.parametrize(("bits", "count"), [(1, 1), ("ternary", 1), (2, 1), (3, 0)])
def test_from_quantize(bits, count, activation, shape):
    layers = nn.Linear(8, 132), activation(), nn.Linear(132, 96), nn.ReLU(), nn.Linear(96, 4)
    x = torch.randn(shape)
    model = calibrated(nn.Sequential(*layers), x, weight_bits=bits, activation_bits=2)
    assert looked_up(model, x) == count


def test_a_binary_layer_with_a_float_result():
    model = nn.Sequential(sign(), binarized(nn.Linear(128, 100))).eval()
    assert looked_up(model, torch.randn(33, 128)) == 1
