"""Whatever onnxruntime runs is quantized, with data or without, and keeps its meaning."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from file_quantizing import assert_close, parsed, quantized
from helpers import all_operators, run_stock
from qdq import noise
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._cli.main import main
from qonnx_runtime._quantize import opsets

ONNX_DATA = Path(onnx.__file__).parent / "backend/test/data"


def between_convolutions(step, opset, **constants):
    body = f"a = Conv (x, u) b = {step} y = Conv (b, v)"
    text = f"g (float[n, 8, h, w] x) => (float[n, 8, p, q] y) {{ {body} }}"
    return parsed(text, opset, u=(8, 8, 3, 3), v=(8, 8, 1, 1), **constants)


def scales(*factors):
    return {"none": np.float32([]), "scales": np.float32(factors)}


KERAS = 'Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"%s> (a, none, scales)'
STEPS = {
    "Upsample": ("Upsample (a, scales)", 9, scales(1, 1, 1.5, 2)),
    "linear Upsample": ('Upsample <mode = "linear"> (a, scales)', 9, scales(1, 1, 2, 3)),
    "growing and shrinking": ("Resize (a, scales)", 10, scales(1, 1, 0.6, 1.7)),
    "old linear": ('Resize <mode = "linear"> (a, scales)', 10, scales(1, 1, 0.6, 2)),
    "TensorFlow": (KERAS % ', nearest_mode = "floor"', 11, scales(1, 1, 2, 3)),
    "TensorFlow's default": (KERAS % "", 12, scales(1, 1, 2, 0.75)),
    "old Softmax": ("Softmax <axis = 2> (a)", 11, {}),
    "old Clip": ("Clip <min = -1.0, max = 0.5> (a)", 9, {}),
    "old Pad": ('Pad <mode = "reflect", pads = [0, 0, 1, 2, 0, 0, 2, 1]> (a)', 10, {}),
    "old Slice": ("Slice <starts = [1], ends = [-2], axes = [3]> (a)", 9, {}),
    "dilated average": ("AveragePool <kernel_shape = [2, 2], dilations = [2, 3]> (a)", 19, {}),
    "dilated maximum": ("MaxPool <kernel_shape = [2, 2], dilations = [2, 1]> (a)", 22, {}),
    "Resize with axes": ("Resize <axes = [3, 2]> (a, none, scales)", 18, scales(2, 3)),
    "Pad with axes": (
        'Pad (a, pads, "", axes)',
        23,
        {"pads": np.array([1, 2]), "axes": np.array([-2])},
    ),
    "private norm": (
        "SimplifiedLayerNormalization <axis = 1> (a, g)",
        14,
        {"g": np.ones((8, 10, 12), "f")},
    ),
    "early norm": ("LayerNormalization (a, g)", 12, {"g": np.ones(12, "f")}),
    "fused": (
        'com.microsoft.FusedConv <activation = "Clip", activation_params = [0.0, 2.0]> (a, k)',
        13,
        {"k": (8, 8, 3, 3)},
    ),
}


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_its_meaning(name, has_data):
    step, opset, constants = STEPS[name]
    model = between_convolutions(step, opset, **constants)
    *batches, new = noise(5, 4, 8, 12, 14)
    result = quantized(model, batches if has_data else None, rounding="nearest")
    assert_close(result, model, new, error=0.15 if "Softmax" in name else 0.06)
    assert "FusedConv" not in all_operators(result.model)
    assert result.model.opset_import[0].version >= 21 or not has_data


def test_a_file_keeps_an_opset_whose_conversion_would_change_it(monkeypatch):
    monkeypatch.setattr(opsets, "_to_half_pixel", lambda node: node.attributes.clear())
    model = between_convolutions(*STEPS["TensorFlow"][:2], **scales(1, 1, 1.7, 0.6))
    *batches, new = noise(5, 4, 8, 12, 14)
    with pytest.warns(UserWarning, match="keeps its opset, since .* changes its results"):
        result = quantized(model, batches)
    assert result.model.opset_import[0].version == 11
    assert_close(result, model, new)


@pytest.mark.parametrize("mask", ["", ", mask"])
def test_fused_attention_runs_in_integers(mask):
    text = f"""g (float[b, t, 64] x, int32[b, t] mask) => (float[b, t, 64] y)
    {{ y = com.microsoft.Attention <num_heads = 4, unidirectional = 1> (x, w, bias{mask}) }}"""
    model = parsed(text, w=noise(64, 192) / 16, bias=noise(192) / 9)
    mask = np.int32(np.arange(20) < [[20], [11]])
    *batches, new = ((x / 2, mask) for x in noise(6, 2, 20, 64))
    assert_close(result := quantized(model, batches), model, *new)
    assert any("Linear" in kernel for kernel in Session(result.model).kernels.values())


def test_attention_with_a_cache_gets_integer_weights():
    text = """g (float[1, t, 128] x, float[2, 1, 4, p, 32] past)
    => (float[1, t, 128] y, float[2, 1, 4, q, 32] present)
    { y, present = com.microsoft.Attention <num_heads = 4> (x, w, bias, "", past) }"""
    model = parsed(text, w=noise(128, 384) / 32, bias=noise(384) / 9)
    result = quantized(model)
    assert result.size < 0.3
    assert_close(result, model, noise(1, 3, 128), noise(2, 1, 4, 5, 32))


MERGED = """g (int64[b, t] ids, bool[1] is_step) => (float[b, t, 600] logits) {
    logits = If (is_step) <then_branch = step () => (float[b, t, 600] y) { %s },
                           else_branch = prompt () => (float[b, t, 600] y) { %s }>
}"""
BODY = """x = Gather (table, ids) mixed = MatMul (x, mix) hidden = %s (mixed)
head = Transpose <perm = [1, 0]> (table) y = MatMul (hidden, head)"""


@pytest.mark.parametrize("has_data", [True, False])
def test_a_merged_decoder_keeps_its_tied_weight_once_and_runs_on_our_kernels(has_data):
    model = parsed(MERGED % (BODY % "Tanh", BODY % "Relu"), 14, table=(600, 96), mix=(96, 96))
    ids = np.random.default_rng(0).integers(600, size=(6, 2, 9))
    calls = [(x, np.array([i % 2 == 0])) for i, x in enumerate(ids)]
    result = quantized(model, calls[:4] if has_data else None)
    assert result.size < 0.36
    session = Session(result.model)
    assert sum("Linear" in kernel for kernel in session.kernels.values()) == 4
    for call in calls[4:]:
        assert_close(result, model, *call)
        np.testing.assert_array_equal(session.run(*call)[0], run_stock(result.model, *call)[0])


def test_a_layer_in_a_scan_between_calibrated_ones():
    text = """g (float[t, 1, 32] x) => (float[t, 1, 32] y) {
        a = MatMul (x, u)
        last, states = Scan <num_scan_inputs = 1, body = step (float[1, 32] h, float[1, 32] e)
            => (float[1, 32] next, float[1, 32] copy)
            { m = MatMul (h, r) s = Add (m, e) next = Tanh (s) copy = Identity (next) }> (start, a)
        y = MatMul (states, v)
    }"""
    model = parsed(text, u=(32, 32), r=noise(32, 32) / 20, v=(32, 32), start=np.zeros((1, 32), "f"))
    *batches, new = noise(6, 30, 1, 32) / 2
    assert_close(result := quantized(model, batches), model, new)
    assert "3 layers" in result.summary


@pytest.mark.parametrize("has_data", [True, False])
def test_an_lstm_runs_in_integers_unless_a_rule_says_otherwise(has_data):
    text = """g (float[t, b, 64] x) => (float[t, 2, b, 8] y) {
        a = MatMul (x, u)
        states = LSTM <hidden_size = 64, direction = "bidirectional"> (a, w, r)
        y = MatMul (states, v)
    }"""
    weights = {name: noise(2, 256, 64, seed=i) / 16 for i, name in enumerate("wr")}
    model = parsed(text, u=(64, 64), v=(64, 8), **weights)
    *batches, new = noise(6, 25, 2, 64) / 2
    for rules in (None, {"LSTM": "weight_only"}):
        result = quantized(model, batches if has_data else None, rules=rules)
        assert ("DynamicQuantizeLSTM" in all_operators(result.model)) == (rules is None)
        assert_close(result, model, new)


@pytest.mark.parametrize(
    ("size", "stride", "pads"), [(8, 4, [2, 2]), (5, 3, [0, 1]), (2, 3, [0, 0])]
)
def test_a_vocoders_upsampling_runs_in_integers(size, stride, pads):
    text = f"""g (float[n, 16, t] x) => (float[n, 8, s] y)
    {{ y = ConvTranspose <strides = [{stride}], pads = {pads}> (x, w, bias) }}"""
    model = parsed(text, w=(16, 8, size), bias=noise(8))
    result = quantized(model, list(noise(4, 2, 16, 30)))
    assert "ConvTranspose" not in all_operators(result.model)
    assert_close(result, model, noise(3, 16, 11, seed=1))


def test_the_command_needs_no_data(tmp_path, capsys):
    model = between_convolutions("Conv <group = 8> (a, k)", 13, k=(8, 1, 3, 3))
    onnx.save(model, source := tmp_path / "float.onnx")
    path = tmp_path / "int8.onnx"
    assert main(["quantize", str(source), "-o", str(path)]) == 0
    assert "not measured" in capsys.readouterr().out
    assert list(Session(path).kernels.values()) == ["DynamicConv"] * 2
    x = noise(2, 8, 20, 9)
    np.testing.assert_array_equal(Session(path).run(x)[0], run_stock(onnx.load(path), x)[0])
    assert main(["quantize", str(source), "-o", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["is_accurate"] is None
    with pytest.raises(QonnxError, match="budget needs calibration data"):
        quantized(model, min_sqnr=20)


@pytest.mark.parametrize(("axis", "is_flattened"), [(1, True), (2, False)])
def test_an_old_softmax_is_flattened_only_where_that_matters(axis, is_flattened):
    text = f"""g (float[n, t, 40] x) => (float[n, t, 16] y)
    {{ scores = MatMul (x, w) y = Softmax <axis = {axis}> (scores) }}"""
    result = quantized(model := parsed(text, 11, w=(40, 16)))
    assert ("Flatten" in all_operators(result.model)) == is_flattened
    assert_close(result, model, noise(2, 3, 40))


def test_without_data_inputs_that_cannot_be_guessed_are_no_obstacle():
    text = """g (float[n, k] x, int64[2] shape) => (float[a, b] y)
    { rows = Reshape (x, shape) y = MatMul (rows, w) }"""
    result = quantized(model := parsed(text, 12, w=(40, 16)))
    assert np.isnan(result.speedup)
    assert_close(result, model, noise(2, 100), np.array([5, 40]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v1"])
def test_onnxs_own_networks_at_opset_9(name):
    """Their weights are made by ConstantOfShape."""
    result = quantized(model := onnx.load(ONNX_DATA / f"light/light_{name}.onnx"))
    assert "ConvInteger" in all_operators(result.model)
    assert_close(result, model, noise(1, 3, 224, 224))


def test_onnxs_own_small_files_are_refused_with_their_true_cause():
    paths = sorted(ONNX_DATA.glob("simple/*/model.onnx"))
    assert paths
    for path in paths:
        with pytest.raises(QonnxError, match=r"nothing to quantize|onnxruntime .* cannot load"):
            quantized(path)


def test_a_drawn_file(drawn_seed):
    random = np.random.default_rng(drawn_seed)
    opset = int(random.integers(9, 24))
    steps = [
        *("Relu (#)", "Tanh (#)", "LeakyRelu (#)", "Elu (#)", "Add (#, #)", "Softplus (#)"),
        *("Conv <pads = [1, 1, 1, 1]> (#, k)", "Conv <group = 8> (#, d)", "PRelu (#, slope)"),
        *("MaxPool <kernel_shape = [2, 2]> (#)", "AveragePool <kernel_shape = [2, 1]> (#)"),
        *("InstanceNormalization (#, gain, gain)", "Transpose <perm = [0, 1, 3, 2]> (#)"),
        *("ConvTranspose <strides = [2, 2]> (#, k)", "LRN <size = 3> (#)", "Dropout (#)"),
    ]
    chosen = random.choice(steps, 4)
    text = " ".join(f"t{i + 1} = {step.replace('#', f't{i}')}" for i, step in enumerate(chosen))
    gain = np.float32(random.uniform(0.5, 1.5, 8))
    constants = {"k": (8, 8, 3, 3), "d": (8, 1, 2, 2), "gain": gain, "slope": gain.reshape(8, 1, 1)}
    model = between_convolutions(f"Identity (a) t0 = Identity (b) {text}", opset, **constants)
    model.graph.node[-1].input[0] = "t4"
    *batches, new = noise(5, 4, 8, 12, 14)
    assert_close(quantized(model, batches if drawn_seed % 2 else None), model, new, error=0.12)
