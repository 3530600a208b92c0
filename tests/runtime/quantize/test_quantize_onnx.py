"""Float files become integer ones that stock onnxruntime runs close to float."""

import json
import tracemalloc

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from float_files import (
    FloatGraph,
    channels_last_net,
    encoder,
    in_float16,
    paddle_net,
    with_a_branch,
)
from helpers import optimized_operators, run_as_written, run_stock
from qdq import mobile_net, noise
from qonnx_runtime import QonnxError, Rule, quantize_onnx
from qonnx_runtime._cli.main import main


def quantized(model, batches, *args, **options):
    return quantize_onnx(model, batches, *args, verbose=False, **options)


def photos(count=4, seed=0):
    return [noise(4, 3, 12 + 2 * n, 16, seed=seed + n) for n in range(count)]


def tokens(seed, length=40):
    return np.random.default_rng(seed).integers(2000, size=(8, length))


def sqnr(proto, original, x, run=run_stock):
    (actual,), (expected,) = run(proto, x), run_stock(original, x)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(float), expected.astype(float)
    return 10 * np.log10((expected**2).sum() / ((actual - expected) ** 2).sum())


def interface(proto):
    session = ort.InferenceSession(proto.SerializeToString())
    return [(side.name, side.type) for side in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize(
    ("function", "is_flat"),
    [
        (FloatGraph.hard_swish, True),
        (lambda g, x: g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 2**0.5)), 1)), True),
        (lambda g, x: g.op("HardSigmoid", x, alpha=0.4), True),
        (lambda g, x: g.op("HardSigmoid", x, alpha=0.001), False),
        (lambda g, x: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, -1))), False),
    ],
)
def test_a_range_ends_where_the_next_function_turns_flat_and_no_sooner(function, is_flat):
    g = FloatGraph()
    bias = np.float32([-400, *[0] * 7])
    x = function(g, g.op("Conv", g.input("n", 3, "h", "w"), g.weight(8, 3, 1, 1), bias))
    model = g.at_opset(17, g.op("Conv", x, g.weight(4, 8, 1, 1)))
    result = quantized(model, photos(), min_sqnr=0, rounding="nearest")
    assert sqnr(result.model, model, photos(1, seed=9)[0]) > (25 if is_flat else 30)


