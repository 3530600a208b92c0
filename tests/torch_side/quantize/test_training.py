"""Training a model from `quantize`, and saving it on the way."""

import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import helpers
from helpers import SmallResNet, calibrated, export, images, integer_weights, relative_error
from qonnx_runtime import QonnxError
from qonnx_torch import (
    PACT,
    Rule,
    calibrate,
    export_quantized,
    freeze,
    in_float,
    load_quantized,
    parameter_groups,
)
from qonnx_torch._quantize.training.weights import quantize_weight


def low_bit(x=None):
    x = images(16) if x is None else x
    return calibrated(SmallResNet(), x, weight_bits=2, activation_bits=3)


def steps(model, optimizer, x, count=3):
    for _ in range(count):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), torch.arange(len(x)) % 5).backward()
        optimizer.step()


def adam(model):
    return torch.optim.AdamW(parameter_groups(model, weight_decay=0.01, clip_decay=0.1), 0.01)


def ranges(model):
    return torch.cat([v for k, v in model.state_dict().items() if k.endswith("_range")])


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("draw", [torch.randn, lambda *s: torch.rand(*s) - 0.5])
def test_low_bit_weights_come_near_the_least_error(bits, draw):
    weight = draw(1, 20_000)
    clips = torch.linspace(0.1, 1, 91) * weight.abs().max()
    best = min(relative_error(PACT(bits, c, True, step=2)(weight), weight) for c in clips)
    assert relative_error(quantize_weight(weight, bits), weight) < 1.1 * best


def test_the_clips_get_their_own_group_and_decay():
    model = nn.Sequential(low_bit(), PACT())
    own, clips = parameter_groups(model, weight_decay=0.5, clip_decay=0.25)
    assert (own["weight_decay"], clips["weight_decay"], len(clips["params"])) == (0.5, 0.25, 3)
    assert len(own["params"]) == len(list(SmallResNet().parameters()))


def test_batch_norm_in_training_matches_what_export_folds():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1.0))
    model[1].weight.data = torch.linspace(-2, 2, 8)
    x = images(64)
    qmodel = calibrated(
        model, x, rules={"*": Rule(weight_bits=2)}, learn_ranges=False, rounding="nearest"
    )
    qmodel.train()(x)
    calibrate(qmodel, [x], verbose=False)
    trained = qmodel(x)
    assert relative_error(qmodel.eval()(x), trained) < 0.005
    (stored,) = integer_weights(export(qmodel, x).model)
    seen = quantize_weight(qmodel[0].weight, 2).detach() * qmodel[1].weight.detach().view(
        -1, 1, 1, 1
    )
    for ours, theirs in zip(stored, seen.numpy(), strict=True):
        np.testing.assert_allclose(ours / np.abs(ours).max(), theirs / np.abs(theirs).max(), 1e-5)


def test_freezing_and_thawing():
    model, x = low_bit(), images(10)
    steps(model, optimizer := adam(model), x)
    freeze(model)
    before = copy.deepcopy(model)
    steps(model, optimizer, x)
    assert torch.equal(ranges(model), ranges(before))
    assert torch.equal(model.stem[1].running_mean, before.stem[1].running_mean)
    assert torch.equal(model.train()(x), model.eval()(x))
    assert not torch.equal(model.stem[1].weight, before.stem[1].weight)
    freeze(model, ranges=False, batch_norm=False)
    steps(model, optimizer, x)
    assert not torch.equal(ranges(model), ranges(before))
    assert not torch.equal(model.stem[1].running_mean, before.stem[1].running_mean)


