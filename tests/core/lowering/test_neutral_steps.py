"""onnxruntime drops a step that changes nothing, and then merges the quantizers around it."""

import numpy as np
import pytest
import torch

from helpers import Lambda, eager, export, rounded, run_stock

STEPS = {
    "+= 0": lambda x: x.clone().add_(0),
    "0 +": lambda x: torch.zeros(1) + x,
    "- 0": lambda x: x - 0.0,
    "* 1": lambda x: x * torch.ones(1, 1),
    "/ 1": lambda x: x / 1,
    "sum of one": lambda x: sum([x]),
    "0 -": lambda x: 0 - x,
    "a new axis": lambda x: x + torch.zeros(1, 1, 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_two_quantizers_stay_two(name):
    step, x = STEPS[name], torch.randn(4, 256)
    model = Lambda(lambda _, x: rounded(step(rounded(x, 0.031)).relu(), 0.047, 0, 255))
    proto = export(model, x, dynamic_shapes={}).model
    np.testing.assert_array_equal(run_stock(proto, x)[0], eager(model, x), strict=True)
