"""Plant faults at random layers. Each must fail, with the right layer first and the right cause."""

import copy
import itertools
import json
import random
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

from helpers import (
    SmallResNet,
    calibrated,
    constants,
    emulator,
    export,
    images,
    rounded,
    with_constant,
    without_the_check,
)
from qonnx_core.formats.reference_file import from_arrays
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.passes import lower_activations
from qonnx_models.mobilenet import Block
from qonnx_runtime._cli.arrays import read_arrays
from qonnx_runtime._parity.engine import judge
from qonnx_torch import validate_parity

pytestmark = pytest.mark.slow


def mobile():
    return nn.Sequential(nn.Conv2d(3, 8, 3), Block(8, 8, 1), Block(8, 16, 2)), images(16)


def mlp():
    layers = [(nn.Linear(48, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout()) for _ in range(5)]
    return nn.Sequential(*sum(layers, ()), nn.Linear(48, 9)), torch.randn(32, 48)


MODELS = {"resnet": lambda: (SmallResNet(), images(16)), "mobile": mobile, "mlp": mlp}


def built(name):
    random.seed(0)
    model, x = MODELS[name]()
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval(), x


@pytest.fixture(params=MODELS)
def case(request):
    return built(request.param)


def first(report):
    assert report.verdict == "fail"
    row = next(row for row in report.layers if not row.ok)
    assert row.remedy in " ".join(str(report).split())
    assert "unexplained" not in [row.cause for row in report.layers]
    return row.name, row.cause


def row_after(report, weight):
    names = [row.name for row in report.layers]
    return names[names.index(weight) + 1]


def with_record(model, x, folder):
    result = export(model, x, reference=folder / "reference.npz")
    return result, from_arrays(read_arrays(folder / "reference.npz"), "")


def one_code_off(codes):
    codes = codes.copy()
    codes.flat[random.randrange(codes.size)] ^= 1
    return codes


def test_changed_weights_scales_and_zero_points(case, tmp_path):
    result, record = with_record(calibrated(*case), case[1], tmp_path)
    rows, stored = {row.name: row.kind for row in result.parity.layers}, constants(result.model)
    faults = {
        ("weight", "codes"): (one_code_off, "changed weights"),
        ("weight", "scale"): (lambda s: s * 1.02, "changed scale or zero point"),
        ("activation", "step"): (lambda s: s * 1.02, "changed scale or zero point"),
        ("activation", "scale"): (lambda s: s * 0.98, "changed scale or zero point"),
        ("activation", "zero_point"): (lambda z: z ^ 1, "changed scale or zero point"),
    }
    for (kind, role), (change, cause) in faults.items():
        names = [name for name in rows if rows[name] == kind and f"{name}.{role}" in stored]
        for name in random.sample(names, 4):
            edited = with_constant(result.model, f"{name}.{role}", change)
            assert first(judge(edited, record)) == (name, cause)


def test_a_model_that_changed_after_export(case):
    model = calibrated(*case)
    proto = export(model, case[1]).model
    paths = [p for p, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    for path in random.sample(paths, 2):
        changed = copy.deepcopy(model)
        changed.get_submodule(path).weight.data[0] *= -1
        report = validate_parity(changed, proto, (case[1],))
        assert first(report) == (f"{path}.weight", "changed weights")


def test_training_mode(case):
    model = calibrated(*case)
    proto = export(model, case[1]).model
    kinds = nn.modules.batchnorm._BatchNorm, nn.Dropout
    for path in random.sample([p for p, m in model.named_modules() if isinstance(m, kinds)], 3):
        model.eval().get_submodule(path).train()
        assert first(validate_parity(model, proto, (case[1],))) == (path, "training mode")


def layers_with_norm(model):
    modules = [(p, m) for p, m in model.named_modules() if not list(m.children())]
    return [
        (path, norm)
        for (path, _), (_, norm) in itertools.pairwise(modules)
        if isinstance(norm, nn.modules.batchnorm._BatchNorm)
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bias_overflow(case, tmp_path, monkeypatch):
    for index in random.sample(range(len(layers_with_norm(case[0]))), 3):
        model = copy.deepcopy(case[0])
        path, norm = layers_with_norm(model)[index]
        norm.weight.data[1], norm.bias.data[1] = 1e-9, 0.6
        model = calibrated(model, case[1])
        result, record = with_record(model, case[1], tmp_path)
        with monkeypatch.context() as patch:
            without_the_check(patch)
            patch.setattr(IntegerWeight, "make_room_for", lambda *_: None)
            report = judge(export(model, case[1]).model, record)
        assert first(report) == (row_after(result.parity, f"{path}.weight"), "bias overflow")


def test_a_rewrite_by_the_optimizer(case, tmp_path, monkeypatch):
    """onnxruntime merges two quantizers in a row. Either may take the blame."""
    paths = [p for p, m in case[0].named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    for path in random.sample(paths[1:], 3):
        model = calibrated(*case)
        model.get_submodule(path).register_forward_pre_hook(
            lambda _, args: rounded(rounded(args[0].sin(), 0.011), 0.017)
        )
        _, record = with_record(model, case[1], tmp_path)
        with monkeypatch.context() as patch:
            without_the_check(patch)
            patch.setattr(lower_activations, "would_be_miscompiled", lambda node: False)
            name, cause = first(judge(export(model, case[1]).model, record))
        assert cause == "optimizer rewrite"
        assert name in (f"{path}.q", f"{path}.q_1")


VERIFY_EACH = """
import sys
from qonnx_runtime._cli.main import main
for path in sys.argv[1:]:
    main(["verify", "--json", path, path + ".npz"])
"""


def with_saturation(model, x, path):
    """Only this layer has pairs of weights that are too large for its inputs."""
    model = copy.deepcopy(model)
    weight = model.get_submodule(path).weight.data
    weight.copy_(weight.abs().max() * weight.sign())
    # Such narrow ranges ruin the model, and mixed precision would take them away.
    options = {"smoothing": False, "rounding": "nearest", "min_sqnr": 0}
    model = calibrated(model, x, ranges="percentile", percentile=80, **options)
    for name, tensor in model.named_buffers():
        if name.endswith(("_top", "_headroom")):
            tensor.fill_(1 if name.startswith(f"{path}.") and "headroom" in name else 255)
    return model


def test_saturation(tmp_path, monkeypatch):
    files, blamed = [], []
    for model, x in map(built, MODELS):
        paths = [
            path
            for path, module in model.named_modules()
            if isinstance(module, nn.Linear) or getattr(module, "groups", 0) == 1
            # A gate sees too few values to be sure of meeting two large ones.
            if "gate" not in path
        ]
        for path in random.sample(paths[:-1], 3):
            planted = with_saturation(model, x, path)
            files.append(file := tmp_path / f"{len(files)}.onnx")
            parity = export(planted, x[:4], reference=f"{file}.npz").parity
            blamed.append((row_after(parity, f"{path}.weight"), "int16 saturation"))
            with monkeypatch.context() as patch:
                without_the_check(patch)
                patch.setattr(IntegerWeight, "saturates", lambda *_: False)
                onnx.save(export(planted, x[:4]).model, file)
    command = [*emulator(), sys.executable, "-c", VERIFY_EACH, *files]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    reports = list(map(json.loads, printed.splitlines()))
    rows = [next(row for row in r["layers"] if row["verdict"] != "pass") for r in reports]
    assert [(row["name"], row["cause"]) for row in rows] == blamed
    assert all(report["verdict"] == "fail" and report["warnings"] for report in reports)
