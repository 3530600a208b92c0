import importlib
import re

import numpy as np
import onnx
import pytest
import torch
import torchvision

from helpers import integer_weights, optimized_operators, run_stock
from qonnx_models import digits, resnet18
from qonnx_models.photos import crops
from qonnx_models.research_pact import with_floor_pact
from qonnx_models.scenes import mean_average_precision, scenes
from qonnx_torch import as_deployed, export_quantized, quantize


def test_the_demo(tmp_path, capsys):
    digits.main(tmp_path)
    printed = capsys.readouterr().out
    ours, twin = map(float, re.search(r"accuracy +([\d.]+)%.*float ([\d.]+)%", printed).groups())
    assert ours >= twin - 1 > 96
    assert "parity    pass" in printed
    assert re.search(r"kernels .*Formula for 'gate.2'.*PactCodes", printed)


def assert_deployed_exactly(qmodel, proto, x):
    deployed = as_deployed(qmodel, (x[:1],))
    assert deployed.inexact == ()
    np.testing.assert_array_equal(deployed(x), run_stock(proto, x)[0])


@pytest.mark.slow
def test_mobilenet_v3_as_deployed():
    model, x = torchvision.models.mobilenet_v3_large(), crops(16, seed=0, size=64)
    torch.optim.swa_utils.update_bn([x], model)
    # Untrained, it amplifies any noise, and mixed precision would move layers to float.
    qmodel = quantize(model.eval(), [x], min_sqnr=0)
    assert qmodel(x).std() > 1e-3
    assert_deployed_exactly(qmodel, export_quantized(qmodel, (x[:1],)).model, x)


@pytest.mark.slow
def test_pretrained_resnet18(tmp_path):
    model, path = resnet18.pretrained(), tmp_path / "resnet18.onnx"
    qmodel, x = quantize(model, crops(32, seed=0).split(2)), crops(4, seed=2)
    export_quantized(qmodel, (x[:1],), path)
    assert_deployed_exactly(qmodel, onnx.load(path), x)
    assert optimized_operators(onnx.load(path))["QLinearConv"] == 20
    assert path.stat().st_size < 0.27 * sum(4 * tensor.numel() for tensor in model.parameters())
    share, count = resnet18.agreement(model, path, count=200)
    assert count >= 100
    assert share >= 0.9


def test_resnet18_with_hand_written_floor_pact():
    model = with_floor_pact(resnet18.pretrained())
    proto = export_quantized(model, (crops(2, seed=2, size=64),), strict=True).model
    assert len(integer_weights(proto)) == 21
    kernels = optimized_operators(proto)
    assert (kernels["QLinearConv"], kernels["ConvInteger"]) == (9, 11)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["mobilenet", "research_pact", "adain", "detector", "span"])
def test_each_example_gets_to_its_parity_report(name, capsys):
    importlib.import_module(f"qonnx_models.{name}").main(steps=10)
    printed = capsys.readouterr().out
    assert "Parity: pass" in printed
    assert re.search(r"layers +(\d+) of \1 run in integers", printed)


def test_mean_average_precision():
    _, objects = scenes(40, seed=0)
    cells = torch.zeros(40, 4, 15)
    for index, image in enumerate(cells):
        own = objects[objects[:, 0] == index]
        image[: len(own), :4], image[: len(own), 4] = own[:, 2:], 1
        image[range(len(own)), 5 + own[:, 1].long()] = 1
    assert mean_average_precision(cells, objects) == pytest.approx(100)
    # Such a box overlaps by 0.72, and so passes five of the ten thresholds.
    cells[..., 2] *= 0.72
    assert mean_average_precision(cells, objects) == pytest.approx(50)
