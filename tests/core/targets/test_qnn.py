"""Files for Qualcomm's NPUs, in the emulator of onnxruntime-qnn with no fallback to the CPU."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import transformers
from torch import nn

from frontends import prepared, stubbed
from helpers import Lambda, SmallResNet, calibrated, eager, export, images
from low_bit_models import binary_net, research_pact
from qonnx_core.graph.bounds import Bounds
from qonnx_core.graph.edits import is_op
from qonnx_core.targets import qnn_forms
from qonnx_models.anchor_free import AnchorFreeDetector
from qonnx_models.mobilenet import mobilenet
from qonnx_models.scenes import scenes
from qonnx_runtime import QonnxError, quantize_onnx
from qonnx_runtime._stock import run_exposing
from qonnx_torch import PACT, export_quantized, quantize, validate_parity


def on_npu(proto, *inputs):
    plugin, name = pytest.importorskip("onnxruntime_qnn"), "QNNExecutionProvider"
    if name not in [device.ep_name for device in ort.get_ep_devices()]:
        ort.register_execution_provider_library(name, plugin.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        [device for device in ort.get_ep_devices() if device.ep_name == name][:1],
        {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"},
    )
    session = ort.InferenceSession(proto.SerializeToString(), options)
    names = [x.name for x in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))[0]


def decibels(actual, expected):
    return 20 * np.log10(np.linalg.norm(expected) / (np.linalg.norm(actual - expected) + 1e-30))


def layer_types(proto):
    """Of each layer's input and weight."""
    model = ir.from_proto(proto)
    types = (
        [x.producer().inputs[2].dtype.name for x in node.inputs[:2]]
        for node in model.graph
        if is_op(node, "Conv", "Gemm")
    )
    return [" ".join(each).lower() for each in types]


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 600}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    ids, mask = torch.randint(600, (16, 12)), torch.arange(12) < torch.randint(4, 12, (16, 1))

    class Encoder(nn.Module):
        def forward(self, ids, attention_mask):
            return self.bert(ids, attention_mask).last_hidden_state

    (encoder := Encoder()).bert = model
    return encoder, (ids, mask.long())


FLOAT_MODELS = {
    "resnet": lambda: (SmallResNet(), (images(16),)),
    "mobilenet": lambda: (mobilenet(), (torch.randn(16, 1, 8, 8),)),
    "detector": lambda: (AnchorFreeDetector(), (scenes(16, 0)[0],)),
    "bert": bert,
}


@pytest.mark.parametrize(("bits", "least"), [(8, 25), (16, 35)])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_a_quantized_model_loads_whole_and_stays_near_float(name, bits, least):
    model, inputs = FLOAT_MODELS[name]()
    qmodel = calibrated(model, *inputs, target="qnn", activation_bits=bits, min_sqnr=0)
    one = [x[:1] for x in inputs]
    result = export(qmodel, *one, target="qnn")
    assert decibels(on_npu(result.model, *one), eager(model, *one)) > least
    types = layer_types(result.model)
    assert types.count(f"uint{bits} int8") > len(types) / 2
    assert validate_parity(qmodel, result.model, tuple(x[1:2] for x in inputs)).ok


@pytest.mark.filterwarnings("ignore:The model has no quantizer", "ignore:Quantization has ruined")
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_so_does_a_quantized_file(name):
    model, inputs = FLOAT_MODELS[name]()
    floats, one = export(model.eval(), *inputs).model, [x[:1] for x in inputs]
    result = quantize_onnx(floats, [[x.numpy() for x in inputs]], target="qnn", verbose=False)
    assert decibels(on_npu(result.model, *one), eager(model, *one)) > 25


def test_weights_of_4_bits_are_stored_so():
    qmodel = calibrated(SmallResNet(), images(16), target="qnn", weight_bits=4)
    proto = export(qmodel, x := images(1), target="qnn").model
    assert layer_types(proto).count("uint8 int4") == 2
    assert decibels(on_npu(proto, x), eager(qmodel, x)) > 30


@pytest.mark.filterwarnings("ignore:.*bias rounding")
def test_a_budget_raises_tensors_to_16_bits_and_never_to_float():
    model, x = SmallResNet().eval(), images(32)
    x[:, 0] *= 300
    model.stem[0].weight.data[:, 0] *= 0
    rough, fine = (calibrated(model, x, target="qnn", min_sqnr=least) for least in (0, 35))
    files = [export(each, x[:4], target="qnn").model for each in (rough, fine)]
    assert [layer_types(proto)[0] for proto in files] == ["uint8 int8", "uint16 int8"]
    scores = [decibels(on_npu(proto, x[:4]), eager(model, x[:4])) for proto in files]
    assert scores[0] < 30 < scores[1]


@pytest.mark.parametrize("bits", [8, 16])
def test_a_dead_channel_stays_dead(bits):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)).eval(), images()
    model[0].weight.data[1] *= 1e-9
    model[0].bias.data[1] = 0
    qmodel = calibrated(model, x, target="qnn", activation_bits=bits)
    assert decibels(on_npu(export(qmodel, x, target="qnn").model, x), eager(model, x)) > 30