def test_a_paddle_file_runs_in_integers_and_keeps_its_names_and_metadata():
    model = paddle_net()
    result = quantized(model, photos())
    kernels = optimized_operators(result.model)
    assert (kernels["QLinearConv"], kernels["QGemm"]) == (4, 1)
    assert not kernels.keys() & {"Conv", "Gemm", "MatMul", "BatchNormalization"}
    assert interface(result.model) == interface(model)
    assert {p.key: p.value for p in result.model.metadata_props}["character"] == "abc"
    unseen = sqnr(result.model, model, noise(7, 3, 17, 13, seed=9))
    assert unseen > 28
    assert [*result.sqnr.values()] == [pytest.approx(unseen, abs=6)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_channels_last(dtype):
    model = channels_last_net() if dtype == np.float32 else in_float16(channels_last_net())
    proto = quantized(model, [noise(8, 12, 12, 3).astype(dtype)]).model
    kernels = optimized_operators(proto)
    assert (kernels["QLinearConv"], kernels["ConvInteger"], kernels["Conv"]) == (2, 1, 0)
    assert interface(proto) == interface(model)
    assert sqnr(proto, model, noise(2, 9, 15, 3, seed=1).astype(dtype)) > 25


@pytest.mark.parametrize(
    ("rules", "size", "least"),
    [
        (None, 0.3, 30),
        ({"MatMul": "dynamic"}, 0.3, 30),
        ({"*": Rule(weight_bits=4, group_size=32)}, 0.2, 17),
    ],
)
def test_a_text_encoder_with_external_data(rules, size, least, tmp_path):
    onnx.save(encoder(), path := tmp_path / "float.onnx", save_as_external_data=True)
    result = quantized(path, map(tokens, range(4)), rules=rules)
    stored = sum(len(tensor.raw_data) for tensor in result.model.graph.initializer)
    assert stored < size * encoder().ByteSize()
    assert result.size == pytest.approx(result.model.ByteSize() / encoder().ByteSize(), rel=0.02)
    assert sqnr(result.model, encoder(), tokens(9, length=7)) > least
    kernels = optimized_operators(result.model)
    products = ("MatMulIntegerToFloat", "MatMulInteger", "DynamicQuantizeMatMul", "MatMulNBits")
    assert sum(kernels[name] for name in products) == 2


def test_branches_and_private_operators_stay():
    model = with_a_branch()
    result = quantized(model, [noise(256, 16)], rounding="gptq")
    assert {"If", "Gelu", "QuantizeLinear"} <= {node.op_type for node in result.model.graph.node}
    assert sqnr(result.model, model, noise(50, 16, seed=1)) > 22


def test_recurrent_and_transposed_weights_are_stored_in_bytes():
    g = FloatGraph()
    x = g.op("ConvTranspose", g.input("t", 128, 1), g.weight(128, 256, 2), strides=[2])
    weights = g.weight(2, 512, 256, fan_in=256), g.weight(2, 512, 128, fan_in=256)
    x = g.op("Transpose", x, perm=[0, 2, 1])
    model = g.at_opset(14, g.op("LSTM", x, *weights, hidden_size=128, direction="bidirectional"))
    result = quantized(model, [noise(9, 128, 1)], rules={"*": "weight_only"})
    assert result.size < 0.28
    assert sqnr(result.model, model, noise(20, 128, 1, seed=1)) > 30


def test_gptq_beats_rounding_to_nearest_at_4_bits():
    model, rules = channels_last_net(), {"Conv": Rule(weight_bits=4)}
    smooth = [noise(8, 14, 14, 3, seed=n).cumsum(1).cumsum(2) / 9 for n in range(5)]
    gptq, nearest = (
        sqnr(quantized(model, smooth[1:], rules=rules, rounding=name).model, model, smooth[0])
        for name in ("auto", "nearest")
    )
    assert gptq > nearest + 3


@pytest.mark.filterwarnings("ignore:Quantization has ruined")
def test_outlier_channels_are_equalized_into_the_weights():
    g, gains = FloatGraph(), np.float32([100, *[1] * 15])
    x = g.op("Conv", g.input("n", 3, "h", "w"), g.weight(16, 3, 3, 3) * gains[:, None, None, None])
    y = g.op("Conv", g.op("Relu", x), g.weight(8, 16, 3, 3) / gains[:, None, None])
    model = g.at_opset(13, y)
    proto, plain = (quantized(model, photos(), smoothing=is_on).model for is_on in (True, False))
    assert "Mul" not in optimized_operators(proto)
    (x,) = photos(1, seed=9)
    assert sqnr(proto, model, x) > sqnr(plain, model, x) + 10


@pytest.mark.parametrize("target", ["tensorrt", "openvino", "cuda"])
def test_other_targets(target, tmp_path):
    proto = quantized(paddle_net(), photos(), path := tmp_path / "q.onnx", target=target).model
    assert main(["inspect", str(path), "--target", target]) == 0
    # A file for a GPU uses all 8 bits, and onnxruntime's kernels saturate on it without VNNI.
    assert sqnr(proto, paddle_net(), photos(1, seed=9)[0], run_as_written) > 25


def test_a_budget_is_met_and_its_rules_can_be_reused():
    model, data = channels_last_net(), [noise(8, 12, 12, 3)]
    (plain,) = quantized(model, data).sqnr.values()
    result = quantized(model, data, min_sqnr=plain + 3)
    assert sqnr(result.model, model, data[0]) >= plain + 2.9
    assert quantized(model, data, rules=result.rules).model == result.model


def test_a_budget_that_no_file_meets():
    with pytest.warns(UserWarning, match="misses min_sqnr=90"):
        result = quantized(channels_last_net(), [noise(8, 12, 12, 3)], min_sqnr=90)
    assert not result.is_accurate


def test_a_metric_gets_sessions():
    model, x = channels_last_net(), noise(8, 12, 12, 3)
    (expected,) = run_stock(model, x)

    def metric(session):
        return -np.abs(session.run(x)[0] - expected).mean()

    loose = np.abs(run_stock(quantized(model, [x]).model, x)[0] - expected).mean()
    proto = quantized(model, [x], metric=metric, max_drop=0.7 * loose).model
    assert np.abs(run_stock(proto, x)[0] - expected).mean() <= 0.7 * loose


def save_each(folder, x):
    folder.mkdir()
    for index, part in enumerate(np.split(x, 2)):
        (np.save if index else np.savez)(folder / f"{index}", part)
    (folder / "._0.npz").write_bytes(b"resource fork")


FILES = {
    "x.npy": np.save,
    "x.npz": lambda path, x: np.savez_compressed(path, v0=x),
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "big_endian.npy": lambda path, x: np.save(path, x.astype(">f4")),
    "stacked.npy": lambda path, x: np.save(path, x.reshape(2, 8, *x.shape[1:])),
    "float64.npy": lambda path, x: np.save(path, x.astype(float)),
    "folder": save_each,
}


@pytest.mark.filterwarnings("ignore:Converted the input")
def test_each_way_to_save_the_data_gives_the_same_file(tmp_path):
    x = noise(16, 8, 8, 3)
    expected = quantized(channels_last_net(), np.split(x, 2)).model
    for name, save in FILES.items():
        save(tmp_path / name, x)
        assert quantized(channels_last_net(), tmp_path / name).model == expected, name


def test_memory_does_not_grow_with_the_data(tmp_path):
    g, peaks = FloatGraph(), []
    model = g.at_opset(13, g.linear(g.input("n", 4096), 4096, 4))
    # The same values each time: the search for a range takes room for each histogram bin in use.
    x = noise(512, 4096)
    for rows in (512, 2048):
        np.savez(path := tmp_path / "x.npz", np.tile(x, (rows // len(x), 1)))
        tracemalloc.start()
        assert f"on {rows // 8} batches" in quantized(model, path, rounding="nearest").summary
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("model", "batches", "options", "message"),
    [
        (mobile_net, photos(1), {}, "quantized already"),
        (paddle_net, [], {}, "batches is empty"),
        (paddle_net, 7, {}, "Expected batches"),
        (paddle_net, [noise(2, 4, 8, 8)], {}, r"Batch 0.*shape \[2, 4, 8, 8\]"),
        (paddle_net, [*photos(1), np.nan * photos(1)[0]], {}, "batch 1.*NaN"),
        (paddle_net, photos(1), {"rules": {"head": "float"}}, "matches no node"),
        (paddle_net, photos(1), {"rules": {"*": "float"}}, "nothing to quantize"),
    ],
)
def test_refusals(model, batches, options, message, tmp_path):
    (path := tmp_path / "q.onnx").write_bytes(b"old")
    with pytest.raises(QonnxError, match=message):
        quantized(model(), batches, path, **options)
    assert path.read_bytes() == b"old"


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(paddle_net(), "float.onnx")
    np.savez("x.npz", photos(1)[0])
    words = ["quantize", "float.onnx", "x.npz", "-o", "q.onnx"]
    assert main([*words, "--rule", "MatMul=float", "--min-sqnr", "25", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert min(data["sqnr"].values()) >= 25
    assert "QGemm" not in optimized_operators(onnx.load("q.onnx"))
    for check in (["verify", "q.onnx", "x.npz"], ["inspect", "q.onnx"]):
        assert main(check) == 0
    assert main(["compare", "float.onnx", "q.onnx", "--inputs", "x.npz"]) == 0

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "cut.npz").write_bytes(before[tmp_path / "x.npz"][:999])
    capsys.readouterr()
    for bad in (
        [*words, "--rule", "Conv=bits:4"],
        [*words[:-1], "float.onnx"],
        [*words[:2], "cut.npz", *words[3:]],
        [*words[:2], "missing", *words[3:]],
        ["quantize", "q.onnx", "x.npz", "-o", "again.onnx"],
    ):
        assert main(bad) == 2
        said = capsys.readouterr().err
        assert said.count("\n") == 1
        assert "fault of ours" not in said
    assert all(path.read_bytes() == contents for path, contents in before.items())
