"""Each module that torch.ao converts to, against PyTorch's own kernels."""

import inspect

import pytest
import torch
import torch.ao.nn.intrinsic as nni
import torch.ao.nn.intrinsic.quantized as nniq
import torch.ao.nn.intrinsic.quantized.dynamic as nniqd
import torch.ao.nn.quantized as nnq
import torch.ao.nn.quantized.dynamic as nnqd
import torch.ao.quantization as tq
from torch import nn

from frontends import assert_like_pytorch, converted, engine, integer_layers, stubbed
from helpers import Lambda, batch_norm, export, integer_weights

pytestmark = pytest.mark.filterwarnings("error:PyTorch's kernel")

SHAPES = {0: (8, 24), 1: (8, 4, 15), 2: (8, 4, 9, 9), 3: (8, 4, 5, 5, 5)}


def of_rank(kind, rank, space=nn):
    return getattr(space, kind.replace("#", f"{rank}d"))


def conv(rank, kind="Conv#", **options):
    return of_rank(kind, rank)(4, 6, 3, stride=2, padding=1, **options)


def norm(rank):
    return batch_norm(4, of_rank("BatchNorm#", rank))


def affine(module):
    module.weight.data.uniform_(0.5, 1.5)
    module.bias.data.normal_(0, 0.3)
    return module


# For each class: the rank of its input, the float module, and how many layers run in integers.
STATIC = {
    nnq.Linear: (0, lambda: nn.Linear(24, 16), 1),
    nniq.LinearReLU: (0, lambda: nni.LinearReLU(nn.Linear(24, 16), nn.ReLU()), 1),
    nnq.ELU: (2, lambda: nn.ELU(0.7), 0),
    nnq.Hardswish: (2, nn.Hardswish, 0),
    nnq.LeakyReLU: (2, lambda: nn.LeakyReLU(0.13), 0),
    nnq.PReLU: (2, lambda: nn.PReLU(4), 0),
    nnq.Dropout: (2, nn.Dropout, 0),
    nnq.GroupNorm: (2, lambda: affine(nn.GroupNorm(2, 4)), 0),
    nnq.LayerNorm: (2, lambda: affine(nn.LayerNorm([9, 9])), 0),
}
for r in (1, 2, 3):
    STATIC[of_rank("Conv#", r, nnq)] = r, lambda r=r: conv(r, groups=2), 1
    STATIC[of_rank("ConvReLU#", r, nniq)] = (
        r,
        lambda r=r: of_rank("ConvReLU#", r, nni)(conv(r), nn.ReLU()),
        1,
    )
    STATIC[of_rank("ConvTranspose#", r, nnq)] = (
        r,
        lambda r=r: conv(r, "ConvTranspose#", output_padding=1),
        int(r == 2),
    )
    STATIC[of_rank("InstanceNorm#", r, nnq)] = (
        r,
        lambda r=r: affine(of_rank("InstanceNorm#", r)(4, affine=True)),
        0,
    )
for r in (2, 3):
    STATIC[of_rank("BatchNorm#", r, nnq)] = r, lambda r=r: norm(r), 0
    STATIC[of_rank("BNReLU#", r, nniq)] = (
        r,
        lambda r=r: of_rank("BNReLU#", r, nni)(norm(r), nn.ReLU()),
        0,
    )


def name_of(kind):
    return kind.__name__


@pytest.mark.parametrize("kind", STATIC, ids=name_of)
def test_static(kind):
    rank, build, layers = STATIC[kind]
    x = torch.randn(SHAPES[rank])
    with engine("fbgemm"):
        model = converted(stubbed(build()), x)
        assert type(model[1]) is kind
        proto = export(model, x[:2], strict=True).model
    assert_like_pytorch(proto, model, x)
    assert integer_layers(proto) == layers
    assert len(integer_weights(proto)) == ("Conv" in kind.__name__ or "Linear" in kind.__name__)


def with_weights(module, *shape):
    weight = torch.quantize_per_tensor(torch.randn(shape) / 8, 0.005, 0, torch.qint8)
    module.set_weight_bias(weight, torch.randn(shape[0]) / 8)
    module.scale, module.zero_point = 0.0213, 90
    return module


def plus_input(kind):
    conv = with_weights(kind(4, 4, 3, padding=1), 4, 4, 3, 3)
    return Lambda(lambda m, x: m.conv(x, x.clone()), conv=conv)


# `convert` makes these only with other settings.
BY_HAND = {
    nnq.ReLU6: (2, nnq.ReLU6),
    nnq.Sigmoid: (2, lambda: nnq.Sigmoid(0.0071, 3)),
    nnq.Softmax: (2, lambda: nnq.Softmax(1, 0.0043, 0)),
    nniq.LinearLeakyReLU: (0, lambda: with_weights(nniq.LinearLeakyReLU(24, 16, 0.2), 16, 24)),
    nniq.LinearTanh: (0, lambda: with_weights(nniq.LinearTanh(24, 16), 16, 24)),
    nniq.ConvAdd2d: (2, lambda: plus_input(nniq.ConvAdd2d)),
    nniq.ConvAddReLU2d: (2, lambda: plus_input(nniq.ConvAddReLU2d)),
}