def test_a_bias_keeps_its_scale_behind_a_tensor_with_several_readers(monkeypatch):
    def forward(m, x):
        y = m.norm(m.first(x))
        return m.query(y) + m.key(y) + y.tanh()

    layers = {name: nn.Linear(64, 64) for name in ("first", "query", "key")}
    model, x = Lambda(forward, norm=nn.LayerNorm(64), **layers).eval(), torch.randn(1, 48, 64)
    model.query.bias.data *= 10
    qmodel = calibrated(model, x, target="qnn", activation_bits=16)
    assert decibels(on_npu(export(qmodel, x, target="qnn").model, x), eager(model, x)) > 40
    monkeypatch.setattr(qnn_forms, "_keep_apart", lambda _: None)
    with pytest.raises(QonnxError, match="gives other results than the file means"):
        export(qmodel, x, target="qnn")


def test_an_error_that_a_whole_channel_shares_passes_the_check():
    """A mean would take out an error that each pixel has by itself."""
    layers = (
        nn.Conv2d(3, 16, 1, bias=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(16, 8, 1, bias=False),
    )
    model, x = nn.Sequential(*layers).eval(), torch.randn(8, 3, 64, 64)
    qmodel, x = calibrated(model, x, target="qnn", activation_bits=16), x[:1]
    proto = export(qmodel, x, target="qnn").model
    assert decibels(on_npu(proto, x), eager(qmodel, x)) < 40, "the NPU no longer errs so"
    assert validate_parity(qmodel, proto, (x,)).ok


STEPS = {
    "instance norm": lambda: nn.InstanceNorm2d(8, affine=True),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "attention": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)
    ),
}


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_between_layers(name, bits):
    first = nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect")
    model, x = nn.Sequential(first, STEPS[name](), nn.Linear(12, 4)).eval(), images(16)
    qmodel, x = calibrated(model, x, target="qnn", activation_bits=bits), x[:1]
    assert decibels(on_npu(export(qmodel, x, target="qnn").model, x), eager(model, x)) > 28


def with_offset():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), PACT(4, 1.0, low=-0.3), nn.Conv2d(8, 4, 1))
    return calibrated(model, images(), target="qnn")


OWN_QUANTIZERS = {
    "research PACT": research_pact,
    "an offset": with_offset,
    "binary": binary_net,
    "eager QAT": lambda: prepared(
        stubbed(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)), images()
    ),
}


@pytest.mark.parametrize("name", OWN_QUANTIZERS)
def test_a_users_own_quantizers_load_whole(name):
    model, x = OWN_QUANTIZERS[name](), images()
    proto = export(model, x, target="qnn").model
    # Its fixed-point sums move about one code in fifty, and at 4 bits a step is large.
    assert decibels(on_npu(proto, x), eager(model, x)) > 20


def test_codes_of_few_bits_keep_both_their_bounds():
    model, x = research_pact(), 3 * images()
    model[1] = model[1][:3]
    expected, step = eager(model, x), 2 / 15
    steps = np.abs(on_npu(export(model, x, target="qnn").model, x) - expected) / step
    assert np.mean(expected == expected.max()) > 0.01
    assert steps.max() < 1.01
    assert np.mean(steps > 0.5) < 0.03


@pytest.mark.parametrize("name", ["detector", "bert"])
def test_no_input_takes_a_tensor_past_its_bounds(name):
    model, inputs = FLOAT_MODELS[name]()
    qmodel = calibrated(model, *inputs, target="qnn", min_sqnr=0)
    file = ir.from_proto(export(qmodel, *(x[:1] for x in inputs), target="qnn").model)
    bounds = Bounds(file.graph, file.opset_imports[""])
    values = [y for node in file.graph for y in node.outputs if y.dtype == ir.DataType.FLOAT]
    assert sum(np.isfinite(bounds.reached(y)).all() for y in values) > 0.9 * len(values)
    wild = [100 * torch.randn(x.shape) if x.is_floating_point() else x for x in inputs]
    feeds = {v.name: x[2:3].numpy() for v, x in zip(file.graph.inputs, wild, strict=True)}
    for value, array in run_exposing(file, feeds, values).items():
        low, high = bounds.reached(value)
        slack = 1e-4 * np.abs(array).max()
        assert low - slack <= array.min() <= array.max() <= high + slack, value.name


def then(step):
    model = Lambda(lambda m, x: step(m.layer(x)), layer=nn.Conv2d(3, 8, 3))
    return calibrated(model, images(), target="qnn")


def test_a_step_without_bounds_is_named():
    with pytest.raises(QonnxError, match="nothing bounds the result of the Div"):
        export(then(lambda y: y / y.mean()), images(1), target="qnn")


def test_bounds_that_are_too_wide_fail_the_check():
    with pytest.raises(QonnxError, match="16 bits are too few for the range"):
        export(then(lambda y: y / (y.abs().mean() + 1e-7)), images(1), target="qnn")


def test_what_it_cannot_have_is_refused():
    qmodel = calibrated(SmallResNet(), x := images(), target="qnn")
    with pytest.raises(QonnxError, match="needs fixed shapes"):
        export_quantized(qmodel, (x,), target="qnn", dynamic_shapes=({0: "batch"},))
    with pytest.raises(QonnxError, match="dynamic layer"):
        quantize(SmallResNet().eval(), [x], target="qnn", rules={"head": "dynamic"})
    partly = calibrated(SmallResNet(), x, target="qnn", rules={"head": "float"})
    with pytest.raises(QonnxError, match="its weight is in float"):
        export(partly, x, target="qnn")
