"""A checkpoint that meets reworded code, or whose recipe is damaged, is never taken in silence."""

import copy
import json
import warnings
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, SmallResNet, calibrated, images
from qonnx_runtime import QonnxError
from qonnx_torch import in_float, load_quantized

pytestmark = pytest.mark.every_case


def net(forward, names="wv"):
    weights = {name: nn.Parameter(torch.randn(16, 16)) for name in names}
    return Lambda(forward, fc=nn.Linear(16, 16), aux=nn.Linear(16, 16), **weights)


def both(m, x):
    return (x @ m.w).relu() @ m.v


REWORDED = {
    "linear": (lambda m, x: x @ m.w, lambda m, x: F.linear(x, m.w.T)),
    "mm": (lambda m, x: x @ m.w, lambda m, x: torch.mm(x, m.w)),
    "einsum": (lambda m, x: x @ m.w, lambda m, x: torch.einsum("bi,io->bo", x, m.w)),
    "broadcast": (lambda m, x: x @ m.w, lambda m, x: (x[..., None] * m.w).sum(1)),
    "one of two": (both, lambda m, x: torch.tensordot((x @ m.w).relu(), m.v, 1)),
    "conv": (lambda m, x: x @ m.w, lambda m, x: F.conv1d(x[..., None], m.w.T[..., None])),
    "out of a module": (lambda m, x: m.fc(x), lambda m, x: F.linear(x, m.fc.weight, m.fc.bias)),
    "module to einsum": (lambda m, x: m.fc(x), lambda m, x: torch.inner(x, m.fc.weight)),
    "into a module": (lambda m, x: F.linear(x, m.fc.weight, m.fc.bias), lambda m, x: m.fc(x)),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", REWORDED)
def test_a_reworded_layer(name, training):
    (before, after), x = REWORDED[name], torch.randn(8, 16)
    names = "wv" if before is both else "w"
    resumed = load_quantized(net(after, names), calibrated(net(before, names), x).state_dict())
    with pytest.warns(UserWarning, match="float.*quantize"):
        resumed.train(training)(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.fc(x) + (m.aux(x) if m.training else 0),
        lambda m, x: (y := x @ m.w, y if m.training else y @ m.v)[1],
        lambda m, x: m.fc(x if m.training else m.aux(x)) + m.w.sum(),
        lambda m, x: [x := F.linear(x, m.w.T) for _ in range(3 - m.training)][-1],
    ],
    ids=["auxiliary head", "skipped product", "skipped module", "shorter loop"],
)
def test_another_path_is_no_rewording(forward):
    qmodel = calibrated(net(forward), x := torch.randn(8, 16))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel.train()(x)
        with in_float(qmodel):
            qmodel(x)
    assert not caught


def encoded(data):
    return torch.tensor(list(zlib.compress(json.dumps(data).encode())), dtype=torch.float32)


def places(data, path=()):
    items = (
        data.items() if isinstance(data, dict) else enumerate(data) if type(data) is list else ()
    )
    for key, value in items:
        yield *path, key
        yield from places(value, (*path, key))


def test_a_damaged_recipe_is_refused_or_harmless():
    """Each entry in turn is removed, or replaced by a value of another kind."""
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)), images(2, 5)
    qmodel = calibrated(model, x)
    tensors = qmodel.state_dict()
    data = json.loads(zlib.decompress(bytes(tensors["qonnx_recipe"].int().tolist())))
    refused = 0
    for *path, key in places(data):
        for damage in (..., None, "x", -3, [[]]):
            part = damaged = copy.deepcopy(data)
            for step in path:
                part = part[step]
            part.pop(key) if damage is ... else part.__setitem__(key, damage)
            try:
                resumed = load_quantized(model, tensors | {"qonnx_recipe": encoded(damaged)})
            except QonnxError:
                refused += 1
                continue
            with warnings.catch_warnings(action="ignore"):
                resumed.train()(x).sum().backward()
    assert refused > 200


@pytest.mark.parametrize(
    "damage",
    [lambda r: r[:-20], lambda r: r * torch.nan, lambda r: r[None], lambda r: r.to("meta"), str],
)
def test_damaged_bytes(damage):
    qmodel = calibrated(SmallResNet(), images())
    tensors = qmodel.state_dict()
    tensors["qonnx_recipe"] = damage(tensors["qonnx_recipe"])
    with pytest.raises(QonnxError, match="corrupt"):
        load_quantized(SmallResNet(), tensors)
    with pytest.raises(QonnxError, match="corrupt"):
        qmodel.load_state_dict(tensors)
