"""Splits, rolls and computed weights that leave the graph, against stock onnxruntime."""

from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn

from helpers import Lambda, calibrated, export, needs_tuned_kernels
from qdq import Qdq, noise
from qonnx_core.formats.loading import load_model
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from stock_comparison import compared

pytestmark = needs_tuned_kernels


def operators(proto, same_bits=True):
    model = rewrite_for_cpu(load_model(proto), ort.SessionOptions(), same_bits=same_bits).model
    return Counter(node.op_type for node in model.graph)


def combined(parts):
    return torch.cat([part.flatten(1).sin() * (i + 1) for i, part in enumerate(parts)], 1)


@pytest.mark.parametrize(
    ("split", "left"),
    [
        (lambda y: y.split([5, 19, 24], -1), 0),
        (lambda y: y.reshape(-1, 6, 3, 2, 8).chunk(3, 2), 0),
        (lambda y: y.reshape(-1, 6, 2, 3, 8).chunk(3, 3), 1),
        (lambda y: y.chunk(2, 1), 1),
    ],
)
def test_a_product_writes_its_parts_itself(split, left):
    model = nn.Sequential(nn.Linear(16, 48), Lambda(lambda _, y: combined(split(y))))
    proto = export(calibrated(model, x := torch.randn(4, 6, 16)), x).model
    assert compared(proto, [[x.numpy()], [x[:1].numpy()]])["Linear"] == 1
    assert operators(proto)["Split"] == left


@pytest.mark.parametrize(("shifts", "axes", "left"), [((-3, 2), (1, 2), 0), ((1, 1), (2, 3), 2)])
def test_two_rolls_are_one_gather(shifts, axes, left):
    model = nn.Sequential(nn.Linear(8, 8), Lambda(lambda _, y: y.roll(shifts, axes)))
    proto = export(calibrated(model, x := torch.randn(3, 7, 5, 8)), x).model
    compared(proto, [[x.numpy()], [x[:1].numpy()]])
    assert operators(proto)["Concat"] == left


def test_weights_that_are_computed_from_constants():
    g = Qdq(exact=True)
    raw = g.dequantized(g.constant(g.random.integers(0, 256, (8, 4, 3, 3), np.uint8)))
    weights = g.quantized(g.op("Mul", g.op("Tanh", raw), noise(8, 1, 1, 1) / 8), 0.01, zero=128)
    proto = g.model(g.quantized(g.op("Conv", g.quantized(g.input(1, 4, 9, 9)), weights)))
    kernels = compared(proto, [[noise(1, 4, 9, 9)]], same_bits=False)
    assert any("Conv" in kernel or "Block" in kernel for kernel in kernels)
    assert not operators(proto, False).keys() & {"Tanh", "Conv", "QLinearConv"}
