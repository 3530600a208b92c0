"""Models that draw noise, choose their own lengths, or carry a state from call to call."""

import numpy as np
import onnx
import pytest

from file_quantizing import assert_close, parsed, quantized
from helpers import run_stock
from qdq import noise
from qonnx_runtime import QonnxError
from qonnx_runtime._cli.main import main

VOICE = """g (float[t, 32] x, float spread) => (float[samples] audio)
<float zero = {0}, float one = {1}, float pace = {40}, int64 first = {0}, int64[1] flat = {-1}> {
    logs = MatMul (x, timing)
    durations = Exp (logs)
    frames = Ceil (durations)
    total = ReduceSum <keepdims = 0> (frames)
    samples = Mul (total, pace)
    time = Range (zero, samples, one)
    pitches = MatMul (x, tone)
    pitch = ReduceMean <keepdims = 0> (pitches)
    steady = Mul (time, zero)
    steps = Add (steady, pitch)
    phase = CumSum (steps, first)
    voiced = Sin (phase)
    breath = RandomNormalLike (voiced)
    scaled = Mul (breath, spread)
    audio = Add (voiced, scaled)
}"""


def voice():
    return parsed(VOICE, timing=noise(32, 4) / 24, tone=np.abs(noise(32, 4)) / 40)


def texts(spread):
    return [(np.abs(noise(60 + n, 32, seed=n)) / 2, np.float32(spread)) for n in range(6)]


def test_a_voice_is_measured_with_floats_noise_and_lengths_and_keeps_its_own():
    result = quantized(model := voice(), texts(0.5))
    assert result.is_accurate
    assert result.sqnr.keys() >= {"audio", "durations"}
    assert min(result.sqnr.values()) > 25
    assert [x.name for x in result.model.graph.input] == ["x", "spread"]
    assert [y.name for y in result.model.graph.output] == ["audio"]
    x, spread = texts(0.5)[0]
    (noisy,), (quiet,), (exact,) = (
        run_stock(m, x, np.asarray(s))
        for m, s in ((result.model, spread), (result.model, 0 * spread), (model, spread))
    )
    assert 0.4 < (noisy - quiet).std() < 0.6
    assert abs(len(noisy) / len(exact) - 1) < 0.03


def test_a_metric_gets_the_voice_as_it_is_saved():
    def seconds(session):
        return session.run(*texts(0.5)[0])[0].size / 22050

    assert quantized(voice(), texts(0.5), metric=seconds, max_drop=0.1).is_accurate


STREAM = """g (float[n, 16] x, float[n, 16] total_in, float[batch, past, 16] cache_in)
=> (float[n, 16] y, float[n, 16] total_out, float[batch, more, 16] cache_out)
<int64[1] axis = {1}> {
    total_out = Add (total_in, x)
    y = MatMul (total_out, w)
    row = Unsqueeze (y, axis)
    cache_out = Concat <axis = 1> (cache_in, row)
}"""


def test_calibration_sees_the_state_grow(tmp_path):
    model, sequences = parsed(STREAM, w=(16, 16)), np.abs(noise(2, 30, 1, 16))
    late = sequences[0, 0], sequences[0, 1:25].sum(0), noise(1, 3, 16)
    result = quantized(model, [list(steps) for steps in sequences], state={"*_out": "*_in"})
    assert "60 batches" in result.summary
    assert_close(result, model, *late)

    onnx.save(model, source := tmp_path / "float.onnx")
    (folder := tmp_path / "streams").mkdir()
    for index, steps in enumerate(sequences):
        np.savez(folder / f"{index}.npz", x=steps[:, 0])
    links = "--state", "total_out=total_in", "--state", "cache_out=cache_in"
    assert main(["quantize", str(source), str(folder), "-o", str(tmp_path / "q.onnx"), *links]) == 0
    np.testing.assert_array_equal(
        run_stock(onnx.load(tmp_path / "q.onnx"), *late)[0], run_stock(result.model, *late)[0]
    )


@pytest.mark.parametrize(
    ("batches", "state", "cause"),
    [
        ([[noise(1, 16)]], {"total": "total_in"}, "does not go from an output to an input"),
        ([[noise(1, 16)]], ["total_out"], "dict from outputs"),
        ([noise(1, 16)], {"*_out": "*_in"}, "each batch is one sequence"),
    ],
)
def test_a_wrong_state_is_refused(batches, state, cause):
    with pytest.raises(QonnxError, match=cause):
        quantized(parsed(STREAM, w=(16, 16)), batches, state=state)
