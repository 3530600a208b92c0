"""Our rules for TensorRT, and its own parser and builder, which `.ci/check-cuda` installs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import tensorrt_judge
from helpers import SmallResNet, calibrated, export, images
from qdq import Qdq, noise
from qonnx_core.targets.registry import TARGETS
from qonnx_models.mobilenet import mobilenet
from qonnx_runtime import QonnxError
from qonnx_torch import PACT

INT4 = ir.DataType.INT4.numpy()
WINDOW, DOUBLE = {"kernel_shape": [2, 2]}, np.float32([1, 1, 2, 2])
# TensorRT-RTX, the judge, comes without the plugins that provide these in TensorRT.
FROM_PLUGINS = {"DeformConv"}


def node(op_type, *inputs, shape=(1, 4, 8, 8), outputs=1, **attributes):
    g = Qdq()
    result = g.op(op_type, g.input(*shape), *inputs, **attributes)
    g._nodes[-1].output.extend(f"extra{index}" for index in range(1, outputs))
    return g.model(result)


def blocks(size, dtype=INT4):
    g, shape = Qdq(), (-(-256 // size), 8)
    parameters = np.ones((256, 8), dtype), np.ones(shape, np.float32), np.zeros(shape, dtype)
    weight = g.op("DequantizeLinear", *parameters, axis=0, block_size=size)
    return g.model(g.op("MatMul", g.input(2, 256), weight))


def top(k):
    return node("TopK", np.int64([k]), shape=(2, 5000), outputs=2)


def scatter(**attributes):
    return node("ScatterND", np.int64([[0]]), noise(1, 4, 8, 8), **attributes)


def deconvolution(**attributes):
    return node("ConvTranspose", noise(4, 2, 3, 3), dilations=[2, 1], **attributes)


def resize(scales=DOUBLE, **attributes):
    return node("Resize", "", np.float32(scales), **attributes)


def resize_to(policy):
    sizes = np.int64([16, 16])
    return node("Resize", "", "", sizes, axes=[2, 3], keep_aspect_ratio_policy=policy)


def recurrent(op_type, gates, **attributes):
    weights = noise(1, gates * 4, 8), noise(1, gates * 4, 4)
    return node(op_type, *weights, shape=(3, 5, 8), hidden_size=4, **attributes)


def along(op_type, is_computed, axes=(0,)):
    g = Qdq()
    x, axes = g.input(1, 4, 8), np.int64(axes)
    if is_computed:
        axes = g.op("Mul", axes, g.op("Cast", g.op("ReduceMax", x, keepdims=0), to=7))
    return g.model(g.op(op_type, x, axes))


# For each rule a graph that breaks it, and its nearest neighbour that does not.
PAIRS = {
    "dilated pooling": (node("MaxPool", **WINDOW, dilations=[1, 2]), node("MaxPool", **WINDOW)),
    "dilated": (node("AveragePool", **WINDOW, dilations=[2, 2]), node("AveragePool", **WINDOW)),
    "indices": (node("MaxPool", **WINDOW, outputs=2), node("MaxPool", **WINDOW, ceil_mode=1)),
    "norm": (node("LpPool", **WINDOW, p=3), node("LpPool", **WINDOW, p=1)),
    "stride and a dilation": (deconvolution(strides=[1, 2]), deconvolution()),
    "even": (node("LRN", size=4), node("LRN", size=3)),
    "above 15": (node("LRN", size=17), node("LRN", size=15)),
    "accumulates": (scatter(reduction="add"), scatter()),
    "int16": (node("Cast", to=onnx.TensorProto.INT16), node("Cast", to=onnx.TensorProto.FLOAT)),
    "3840": (top(3841), top(3840)),
    "antialias": (resize(mode="linear", antialias=1), resize(mode="linear")),
    "symmetric": (resize(coordinate_transformation_mode="half_pixel_symmetric"), resize()),
    "last 3": (resize([2, 2, 2, 2], mode="linear"), resize([1, 2, 2, 2], mode="linear")),
    "last 2": (resize([1, 2, 2, 2], mode="cubic"), resize(mode="cubic")),
    "aspect ratio": (resize_to("not_larger"), resize_to("stretch")),
    "coupled": (recurrent("LSTM", 4, input_forget=1), recurrent("LSTM", 4)),
    "computes its axes": (along("ReduceSum", True), along("ReduceSum", False)),
    "its axes": (along("Squeeze", True), along("Squeeze", False)),
    "as it runs": (along("Unsqueeze", True), along("Unsqueeze", False)),
    "fixed ones": (along("CumSum", True, 1), along("CumSum", False, 1)),
    "8 axes": (node("Relu", shape=(1,) * 9), node("Relu", shape=(1,) * 8)),
    "no Det": (node("Det"), node("Erf")),
    "block is short": (blocks(48), blocks(32)),
    "uint4": (blocks(64, ir.DataType.UINT4.numpy()), blocks(64)),
}


def broken_rules(proto):
    return " ".join(reason for _, reason in TARGETS["tensorrt"].violations(ir.from_proto(proto)))


@pytest.mark.parametrize("reason", PAIRS)
def test_our_rules(reason):
    refused, accepted = PAIRS[reason]
    assert reason in broken_rules(refused)
    assert not broken_rules(accepted)


@pytest.mark.parametrize("reason", PAIRS)
def test_tensorrt_agrees_with_our_rules(reason):
    refused, accepted = PAIRS[reason]
    assert tensorrt_judge.refusal(refused)
    assert not tensorrt_judge.refusal(accepted)


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_its_parser_ignores_a_recurrent_layers_layout(op_type, gates):
    model = recurrent(op_type, gates, layout=1)
    assert "batch first" in broken_rules(model)
    parser, network = tensorrt_judge.new_parser()
    assert parser.parse(model.SerializeToString())
    assert tuple(network.get_output(0).shape) == (3, 1, 5, 4), "ONNX says (3, 5, 1, 4)"


def test_it_samples_volumes():
    model = node("GridSample", noise(1, 3, 3, 3, 3), shape=(1, 2, 4, 4, 4))
    assert not broken_rules(model)
    assert not tensorrt_judge.refusal(model)


def test_we_miss_the_operators_that_its_parser_misses():
    (parser, _), target = tensorrt_judge.new_parser(), TARGETS["tensorrt"]
    schemas = onnx.defs.get_all_schemas_with_history()
    names = {each.name for each in schemas if not each.domain and each.since_version <= 23}
    for name in names - FROM_PLUGINS:
        reason = next(target.broken_rules(ir.node(name, [ir.val("x"), ir.val("s")])), "")
        assert reason.startswith("there is no") != parser.supports_operator(name), name


def test_export_refuses_a_dilated_pooling_with_the_remedy():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2, dilation=2), nn.Conv2d(8, 4, 1))
    with pytest.raises(QonnxError, match="use one without dilation"):
        export(calibrated(model, images(), target="tensorrt"), images(), target="tensorrt")


def tokens():
    return torch.randn(2, 5, 64)


def floor_pact():
    return nn.Sequential(nn.Conv2d(3, 8, 3), PACT(5, 1.0, rounding="floor"), nn.Conv2d(8, 4, 1))


def decoder():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 8, 2, 2), nn.Upsample(None, 2))


MODELS = {
    "resnet": (SmallResNet, images, {}),
    "4 bits": (SmallResNet, images, {"weight_bits": 4, "activation_bits": 4}),
    "mobilenet": (lambda: nn.Sequential(nn.Conv2d(3, 1, 1), mobilenet()), images, {}),
    "floor": (floor_pact, images, {}),
    "decoder": (decoder, images, {}),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), tokens, {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_tensorrt_builds_our_files(name):
    tensorrt_judge.new_parser()
    model, example, options = MODELS[name]
    model = calibrated(model(), x := example(), target="tensorrt", **options)
    assert not tensorrt_judge.refusal(export(model, x, target="tensorrt").model, tuple(x.shape))