def test_in_float():
    model, x = SmallResNet().eval(), images()
    qmodel = calibrated(model, x, weight_bits=2)
    expected = qmodel(x)
    with in_float(qmodel):
        with in_float(qmodel):
            pass
        assert torch.equal(qmodel(x), model(x))
    assert torch.equal(qmodel(x), expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("container", ["torch", "safetensors"])
def test_a_checkpoint_loads_onto_the_float_model_and_resumes_bit_for_bit(container, frozen):
    model, x = low_bit(), images(10)
    steps(model, optimizer := adam(model), x)
    freeze(model, ranges=frozen, batch_norm=frozen)
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    tensors, moments = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    if container == "safetensors":
        tensors = safetensors.torch.load(safetensors.torch.save(tensors))
    resumed = load_quantized(SmallResNet(), tensors)
    (other := adam(resumed)).load_state_dict(moments)
    steps(model, optimizer, x)
    steps(resumed, other, x)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(resumed.eval().features(x), model.eval().features(x))
    assert export_quantized(resumed).parity.ok


def test_copies():
    model, x, file = low_bit(), images(), io.BytesIO()
    expected = model(x)
    torch.save(model, file)
    other = low_bit(9 * images())
    other.load_state_dict(model.state_dict())
    copies = [
        other,
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ]
    model.head.weight.data.zero_()
    assert all(torch.equal(each(x), expected) for each in copies)


def test_bad_checkpoints(monkeypatch):
    model = low_bit()
    tensors = model.state_dict()
    with pytest.raises(QonnxError, match="float checkpoint"):
        load_quantized(SmallResNet(), SmallResNet().state_dict())
    with pytest.raises(QonnxError, match="not one of this Linear"):
        load_quantized(nn.Linear(2, 2), tensors)
    with pytest.raises(QonnxError, match="corrupt"):
        load_quantized(SmallResNet(), {**tensors, "qonnx_recipe": tensors["qonnx_recipe"][:-9]})
    with pytest.raises(QonnxError, match="other options"):
        calibrated(SmallResNet(), images()).load_state_dict(tensors)
    monkeypatch.setattr("qonnx_torch._quantize.checkpoints.state.FORMAT_VERSION", 0)
    with pytest.raises(QonnxError, match="Upgrade"):
        model.load_state_dict(tensors)


def test_ranges_outlive_an_average_and_16_bit_floats():
    model, x = low_bit(), images()
    expected, average = model(x), copy.deepcopy(model)
    for _ in range(20):
        for ours, theirs in zip(
            average.state_dict().values(), model.state_dict().values(), strict=True
        ):
            ours.copy_(0.9999 * ours + 0.0001 * theirs)
    average.load_state_dict({k: 0.3 * v + 0.7 * v for k, v in average.state_dict().items()})
    assert relative_error(average(x), expected) < 0.01
    halved = {k: v.half() for k, v in model.state_dict().items()}
    assert relative_error(load_quantized(SmallResNet().eval(), halved)(x), expected) < 0.05
    assert relative_error(model.half()(x.half()).float(), expected) < 0.05
    with pytest.warns(UserWarning, match="float16"):
        assert export(model, x.half()).parity.ok


def test_an_overflowed_amp_step_leaves_the_ranges():
    model, x = low_bit().train(), images(10)
    optimizer, scaler, changed = (
        adam(model),
        torch.amp.GradScaler("cpu", 2.0**40, 2.0, 2.0**-35),
        [],
    )
    for _ in range(2):
        before = ranges(model)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), torch.arange(10) % 5)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(ranges(model), before))
    assert changed == [False, True]
    assert ranges(model).isfinite().all()


def _one_process(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(rank)
    x = (1 + rank) * images(10)
    model = nn.parallel.DistributedDataParallel(low_bit(x))
    steps(model, optimizer := adam(model), x)
    states = [copy.deepcopy(model.state_dict())]
    calibrate(model, [x], verbose=False)
    states.append(copy.deepcopy(model.state_dict()))
    steps(model, optimizer, x)
    torch.save([*states, model.state_dict()], f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_agree_on_their_ranges(tmp_path):
    command = [sys.executable, __file__, str(tmp_path)]
    env = {**os.environ, "PYTHONPATH": str(Path(helpers.__file__).parent)}
    processes = [subprocess.Popen([*command, str(rank)], env=env) for rank in (0, 1)]
    assert [process.wait(200) for process in processes] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for ours, theirs in zip(first, second, strict=True):
        own = [key for key in ours if "qonnx_" in key and "recipe" not in key]
        assert all(torch.equal(ours[key], theirs[key]) for key in own)
    assert len({ranges(load_quantized(SmallResNet(), s)).sum().item() for s in first}) == 3


if __name__ == "__main__":
    _one_process(int(sys.argv[2]), sys.argv[1])