@pytest.mark.parametrize("kind", BY_HAND, ids=name_of)
def test_built_by_hand(kind):
    rank, build = BY_HAND[kind]
    x = torch.randn(SHAPES[rank])
    with engine("onednn"):
        model = nn.Sequential(nnq.Quantize(0.07, 60, torch.quint8), build(), nnq.DeQuantize())
        assert_like_pytorch(export(model, x[:2], strict=True).model, model, x, share=0.02)


def first_result(module):
    return Lambda(lambda m, x: y[0] if isinstance(y := m.inner(x), tuple) else y, inner=module)


DYNAMIC = {
    nnqd.Linear: (0, lambda: nn.Linear(24, 16), 1),
    nniqd.LinearReLU: (0, lambda: nni.LinearReLU(nn.Linear(24, 16), nn.ReLU()), 1),
    nnqd.LSTM: (1, lambda: nn.LSTM(15, 8, batch_first=True), 2),
    nnqd.GRU: (1, lambda: nn.GRU(15, 8, batch_first=True), 2),
    nnqd.LSTMCell: (0, lambda: nn.LSTMCell(24, 8), 2),
    nnqd.GRUCell: (0, lambda: nn.GRUCell(24, 8), 2),
    nnqd.RNNCell: (0, lambda: nn.RNNCell(24, 8), 2),
}
for r in (1, 2, 3):
    DYNAMIC[of_rank("Conv#", r, nnqd)] = r, lambda r=r: conv(r), 1
    DYNAMIC[of_rank("ConvTranspose#", r, nnqd)] = r, lambda r=r: conv(r, "ConvTranspose#"), r == 2


@pytest.mark.parametrize("kind", DYNAMIC, ids=name_of)
def test_dynamic(kind):
    rank, build, layers = DYNAMIC[kind]
    x, module = torch.randn(SHAPES[rank]), build()
    config = {"inner": tq.default_dynamic_qconfig}
    with engine("fbgemm"):
        model = tq.quantize_dynamic(first_result(module), config, mapping={type(module): kind})
        assert type(model.inner) is kind
        proto = export(model, x[:2], strict=True).model
    assert_like_pytorch(proto, model, 3 * x + 1)
    assert integer_layers(proto) == layers


EMBEDDINGS = {
    "Embedding": (nn.Embedding, lambda m, i: m.table(i)),
    "bags of one size": (nn.EmbeddingBag, lambda m, i: m.table(i)),
    "bags by offset": (
        nn.EmbeddingBag,
        lambda m, i: m.table(i.flatten(), torch.tensor([0, 1, 1, 7]), i.flatten() / 9),
    ),
}


@pytest.mark.parametrize("bits", ["", "_4bit"])
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings(name, bits):
    kind, call = EMBEDDINGS[name]
    table, ids = kind(50, 16), torch.randint(50, (6, 5))
    table.qconfig = getattr(tq, f"float_qparams_weight_only_qconfig{bits}")
    model = tq.convert(tq.prepare(Lambda(call, table=table)))
    # `convert` leaves a 4-bit Embedding with the 8-bit kernel.
    model.table.dtype = model.table.weight().dtype
    proto = export(model, ids[:2]).model
    assert_like_pytorch(proto, model, ids, share=0)
    assert [weight.shape for weight in integer_weights(proto)] == [(50, 16)]


CUSTOM = {
    nnq.LSTM: (lambda: nn.LSTM(8, 8, batch_first=True), lambda m, x: m.inner(x)[0]),
    nnq.MultiheadAttention: (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda m, x: m.inner(x, x, x, need_weights=False)[0],
    ),
}


@pytest.mark.parametrize("kind", CUSTOM, ids=name_of)
def test_modules_made_of_quantized_operators(kind):
    (build, call), x = CUSTOM[kind], torch.randn(32, 3, 8)
    model = converted(stubbed(Lambda(call, inner=build())), x)
    assert type(model[1].inner) is kind
    proto = export(model, x[:2], strict=True).model
    assert_like_pytorch(proto, model, x, share=0.1)
    assert integer_layers(proto) >= 4


def test_no_module_of_pytorchs_is_forgotten():
    listed = {
        kind
        for package in (nnq, nnqd, nniq, nniqd)
        for kind in vars(package).values()
        if inspect.isclass(kind) and issubclass(kind, nn.Module)
    }
    elsewhere = {nnq.Quantize, nnq.DeQuantize, nnq.Embedding, nnq.EmbeddingBag, nn.MaxPool2d}
    elsewhere |= {nnq.FloatFunctional, nnq.FXFloatFunctional, nnq.QFunctional}
    assert listed - elsewhere == {*STATIC, *BY_HAND, *DYNAMIC, *CUSTOM}
