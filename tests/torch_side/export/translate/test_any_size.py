"""Operators whose usual translation is wrong at some sizes, against PyTorch at many."""

import math

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F

from helpers import Lambda, eager, export, operators, run_stock

pytestmark = pytest.mark.filterwarnings("ignore:The model has no quantizer")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_right_at_every_length(forward, *rest, lengths=range(2, 200)):
    model = Lambda(lambda m, x: forward(x))
    result = export(model, torch.randn(1, 2, 12, *rest), dynamic_shapes=({2: "n"},))
    session = ort.InferenceSession(result.model.SerializeToString())
    for length in lengths:
        x = torch.randn(1, 2, length, *rest)
        (actual,) = session.run(None, {"inputs_0": x.numpy()})
        np.testing.assert_allclose(actual, eager(model, x), atol=1e-4, err_msg=f"at {length}")
    return result


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: F.pad(x, (0, -(-x.shape[2] // 8) * 8 - x.shape[2])),
        lambda x: x[..., : math.floor(x.shape[2] * 0.7)],
        lambda x: torch.cat(x.chunk(2, 2)[::-1], 2),
        lambda x: F.adaptive_avg_pool1d(x, 5),
        lambda x: F.interpolate(x, scale_factor=1.3),
        lambda x: F.interpolate(x, size=46),
        lambda x: F.interpolate(x, scale_factor=1.3, mode="linear"),
    ],
)
def test_along_a_length(forward):
    assert_right_at_every_length(forward)


def test_a_last_window_that_lies_in_the_padding_is_dropped():
    assert_right_at_every_length(lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), 5)


def test_a_crop_is_not_declared_to_keep_the_size():
    result = assert_right_at_every_length(lambda x: (x[..., :24] + 1).exp().sum(2) + x.exp().sum(2))
    declared = [value.type.tensor_type.shape.dim for value in result.model.graph.value_info]
    assert sum(len(dims) == 3 and dims[2].dim_param == "n" for dims in declared) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 1.3},
        slow({"scale_factor": 0.7, "mode": "nearest-exact"}),
        slow({"scale_factor": 1.3, "mode": "bilinear"}),
        slow({"scale_factor": 0.7, "mode": "bilinear", "align_corners": True}),
        slow({"scale_factor": 0.7, "mode": "bicubic"}),
    ],
)
def test_interpolate_on_images(options):
    assert_right_at_every_length(lambda x: F.interpolate(x, **options), 3)


@pytest.mark.parametrize(
    "forward",
    [lambda x: F.interpolate(x, scale_factor=3), lambda x: F.interpolate(x, size=2 * x.shape[2])],
)
def test_a_whole_scale_stays_a_resize(forward):
    assert operators(assert_right_at_every_length(forward).model)["Resize"] == 1


@pytest.mark.filterwarnings("ignore:The model has no quantizer")
def test_a_float_mask_may_hide_every_key_from_a_query():
    model = Lambda(lambda _, x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    x, mask = torch.randn(2, 2, 5, 8), torch.zeros(2, 1, 5, 5)
    result = export(model, x, mask)
    mask[0, :, :2] = -torch.inf
    np.testing.assert_allclose(run_stock(result.model, x, mask)[0], model(x, mask), atol=1e-5)
