"""Files for OpenVINO, judged by OpenVINO."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import openvino
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from drawn_chains import drawn_chain
from helpers import Lambda, calibrated, eager, export, run_as_written
from qonnx_core.targets import openvino_forms
from qonnx_core.targets.registry import TARGETS
from qonnx_runtime import QonnxError, quantize_onnx
from qonnx_runtime._cli.main import main
from qonnx_runtime._parity.providers import working_provider
from qonnx_torch import Rule, validate_parity

# As docs/targets.md gives them.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def in_openvino(proto, x):
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(proto.SerializeToString()), "CPU", SETTINGS)
    return compiled(x.numpy())[0]


def assert_right_in_openvino(proto, model, qmodel, x):
    """A rounding that it skips moves some later codes by a whole step. That has up to about three
    times the energy of the rounding itself, at each quantizer. A wrong form has hundreds of times.
    """
    actual, expected = in_openvino(proto, x), eager(qmodel, x)
    assert actual.shape == expected.shape
    rounding = np.linalg.norm(expected - eager(model, x))
    assert np.linalg.norm(actual - expected) <= 3 * rounding + 1e-5 * np.linalg.norm(expected)


@pytest.mark.every_case
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_drawn_model(drawn_seed, monkeypatch):
    # In PyTorch, oneDNN crashes on some grouped, padded convolutions of a very narrow image.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, x, options = drawn_chain(drawn_seed)
    qmodel = calibrated(model, x, target="openvino", **options)
    # OpenVINO has other passes and kernels for fixed sizes.
    shapes = None if drawn_seed % 3 == 0 else {}
    try:
        result = export(qmodel, x, target="openvino", dynamic_shapes=shapes)
    except QonnxError as error:
        if "weight_bits=7" not in str(error) or options["rules"] != {nn.Linear: "weight_only"}:
            raise
        rules = {nn.Linear: Rule(mode="weight_only", weight_bits=7)}
        qmodel = calibrated(model, x, target="openvino", **options | {"rules": rules})
        result = export(qmodel, x, target="openvino", dynamic_shapes=shapes)
    # Calibration has fitted the first inputs, so these are others from the same range.
    assert_right_in_openvino(result.model, model, qmodel, x.flip(1, -1))


def after_signed_codes(*steps, axes=2):
    conv = getattr(nn, f"Conv{axes}d")
    model = nn.Sequential(conv(8, 8, 3), *steps, conv(8, 8, 1)).eval()
    return model, torch.randn(4, 8, *[12 if axes < 3 else 6] * axes)


def in_groups(bits):
    rules = {"*": Rule(mode="weight_only", weight_bits=bits, group_size=32)}
    return nn.Sequential(nn.Linear(80, 16)), torch.randn(8, 80), rules


def scaled_features():
    factors = 0.5 + torch.rand(200)
    steps = nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), Lambda(lambda _, x: x * factors)
    return nn.Sequential(nn.Conv2d(8, 8, 3), *steps, nn.Linear(200, 16)), torch.randn(4, 8, 12, 12)


FORMS = {
    "scaled features": scaled_features,
    "scaled channels": lambda: drawn_chain(887)[:2],
    "padded average": lambda: after_signed_codes(nn.SiLU(), nn.AvgPool2d(3, 1, 1)),
    "ceil_mode": lambda: after_signed_codes(nn.ReLU(), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "pad on one axis": lambda: after_signed_codes(nn.Conv1d(8, 8, 1, 2, 2), axes=1),
    "pad with a number": lambda: after_signed_codes(nn.ReLU(), nn.ConstantPad2d((0, 1, 0, 0), 0.5)),
    "circular": lambda: after_signed_codes(Lambda(lambda _, x: F.pad(x, (2, 1, 0, 3), "circular"))),
    "padded 1x1": lambda: after_signed_codes(nn.Conv2d(8, 8, 1, 2, 1)),
    "grouped 3-d": lambda: after_signed_codes(
        nn.SiLU(), nn.Conv3d(8, 6, 3, 1, 1, groups=2), nn.Conv3d(6, 8, 1), axes=3
    ),
    "global maximum": lambda: after_signed_codes(nn.PReLU(), nn.ELU(), nn.AdaptiveMaxPool2d(1)),
    "short group of 4 bits": lambda: in_groups(4),
    "short group of 8 bits": lambda: in_groups(8),
}


def quantized_form(name):
    model, x, *rules = FORMS[name]()
    return model, calibrated(model, x, target="openvino", rules=rules[0] if rules else None), x


@pytest.mark.every_case
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("shapes", [None, {}], ids=["dynamic", "fixed"])
def test_forms_that_it_would_get_wrong(name, shapes):
    model, qmodel, x = quantized_form(name)
    result = export(qmodel, x, target="openvino", dynamic_shapes=shapes)
    assert_right_in_openvino(result.model, model, qmodel, x)
    assert "in OpenVINO 20" in result.summary


def test_a_float_file_with_automatic_padding():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[n, 8, 9, 9] x) => (float[n, 8, 5, 5] y) {
            a = Conv<auto_pad = "SAME_UPPER">(x, w)
            b = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 3], strides = [2, 2],
                count_include_pad = 1>(a)
            y = Conv<pads = [1, 1, 1, 1]>(b, w)
        }""")
    proto.graph.initializer.append(
        onnx.numpy_helper.from_array(torch.randn(8, 8, 3, 3).numpy(), "w")
    )
    x = torch.randn(16, 8, 9, 9)
    result = quantize_onnx(proto, x.numpy(), target="openvino", verbose=False)
    expected = run_as_written(proto, x)[0]
    assert np.linalg.norm(in_openvino(result.model, x) - expected) < 0.05 * np.linalg.norm(expected)
    assert "in OpenVINO 20" in result.summary


