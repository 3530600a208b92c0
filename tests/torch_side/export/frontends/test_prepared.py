"""Models that torch.ao has prepared for QAT, in eager mode and with FX."""

import copy
import inspect

import numpy as np
import pytest
import torch
import torch.ao.nn.intrinsic.qat as nniqat
import torch.ao.quantization as tq
from torch import nn
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

from frontends import assert_like_pytorch, converted, integer_layers, prepared, stubbed, warmed
from helpers import (
    Lambda,
    SmallResNet,
    batch_norm,
    constants,
    eager,
    export,
    images,
    integer_weights,
    optimized_operators,
    run_stock,
)
from qonnx_core.formats.loading import load_model
from qonnx_runtime import QonnxError
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from qonnx_runtime._backends.library import options_with_kernels
from qonnx_torch import validate_parity

FUSED = [kind for kind in vars(nniqat).values() if inspect.isclass(kind)]


@pytest.mark.parametrize("kind", FUSED, ids=lambda kind: kind.__name__)
def test_fused_modules(kind):
    name = kind.__name__
    rank = 0 if "Linear" in name else int(name[-2])
    layers = [getattr(nn, f"Conv{rank}d")(4, 6, 3) if rank else nn.Linear(4, 6)]
    if "Bn" in name:
        layers.append(batch_norm(6, getattr(nn, f"BatchNorm{rank or 1}d")))
        layers[1].weight.data[:2] = torch.tensor([-1.0, 1e-6])
    layers += [nn.ReLU()] * ("ReLU" in name)
    x = torch.randn(64, 4, *[5] * rank)
    model = prepared(stubbed(*layers), x, fuse=[[str(i + 1) for i in range(len(layers))]])
    assert type(model[1]) is kind
    proto = export(model, x[:2], strict=True).model
    assert_like_pytorch(proto, model, x)
    assert integer_layers(proto) == 1
    assert not {"BatchNormalization", "ConvInteger"} & set(optimized_operators(proto))


def qconfig(kind, bits, **weight_options):
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    dtype = torch.qint8 if bits <= 8 else torch.qint32
    weight_options = {"qscheme": torch.per_channel_symmetric, "dtype": dtype, **weight_options}
    return tq.QConfig(
        kind.with_args(observer=tq.MinMaxObserver, quant_min=low, quant_max=high, dtype=dtype),
        kind.with_args(
            observer=tq.PerChannelMinMaxObserver, quant_min=low, quant_max=high, **weight_options
        ),
    )


@pytest.mark.parametrize("bits", [2, 4, 6, 8, 12])
def test_any_bit_width(bits):
    x = images(16)
    model = prepared(stubbed(nn.Conv2d(3, 8, 3)), x, qconfig=qconfig(tq.FakeQuantize, bits))
    proto = export(model, x, strict=True).model
    assert np.mean(np.abs(run_stock(proto, 2 * x)[0] - eager(model, 2 * x)) > 1e-5) < 0.02
    assert integer_layers(proto) == (bits <= 8)


ZERO_POINTS = {
    "strided": (lambda: nn.Conv2d(4, 8, 3, 2, (2, 1)), (4, 11, 12), 1),
    "depthwise": (lambda: nn.Conv2d(8, 8, 5, padding=2, groups=8), (8, 9, 9), 1),
    "1-D": (lambda: nn.Conv1d(4, 8, 3), (4, 40), 1),
    "dilated": (lambda: nn.Conv2d(4, 8, 3, dilation=2), (4, 9, 9), 0),
    "linear": (lambda: nn.Linear(20, 8), (20,), 1),
}


