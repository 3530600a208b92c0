"""Operators that export writes in a quicker form than PyTorch's exporter."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import Lambda, export, run_stock

pytestmark = [
    pytest.mark.every_case,
    pytest.mark.filterwarnings("ignore:The model has no quantizer"),
]


def assert_right(model, shape, slow):
    file, x = export(model.eval(), torch.randn(2, *shape)).model, torch.randn(3, *shape) + 5
    assert slow not in {node.op_type for node in file.graph.node}
    np.testing.assert_allclose(run_stock(file, x)[0], model(x).detach(), 0, 2e-5)


@pytest.mark.parametrize(("shape", "affine"), [((6, 5, 4), True), ((6, 7), False)])
def test_group_norm(shape, affine):
    norm = nn.GroupNorm(2, 6, affine=affine)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    assert_right(norm, shape, "GroupNormalization")


def test_writing_one_slice():
    def write(_, x):
        y = x.clone()
        y[0], y[-1], y[:, 1], y[:, -3], y[:, :, 0], y[..., 3] = (
            x[1],
            2,
            x[:, 2],
            3,
            2 * x[:, :, 0],
            4,
        )
        return y

    assert_right(Lambda(write), (3, 1, 4), "ScatterElements")