@pytest.fixture
def unknown_faults(monkeypatch):
    """As if a release of OpenVINO had faults that our forms and rules do not know."""
    monkeypatch.setattr(openvino_forms, "adapt", lambda _: None)
    monkeypatch.setattr(openvino_forms, "refused_forms", lambda _: iter(()))


def hide_openvino(patch):
    patch.setitem(sys.modules, "openvino", None)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("padded average", "gives other results.*first in '2.avg_pool2d"),
        ("padded 1x1", "gives other results.*first in '1."),
        ("circular", "cannot load the file.*wrap"),
    ],
)
def test_each_check_runs_the_file_there(name, message, unknown_faults, tmp_path, capsys):
    _, qmodel, x = quantized_form(name)
    path, reference = str(tmp_path / "m.onnx"), str(tmp_path / "m.npz")
    with pytest.raises(QonnxError, match=message) as refusal:
        export(qmodel, x, f=path, target="openvino")
    assert len(str(refusal.value)) < 700
    assert not list(tmp_path.iterdir())

    commands = ["verify", path, reference], ["inspect", path, "--target", "openvino"]
    with pytest.MonkeyPatch.context() as patch:
        hide_openvino(patch)
        summary = export(qmodel, x, f=path, reference=reference, target="openvino").summary
        assert [main(command) for command in commands] == [0, 0]
    assert (summary + capsys.readouterr().out).count("Only our rules for openvino") == 3
    assert [main(command) for command in commands] == [1, 1]
    assert not validate_parity(qmodel, path, (x,)).ok


def test_a_float_layer_is_the_remedy_for_a_wrong_result(unknown_faults):
    model, x = FORMS["padded average"]()
    with pytest.raises(QonnxError, match='the rule "float"'):
        export(calibrated(model, x, target="openvino"), x, target="openvino", dynamic_shapes={})
    qmodel = calibrated(model, x, target="openvino", rules={"3": "float"})
    proto = export(qmodel, x, target="openvino", dynamic_shapes={}).model
    assert_right_in_openvino(proto, model, qmodel, x)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: after_signed_codes(nn.Hardswish()), "calls the function"),
        (FORMS["padded average"], "zero point"),
        (FORMS["circular"], "wrap"),
        (FORMS["padded 1x1"], "stride"),
        (FORMS["short group of 4 bits"], "block is short"),
    ],
)
def test_the_rules_know_a_file_for_another_target(build, reason, tmp_path, monkeypatch, capsys):
    hide_openvino(monkeypatch)
    (model, x, *rules), path = build(), str(tmp_path / "m.onnx")
    qmodel = calibrated(model, x, rules=rules[0] if rules else None, activation_bits=8)
    export(qmodel, x, f=path)
    assert main(["inspect", path, "--target", "openvino", "--json"]) == 1
    assert reason in str(json.loads(capsys.readouterr().out)["violations"])


def test_importing_it_sends_no_telemetry(tmp_path):
    """A stand-in for the package notes what the real one would see."""
    name = "OPENVINO_TELEMETRY_OPTOUT"
    (tmp_path / "openvino.py").write_text(
        f"import os\nprint(os.getenv('{name}'))\nget_version = str"
    )
    script = (
        "import os; from qonnx_core.targets.registry import TARGETS\n"
        f"TARGETS['openvino'].installed_runtime(); print(os.getenv('{name}'))"
    )
    environment = {key: value for key, value in os.environ.items() if key != name}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.split() == [b"1", b"None"]


def test_a_target_that_is_a_provider_of_onnxruntime(monkeypatch):
    """The CPU's provider stands in for CUDA's."""
    model, x = after_signed_codes(nn.ReLU())
    qmodel = calibrated(model, x)
    if working_provider("CUDAExecutionProvider") is None:
        assert "Only our rules for cuda" in export(qmodel, x, target="cuda").summary
    monkeypatch.setattr(TARGETS["cuda"], "provider", "CPUExecutionProvider")
    with pytest.warns(UserWarning, match="Duplicate provider"):
        assert "in the CPUExecutionProvider" in export(qmodel, x, target="cuda").summary