@pytest.mark.parametrize("name", ZERO_POINTS)
def test_weight_zero_points_that_differ_between_channels(name):
    build, shape, layers = ZERO_POINTS[name]
    x, conv = torch.randn(32, *shape), build()
    conv.weight.data += torch.linspace(-0.3, 0.3, 8).view(-1, *[1] * len(shape))
    config = qconfig(tq.FakeQuantize, 8, qscheme=torch.per_channel_affine)
    model = prepared(stubbed(conv), x, qconfig=config)
    assert len(model[1].weight_fake_quant.zero_point.unique()) > 4
    proto = export(model, x).model
    assert [weight.itemsize for weight in integer_weights(proto)] == [1]
    assert integer_layers(proto) == layers
    assert_like_pytorch(proto, model, x)


def test_learned_scales():
    x, model = images(16), stubbed(nn.Conv2d(3, 8, 3)).train()
    config = qconfig(_LearnableFakeQuantize, 6, channel_len=8)
    model.qconfig = config
    model = warmed(tq.prepare_qat(model), x).train()
    for module in model.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_param_learning()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(5):
        model(x).square().mean().backward()
        optimizer.step()
    proto = export(model, x, strict=True).model
    assert_like_pytorch(proto, model, x)
    assert integer_layers(proto) == 1


@pytest.mark.parametrize("version", [0, 1])
def test_running_observers_are_taken_as_they_stand(version):
    config = tq.get_default_qat_qconfig("fbgemm", version)
    frozen = prepared(stubbed(nn.Conv2d(3, 8, 3)), images(), qconfig=config)
    live = copy.deepcopy(frozen).apply(tq.enable_observer).train()
    state = copy.deepcopy(live.state_dict())
    result = export(live, 9 * images())
    assert "still running" in result.summary
    torch.testing.assert_close(live.state_dict(), state, rtol=0, atol=0)
    assert_like_pytorch(result.model, frozen, images())


@pytest.mark.parametrize("version", [0, 1, None])
def test_an_observer_that_never_saw_data_is_named(version):
    model = stubbed(nn.Conv2d(3, 8, 3)).train()
    if version is None:
        model.qconfig = tq.get_default_qconfig("fbgemm")
    else:
        model.qconfig = tq.get_default_qat_qconfig("fbgemm", version)
    model = tq.prepare(model) if version is None else tq.prepare_qat(model)
    with pytest.raises(QonnxError, match=r"'0.activation_post_process'.*never saw data"):
        export(model, images())
    with pytest.raises(QonnxError, match=r"'0' \(Quantize\).*never saw data"):
        export(tq.convert(model.eval()), images())


@pytest.mark.parametrize("scale", [0.0, -0.1, float("nan")])
def test_a_scale_that_is_not_positive_is_named(scale):
    model = nn.Sequential(tq.FakeQuantize(), nn.Conv2d(3, 8, 3)).eval()
    model(images())
    model[0].scale.fill_(scale)
    with pytest.raises(QonnxError, match=r"'0' \(FakeQuantize\) is zero, negative or NaN"):
        export(model, images())


def test_a_model_without_a_quantizer_exports_with_a_warning():
    model = stubbed(nn.Conv2d(3, 8, 3)).eval()
    model.qconfig = tq.get_default_qconfig("fbgemm")
    model = tq.prepare(model)
    model(images())
    with pytest.warns(UserWarning, match="no quantizer"):
        result = export(model, images())
    assert "Convert the model" in result.summary
    assert_like_pytorch(result.model, model, images(), share=0)


def test_a_quantized_embedding():
    table, ids = nn.Embedding(50, 16), torch.randint(50, (6, 5))
    table.qconfig = tq.default_embedding_qat_qconfig
    model = tq.prepare_qat(nn.Sequential(table).train(), tq.get_embedding_qat_module_mappings())
    proto = export(warmed(model, ids), ids).model
    assert [weight.shape for weight in integer_weights(proto)] == [(50, 16)]
    assert sum(array.nbytes for array in constants(proto).values()) == 50 * (16 + 8 + 8)
    assert_like_pytorch(proto, model, ids, share=0)


