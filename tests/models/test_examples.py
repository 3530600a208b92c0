import re

import onnx

from helpers import integer_weights, optimized_operators
from qonnx_models import digits, resnet18
from qonnx_models.photos import crops
from qonnx_models.research_pact import with_floor_pact
from qonnx_torch import export_quantized, quantize


def test_the_demo(tmp_path, capsys):
    digits.main(tmp_path)
    printed = capsys.readouterr().out
    ours, twin = map(float, re.search(r"accuracy +([\d.]+)%.*float ([\d.]+)%", printed).groups())
    assert ours >= twin - 1 > 96
    assert "parity    pass" in printed
    assert re.search(r"kernels .*HardSigmoid.*PactCodes", printed)


def test_pretrained_resnet18(tmp_path):
    model, path = resnet18.pretrained(), tmp_path / "resnet18.onnx"
    export_quantized(quantize(model, resnet18.calibration_batches()), (crops(1, seed=2),), path)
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
