import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qonnx_runtime import QonnxError
from qonnx_torch import PACT


def formula(x, low, high, levels, step, nearest):
    """The definition, in plain torch, with a surrogate that has the stated gradients."""
    scale = (high - low) / (levels - 1) / step
    t = torch.minimum((x - low).relu(), high + scale / 4 - low) / (step * scale)
    y = low + step * scale * torch.floor(t + 0.5 if nearest else t)
    surrogate = torch.where(x < low, low, torch.where(x >= high, high, x))
    return y.detach() + (surrogate - surrogate.detach())


@given(
    bits=st.integers(1, 16),
    signed=st.booleans(),
    rounding=st.sampled_from(["floor", "nearest"]),
    per_channel=st.booleans(),
    learn_low=st.booleans(),
)
def test_values_and_gradients_follow_the_formula(bits, signed, rounding, per_channel, learn_low):
    clip = [0.7, 1.3, 2.1] if per_channel else 1.3
    layer = PACT(bits, clip, signed, rounding, low=-0.4 if learn_low and not signed else None)
    twin = copy.deepcopy(layer)
    x = torch.randn(5, 3, 40, requires_grad=True)
    x_twin, weights = x.detach().requires_grad_(), torch.randn(5, 3, 40)

    levels, step = 2**bits, 2 if signed and bits == 1 else 1
    low = torch.zeros(()) if twin.low is None else twin.low
    high = twin.high if not signed else -low if step == 2 else -low * ((levels - 2) / levels)
    low, high = (bound[..., None] for bound in (low, high))
    expected = formula(x_twin, low, high, levels, step, rounding == "nearest")
    actual = layer(x)
    (actual * weights).sum().backward()
    (expected * weights).sum().backward()

    assert torch.equal(actual, expected)
    assert torch.equal(x.grad, x_twin.grad)
    for ours, theirs in zip(layer.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("options", "levels"),
    [
        ({"bits": 1, "clip": 1.0, "signed": True}, [-1, 1]),
        ({"bits": 1, "clip": 1.0, "signed": True, "step": 1}, [-1, 0]),
        ({"bits": 2, "clip": 3.0, "signed": True, "step": 2}, [-3, -1, 1, 3]),
        ({"bits": 2, "clip": 1.0, "signed": True, "levels": 3}, [-1, 0, 1]),
        ({"bits": 2, "clip": 2.0, "signed": True}, [-2, -1, 0, 1]),
        ({"bits": 2, "clip": 3.0}, [0, 1, 2, 3]),
        ({"bits": 2, "clip": 2.5, "low": -0.5}, [-0.5, 0.5, 1.5, 2.5]),
    ],
)
@pytest.mark.parametrize("rounding", ["floor", "nearest"])
def test_levels(options, levels, rounding):
    y = PACT(**options, rounding=rounding)(torch.linspace(-5, 5, 101))
    assert y.unique().tolist() == levels


def test_the_bounds_themselves_belong_to_x_and_to_high():
    layer, x = PACT(2, 3.0, low=-3.0), torch.tensor([-3.0, 3.0], requires_grad=True)
    layer(x).sum().backward()
    assert (x.grad.tolist(), layer.low.grad.item(), layer.high.grad.item()) == ([1, 0], 0, 1)


def test_unclipped_gradient():
    x = torch.tensor([-9.0, 1.0, 9.0], requires_grad=True)
    PACT(clip_gradient=False)(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_rounded_in_float32(dtype):
    layer, x = PACT(8, 2.0), torch.randn(100_000).to(dtype).requires_grad_()
    y = layer(x)
    y.sum().backward()
    assert torch.equal(y, layer(x.float()).to(dtype))
    assert x.grad.dtype == dtype
    assert layer.high.grad == (x >= 2).sum()
    assert torch.equal(layer.to(dtype)(x), y)


def test_autocast():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), PACT(4, 0.5))
    with torch.autocast("cpu", torch.bfloat16):
        y = model(torch.randn(64, 8))
    y.float().sum().backward()
    assert y.dtype == torch.bfloat16
    assert len(y.unique()) == 16
    assert model[1].high.grad > 0


def test_compile_in_one_graph():
    layer, x = PACT(4, [1.0, 2.0], signed=True), torch.randn(50, 2)
    twin = copy.deepcopy(layer)
    compiled, plain = torch.compile(layer, fullgraph=True)(x), twin(x)
    (compiled.sum() + plain.sum()).backward()
    torch.testing.assert_close(compiled, plain)
    torch.testing.assert_close(layer.low.grad, twin.low.grad)


def test_state_dict():
    trained, fresh, x = (
        PACT(3, [1.0, 2.0], low=-1.0),
        PACT(3, channels=2, low=0.0),
        torch.randn(9, 2),
    )
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh(x), trained(x))


def test_a_newer_checkpoint_is_refused():
    state = PACT().state_dict()
    state._metadata[""]["version"] = 2
    with pytest.raises(QonnxError, match="Upgrade"):
        PACT().load_state_dict(state)


def test_a_collapsed_range_gives_no_nan_and_can_recover():
    layer = PACT()
    layer.high.data.zero_()
    y = layer(torch.tensor([-1.0, 0.0, 1.0]))
    y.sum().backward()
    assert y.abs().max() < 1e-9
    assert layer.high.grad == 2


@pytest.mark.parametrize(
    "options",
    [
        *({"bits": bits} for bits in (0, 17, 2.5, True)),
        *({"clip": clip} for clip in (0, -1, float("nan"), float("inf"), [[1.0]], [], "6")),
        {"rounding": "up"},
        {"levels": 17},
        {"step": 2},
        {"signed": True, "low": -1.0},
        {"clip": [1.0, 2.0], "channels": 3},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(QonnxError, match="PACT"):
        PACT(**options)


def test_bad_inputs():
    with pytest.raises(QonnxError, match="3 channels on axis 1"):
        PACT(channels=3)(torch.zeros(2, 1, 4))
    with pytest.raises(QonnxError, match="int64"):
        PACT()(torch.arange(3))
