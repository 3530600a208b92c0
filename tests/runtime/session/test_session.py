import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from torch import nn

from helpers import calibrated, export, images, needs_tuned_kernels, run_stock
from qonnx_runtime import QonnxError, Session
from qonnx_torch import PACT, HardSigmoid, HardSwish

SUM = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    g (float[batch, 3] a, float[batch, 3] b) => (float[batch, 3] y) { y = Sub(a, b) }
""")
ONES = np.ones((2, 3), np.float32)


@pytest.fixture(scope="module")
def mixed():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), HardSwish(), nn.Conv2d(16, 16, 3), nn.Softmax(1), PACT(4, 0.3),
        nn.Conv2d(16, 8, 1), nn.Softmax(1), HardSigmoid(),
    )  # fmt: skip
    return export(calibrated(model, images()), images()).model


@needs_tuned_kernels
def test_kernels_really_run_and_change_no_bit(mixed, tmp_path):
    options, x = ort.SessionOptions(), images(3).numpy()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = Session(mixed, session_options=options)
    assert session.run(x)[0].tobytes() == run_stock(mixed, x)[0].tobytes()
    assert {"4": "PactCodes", "7": "HardSigmoid"}.items() < session.kernels.items()
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = {e["name"]: e["args"]["op_name"] for e in events if e["cat"] == "Node"}
    assert all(ran[f"{node}_kernel_time"] == kernel for node, kernel in session.kernels.items())
    assert {"IntegerBlockFromFloat", "IntegerConvToFloat"} <= set(ran.values())


def test_the_users_options_are_left_as_they_were_and_can_be_used_again(mixed):
    options = ort.SessionOptions()
    for _ in range(2):
        assert Session(
            mixed, threads=1, session_options=options, providers=["CPUExecutionProvider"]
        ).kernels
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert (options.optimized_model_filepath, options.intra_op_num_threads) == ("", 0)


def test_a_function_with_our_name_and_another_body_keeps_it():
    proto, x = export(HardSigmoid(), images()).model, images().numpy()
    six = next(n for n in proto.functions[0].node if n.attribute and n.attribute[0].f == 6)
    six.attribute[0].f = 5
    session = Session(proto)
    assert "HardSigmoid" not in session.kernels.values()
    np.testing.assert_array_equal(session.run(x)[0], np.clip(x + 3, 0, 5) / 5)


def test_sources_and_ways_to_pass_inputs(tmp_path):
    onnx.save(SUM, path := tmp_path / "m.onnx")
    for source in (path, str(path), path.read_bytes(), SUM):
        session, a = Session(source), 3 * ONES
        calls = [session.run(a, ONES), session.run(a, b=ONES), session.run({"b": ONES, "a": a})]
        calls += [session.run(a.astype(">f4"), np.asfortranarray(ONES))]
        assert all(result.tolist() == [[2, 2, 2]] * 2 for (result,) in calls)
    assert [(i.name, i.dtype, i.shape) for i in session.outputs] == [("y", "f4", ("batch", 3))]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([ONES], {}, "Expected 2 inputs.*'b' is missing"),
        ([ONES] * 3, {}, "Expected 2 inputs.*got 3"),
        ([ONES], {"c": ONES}, "named 'c'"),
        ([ONES] * 2, {"a": ONES}, "both by position and by name"),
        ([ONES, ONES.astype(float)], {}, r"b: float32\[batch, 3\], but got float64"),
        ([ONES, ONES[0]], {}, "Add the batch axis"),
        ([ONES, ONES.T], {}, r"got shape \[3, 2\]"),
        ([ONES, "text"], {}, "Pass a NumPy array"),
        ([ONES, np.ones((5, 3), np.float32)], {}, "equal in size"),
    ],
)
def test_bad_inputs(args, kwargs, message):
    with pytest.raises(QonnxError, match=message):
        Session(SUM).run(*args, **kwargs)


def test_bad_files(mixed, tmp_path):
    data, path = mixed.SerializeToString(), tmp_path / "m.onnx"
    for source in (path, tmp_path, None):
        with pytest.raises(QonnxError, match=r"Expected.*ONNX file"):
            Session(source)
    for contents in (b"", b"<html>", data[: len(data) // 2], data.replace(b"Softmax", b"Softmix")):
        path.write_bytes(contents)
        with pytest.raises(QonnxError, match="Expected"):
            Session(path)


@pytest.mark.parametrize(
    "options",
    [{"device": "tpu"}, {"threads": -1}, {"providers": ["Nope"]}, {"session_options": {}}],
)
def test_bad_options(options):
    with pytest.raises(QonnxError, match="Expected"):
        Session(SUM, **options)


def test_it_runs_without_importing_torch(mixed, tmp_path):
    onnx.save(mixed, tmp_path / "m.onnx")
    script = """if True:
        import sys, numpy, qonnx_runtime
        qonnx_runtime.Session("m.onnx").run(numpy.ones((1, 3, 12, 12), "f4"))
        assert not {"torch", "onnxscript"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_runtimes_requirements_are_the_projects_less_torch():
    root = Path(__file__).parents[3]
    whole, runtime = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (root, root / "runtime")
    )
    for_torch = ("torch", "onnxscript", "sympy")
    wanted = [line for line in whole["dependencies"] if not line.startswith(for_torch)]
    assert runtime["dependencies"] == wanted
    assert (root / "runtime" / "requirements.txt").read_text().split() == wanted
    assert runtime["version"] == whole["version"] + "+runtime"
