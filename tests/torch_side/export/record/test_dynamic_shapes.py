import pytest
import torch
from torch import nn
from torch.export import Dim

from helpers import Lambda, assert_same_floats, export, images
from qonnx_runtime import QonnxError, Session
from qonnx_torch import validate_parity


def shapes(result):
    return [info.shape for info in Session(result.model).inputs]


@pytest.mark.parametrize("batch", [1, 2, 7])
def test_the_batch_is_dynamic_by_default(batch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(400, 2))
    result = export(model, images(batch))
    assert shapes(result) == [("batch", 3, 12, 12)]
    assert "also at batch" in result.summary
    for size in (1, 20):
        assert_same_floats(result.model, model, images(size))


def test_an_empty_batch_can_be_checked_but_not_traced():
    model, empty = nn.Conv2d(3, 4, 3).eval(), images(0)
    with pytest.raises(QonnxError, match="'n' has size 0"):
        export(model, empty, dynamic_shapes=({0: "n"},))
    file = export(model, images(2)).model
    with pytest.raises(QonnxError, match="'batch' has size 0"):
        validate_parity(model, file, (empty,))
    assert validate_parity(model, file, batches=[images(1), empty]).ok


def test_an_input_that_only_looks_like_a_batch_is_fixed():
    model = Lambda(lambda m, x, shift: x + shift * torch.ones(3)[:, None, None])
    result = export(model, images(3), torch.randn(3, 1, 1))
    assert shapes(result) == [("batch", 3, 12, 12), (3, 1, 1)]


@pytest.mark.parametrize(
    ("forward", "batch"),
    [
        (lambda m, x: x.view(2, -1, 2) * float(len(x)), 2),
        (lambda m, x: x * 2 if x.shape[0] == 1 else x, 1),
        (lambda m, x: x * 2 if x.shape[0] == 1 else x, 2),
        (lambda m, x: x.view(4), 1),
    ],
)
def test_a_model_that_depends_on_the_batch_size(forward, batch):
    model, x = Lambda(forward), torch.randn(batch, 4)
    result = export(model, x)
    assert shapes(result) == [(batch, 4)]
    assert "is fixed" in result.summary
    assert_same_floats(result.model, model, x)
    with pytest.raises(QonnxError, match="asks for axis 0"):
        export(model, x, dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize(
    ("dynamic_shapes", "expected"),
    [
        ({}, (2, 3, 12, 12)),
        (({0: "n", 2: "height", -1: Dim("width", min=4)},), ("n", 3, "height", "width")),
        ({"input": [Dim.DYNAMIC, Dim.AUTO, None, Dim.STATIC]}, ("batch", 3, 12, 12)),
    ],
)
def test_dynamic_shapes(dynamic_shapes, expected):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.AdaptiveAvgPool2d(1))
    result = export(model, images(2), dynamic_shapes=dynamic_shapes)
    assert shapes(result) == [expected]
    assert result.summary.count("also at") == sum(isinstance(size, str) for size in expected)
    sizes = [size if isinstance(size, int) else 9 for size in expected]
    assert_same_floats(result.model, model, torch.randn(sizes))


@pytest.mark.parametrize("bad", [{"y": {0: "n"}}, ({7: "n"},), ({0: 1.5},), (None, None), {0: "n"}])
def test_bad_dynamic_shapes(bad):
    with pytest.raises(QonnxError, match="dynamic_shapes"):
        export(nn.ReLU(), images(), dynamic_shapes=bad)