@pytest.mark.parametrize("stage", ["prepared", "converted", "reference", "dynamic"])
def test_fx(stage):
    x, model = images(16), SmallResNet()
    if stage == "dynamic":
        mapping = tq.QConfigMapping().set_object_type(nn.Linear, tq.default_dynamic_qconfig)
        model = quantize_fx.convert_fx(quantize_fx.prepare_fx(model.eval(), mapping, (x,)))
    else:
        mapping = tq.get_default_qat_qconfig_mapping("fbgemm")
        model = warmed(quantize_fx.prepare_qat_fx(model.train(), mapping, (x,)), x)
        model.apply(tq.disable_observer)
    if stage in ("converted", "reference"):
        convert = quantize_fx.convert_to_reference_fx
        model = (convert if stage == "reference" else quantize_fx.convert_fx)(model)
    proto = export(model, x[:2], strict=True).model
    assert integer_layers(proto) == (1 if stage == "dynamic" else 4)
    assert_like_pytorch(proto, model, x, share=0.2)


def hard_sigmoid():
    return Lambda(
        lambda m, x: m.f.mul_scalar(m.clip(m.f.add_scalar(x, 3.0)), 1 / 6),
        f=FloatFunctional(),
        clip=nn.ReLU6(),
    )


@pytest.mark.parametrize("flow", [prepared, converted])
def test_a_hand_made_hard_sigmoid_is_one_table(flow):
    x = 3 * images(16)
    model = stubbed(nn.Conv2d(3, 8, 3), hard_sigmoid(), nn.Conv2d(8, 8, 1))
    model = flow(model, x)
    proto = export(model, x).model
    assert_like_pytorch(proto, model, x, share=0.02)
    assert optimized_operators(proto)["QLinearConv"] == 2
    graph = rewrite_for_cpu(load_model(proto), options_with_kernels()).model.graph
    steps = [node.op_type for node in graph]
    first, second = (place for place, step in enumerate(steps) if "Conv" in step or "Block" in step)
    # Our own convolution takes the table in.
    assert steps[first + 1 : second] == ([] if steps[first].startswith("Integer") else ["Table"])


def test_adain_needs_no_repeat():
    def adain(m, gamma, x, beta):
        gamma, x, beta = (stub(t) for stub, t in zip(m.stubs, (gamma, x, beta), strict=True))
        return m.out(m.plus.add(m.times.mul(m.times.add_scalar(gamma, 1.0), x), beta))

    parts = {"plus": FloatFunctional(), "times": FloatFunctional(), "out": tq.DeQuantStub()}
    model = Lambda(adain, stubs=nn.ModuleList(tq.QuantStub() for _ in range(3)), **parts)
    inputs = [torch.randn(4, 32, size, size) for size in (1, 8, 1)]
    model = converted(model, *inputs)
    proto = export(model, *inputs).model
    kernels = optimized_operators(proto)
    assert (kernels["QLinearMul"], kernels["QLinearAdd"]) == (1, 1)
    assert not {"Expand", "Tile"} & set(kernels)
    assert_like_pytorch(proto, model, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_yolo_stem_trained_under_autocast(dtype):
    focus = Lambda(lambda m, x: torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1))
    model = stubbed(focus, nn.Conv2d(12, 16, 3, bias=False), nn.BatchNorm2d(16), nn.Hardswish())
    x = images(8)
    model = prepared(model, x, fuse=[["2", "3"]]).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        with torch.autocast("cpu"):
            model(x).float().square().mean().backward()
        optimizer.step()
    model, x = model.eval().to(dtype), x.to(dtype)
    result = export(model, x)
    assert ("computes in float32" in result.summary) == (dtype != torch.float32)
    assert optimized_operators(result.model)["QLinearConv"] == 1
    assert validate_parity(model, result.model, (x,)).ok
    assert next(model.parameters()).dtype == dtype
    (actual,) = run_stock(result.model, x.float() if dtype == torch.bfloat16 else x)
    assert actual.dtype == (np.float16 if dtype == torch.float16 else np.float32)
    assert np.mean(np.abs(actual - eager(model.float(), x.float())) > 0.004) < 0.01
