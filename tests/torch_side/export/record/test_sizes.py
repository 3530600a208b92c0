"""A dynamic axis is a promise about every size."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from helpers import (
    Lambda,
    SmallResNet,
    assert_same_floats,
    calibrated,
    export,
    images,
    optimized_operators,
    run_stock,
)
from qonnx_runtime import QonnxError, Session
from qonnx_torch._export.translate import translator

pytestmark = pytest.mark.filterwarnings("ignore:The model has no quantizer")

RANGED = ({0: Dim("h", max=10**6), 1: "w"},)


def doubled_if(test):
    return Lambda(lambda m, x: x * 2 if test(*x.shape) else x)


def assert_refuses(proto, *shape):
    with pytest.raises(Exception, match="this file needs"):
        run_stock(proto, torch.randn(shape))
    with pytest.raises(QonnxError, match="this file needs"):
        Session(proto).run(np.zeros(shape, np.float32))


@pytest.mark.parametrize(
    ("test", "inside", "outside"),
    [
        (lambda h, w: h > 5000, [(5000, 2), (1, 1)], [(5001, 2)]),
        (lambda h, w: h * w > 10000, [(100, 100), (1, 9)], [(101, 100), (1, 10001)]),
        (lambda h, w: h > 100 and w > 200, [(300, 200), (100, 300)], [(101, 201)]),
        (lambda h, w: h == 1 and w > 100, [(1, 100), (2, 300)], [(1, 101)]),
        (lambda h, w: h > 3 * w, [(9, 3)], [(10, 3), (300, 99)]),
        (lambda h, w: (h - 30) // 4 % 50 == 49, [(25, 2), (30, 2)], [(26, 2), (229, 2)]),
        (lambda h, w: h / w > 1.5, [(3, 2)], [(31, 20)]),
    ],
)
def test_the_file_refuses_just_the_sizes_at_which_the_model_branches(test, inside, outside):
    model = doubled_if(test)
    with pytest.warns(UserWarning, match="raises an error unless .* test_sizes.py"):
        result = export(model, torch.randn(6, 8), dynamic_shapes=RANGED)
    assert "raises an error unless" in result.summary
    for shape in inside:
        assert_same_floats(result.model, model, torch.randn(shape))
    for shape in outside:
        assert_refuses(result.model, *shape)


def test_an_axis_that_was_asked_for_needs_a_range_to_have_a_branch():
    model, x = doubled_if(lambda h, w: w > 100), torch.zeros(2, 8)
    with pytest.raises(QonnxError, match=r"Dim\('w', max=100\)"):
        export(model, x, dynamic_shapes=({1: "w"},))
    result = export(model, x, dynamic_shapes=({1: Dim("w", max=100)},))
    assert "note       The file raises an error unless w <= 100" in result.summary
    assert_refuses(result.model, 2, 101)


def test_a_batch_in_chunks_is_guarded_at_no_cost_in_fusion():
    chunked = Lambda(
        lambda m, x: torch.cat([m.net(part) for part in x.split(20)]), net=SmallResNet()
    )
    model = calibrated(chunked, images(8))
    with pytest.warns(UserWarning, match="At batch = 21"):
        guarded = export(model, images(4)).model
    assert len(run_stock(guarded, images(20))[0]) == 20
    assert_refuses(guarded, 21, 3, 12, 12)
    fused = [
        {op: n for op, n in optimized_operators(proto).items() if op.startswith("Q")}
        for proto in (guarded, export(model, images(4), dynamic_shapes={}).model)
    ]
    assert fused[0] == fused[1]
    assert fused[0]["QLinearConv"] == 3


def test_a_size_too_large_to_try_is_enforced():
    with pytest.warns(UserWarning, match="batch <= 1000000000.* too large to try"):
        export(doubled_if(lambda h, w: h > 10**9), torch.randn(2, 4))


def test_a_long_table_of_positions_is_no_cause_for_a_warning():
    table = torch.arange(2.0**20)[:, None]
    model = Lambda(lambda m, x: x + table[: x.shape[0]])
    result = export(model, torch.randn(4, 256))
    assert "note       The file raises an error unless batch <= 1048576" in result.summary


def test_a_size_that_is_cut_short_and_then_read():
    model = Lambda(lambda m, x: x[:, :100] / x[:, :100].shape[1])
    with pytest.warns(UserWarning, match="raises an error unless n <"):
        result = export(model, torch.randn(2, 8), dynamic_shapes=({1: "n"},))
    assert_refuses(result.model, 2, 500)


def test_the_models_own_check_on_a_size_stays_in_the_file():
    def forward(m, x):
        assert x.shape[1] % 4 == 0
        return x + 1

    result = export(Lambda(forward), torch.randn(2, 8), dynamic_shapes=({1: "n"},))
    assert "the model itself fails" in result.summary
    assert_refuses(result.model, 2, 6)


@pytest.mark.parametrize(
    ("forward", "shapes"),
    [
        (lambda m, x: x.relu() if x.shape[1] > 70 else x.clamp(min=0), [(1, 1), (3, 500)]),
        (lambda m, x: x[:, :100].flip(1), [(1, 1), (3, 500)]),
        (lambda m, x: x[:, :, None].squeeze().reshape(x.shape[0], -1), [(1, 5), (3, 1)]),
        (lambda m, x: m.conv(x[:, None]), [(1, 3), (3, 500)]),
    ],
)
def test_a_harmless_condition_leaves_no_trace(forward, shapes):
    model = Lambda(forward, conv=nn.Conv1d(1, 2, 3))
    result = export(model, torch.randn(2, 8), dynamic_shapes=({0: "b", 1: "n"},))
    assert "raises an error" not in result.summary
    for shape in shapes:
        assert_same_floats(result.model, model, torch.randn(shape))


def test_axes_that_depend_on_each_other_move_together():
    model = Lambda(lambda m, x, y: torch.cat([x, x], 1) + y)
    result = export(
        model, torch.randn(2, 4), torch.randn(2, 8), dynamic_shapes=({1: "a"}, {1: "b"})
    )
    assert_same_floats(result.model, model, torch.randn(2, 50), torch.randn(2, 100))


def test_a_batch_that_squeeze_would_drop_is_fixed():
    result = export(Lambda(lambda m, x: x.mean((2, 3), keepdim=True).squeeze()), images(4))
    assert Session(result.model).inputs[0].shape[0] == 4
    assert "test_sizes.py" in result.summary
    assert "its shape is [1, 3], and PyTorch's is [3]" in result.summary


def test_a_kernel_for_each_sample_fixes_the_batch():
    def forward(m, x):
        weight = m.kernels(x.mean((2, 3))).view(-1, 3, 3, 3)
        return torch.conv2d(x.reshape(1, -1, 12, 12), weight, groups=x.shape[0])

    model = Lambda(forward, kernels=nn.Linear(3, 27))
    result = export(model, images(2))
    assert "such as groups, that follows a size" in result.summary
    assert "test_sizes.py" in result.summary
    assert_same_floats(result.model, model, images(2))


def test_another_cause_is_not_blamed_on_the_size():
    model = Lambda(lambda m, x: x + (type(x) is not torch.Tensor))
    with pytest.raises(QonnxError, match="runs differently while it is being exported"):
        export(model, torch.randn(1, 4), dynamic_shapes=({0: "n"},))


def test_a_translation_that_is_wrong_at_one_size_is_guarded(monkeypatch):
    def wrong_at_one(node):
        if node.target is torch.ops.aten.relu.default:
            return lambda x: x.relu() * torch.full((), x.shape[0] - 1.0).clamp(max=1.0)

    monkeypatch.setattr(translator, "dynamic_form", wrong_at_one)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = export(nn.ReLU(), torch.rand(4, 4))
    assert any("at batch = 1, its translation" in str(each.message) for each in caught)
    assert_refuses(result.model, 1, 4)


def test_sums_in_another_order_are_no_other_path():
    """As transformers' attention for one token. The last bit of a sum shows in the result."""

    def last_bits(model, x):
        weight = model.layer.weight
        y = x.flip(1) @ weight.flip(0) if x.shape[0] == 1 else x @ weight
        return (y * 2**22).round() % 2

    model = Lambda(last_bits, layer=nn.Linear(256, 256))
    x = torch.randn(3, 256)
    assert not torch.equal(model(x[:1]), model(x[:2])[:1])
    result = export(model, x, dynamic_shapes=({0: "rows"},))
    assert run_stock(result.model, x[:1])[0].shape == (1, 256)
