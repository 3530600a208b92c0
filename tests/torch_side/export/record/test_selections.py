"""Branches on sizes that the data decides."""

import builtins
import subprocess
import sys

import pytest
import torch

from helpers import Lambda, assert_same_floats, export
from qonnx_runtime import QonnxError

pytestmark = pytest.mark.filterwarnings("ignore:The model has no quantizer")


def after_selecting(finish):
    return Lambda(lambda m, x: finish(x[x[:, 0] > 0]))


def rows(count):
    x = torch.rand(8, 4) + 0.1
    x[count:, 0] *= -1
    return x


@pytest.mark.parametrize(
    ("finish", "in_the_example"),
    [
        (lambda y: y[:, :2] if y.numel() == 0 else y[:, :2] * 2, 0),
        (lambda y: y - y.max() if len(y) else y, 4),
        (lambda y: y.reshape(len(y), -1, 2) if y.shape[0] > 0 else y.new_zeros(0, 2, 2), 8),
    ],
)
def test_a_shortcut_for_an_empty_selection(finish, in_the_example):
    model, plain_len = after_selecting(finish), len
    result = export(model, rows(in_the_example))
    assert builtins.len is plain_len
    for count in (0, 1, 8):
        assert_same_floats(result.model, model, rows(count))


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y if len(y) else y.new_zeros(1, 4),
        lambda y: y * 2 if len(y) > 6 else y,
        lambda y: y if len(y) > 2 else y * 2,
        lambda y: y[0] if len(y) == 1 else y,
    ],
)
def test_a_branch_that_changes_the_result_is_refused(finish):
    with pytest.raises(QonnxError, match=r"how many values it has selected.* test_selections\.py"):
        export(after_selecting(finish), rows(4))


_LATE_IMPORT = """
import torch, qonnx_torch
qonnx_torch.export_quantized(torch.nn.ReLU(), (torch.ones(2),))
from torchvision.ops import nms
class Model(torch.nn.Module):
    def forward(self, boxes):
        return nms(boxes, boxes[:, 0], 0.5)
result = qonnx_torch.export_quantized(Model(), (torch.rand(5, 4).cumsum(1),))
assert "NonMaxSuppression" in [node.op_type for node in result.model.graph.node]
"""


@pytest.mark.slow
def test_torchvision_may_be_imported_after_the_first_export():
    subprocess.run([sys.executable, "-c", _LATE_IMPORT], check=True, capture_output=True)
