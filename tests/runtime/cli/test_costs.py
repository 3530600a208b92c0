"""What `qonnx inspect` says that each layer costs."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from helpers import calibrated, export
from low_bit_models import binary_net
from qdq import mobile_net
from qonnx_runtime._cli.main import main
from qonnx_torch import Rule, export_quantized


@pytest.fixture
def inspect(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capfd.readouterr()
        assert main(["inspect", *words, "--json"]) == 0
        return json.loads(capfd.readouterr().out)["layers"]

    return run


def column(rows, key):
    return [row[key] for row in rows]


def test_bits_bytes_operations_and_errors(inspect, tmp_path, capfd):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(512, 16)).eval(), torch.randn(4, 3, 8, 8)
    rules = {"2": Rule(weight_bits=2, activation_bits=4), "5": Rule(weight_bits=4)}
    qmodel = calibrated(model, x, rules=rules, rounding="nearest", min_sqnr=0)
    export_quantized(qmodel, (x,), "q.onnx")
    assert "1 weights with 4 codes to a byte, 1 weights with 2" in capfd.readouterr().out
    export(model, x, f="float.onnx")
    np.save("x.npy", x[:2].numpy())

    rows = inspect("q.onnx", "--float", "float.onnx", "--inputs", "x.npy", "--html", "q.html")
    assert column(rows, "weight_bits")[1:] == [2, 4]
    assert column(rows, "input_bits")[1] == 4
    assert column(rows, "weight_bytes") == [32 * 27, 32 * 288 // 4, 512 * 16 // 2]
    assert column(rows, "multiply_adds") == [2 * 36 * 32 * 27, 2 * 16 * 32 * 288, 2 * 512 * 16]
    assert rows[1]["bit_operations"] == 2 * 16 * 32 * 288 * 2 * 4
    assert rows[0]["decibels"] > rows[1]["decibels"] + 10
    assert [sum(row["histogram"]) for row in rows] == pytest.approx([1, 1, 1], abs=1e-3)
    assert (tmp_path / "q.html").read_text().count("<svg") == 3
    assert column(inspect("float.onnx"), "weight_bits") == [32] * 3


@pytest.mark.parametrize("packs", [False, True])
def test_a_binary_net_has_its_signs_counted(inspect, packs):
    model = binary_net()
    export(model, torch.randn(2, 3, 12, 12), f="binary.onnx", pack_weights=packs)
    rows = inspect("binary.onnx")
    assert column(rows, "weight_bits") == column(rows, "input_bits") == [1, 1, 1]
    positive = (model[-1].weight > 0).float().mean().item()
    assert rows[-1]["histogram"] == pytest.approx([1 - positive, positive], abs=1e-3)
    assert rows[-1]["weight_bytes"] == (180 if packs else 1440)


def test_a_file_without_our_metadata(inspect):
    onnx.save(mobile_net(), "theirs.onnx")
    rows = inspect("theirs.onnx")
    assert {*column(rows, "weight_bits"), *column(rows, "input_bits")} == {8}
    assert all(column(rows, "bit_operations"))


def test_the_page_never_replaces_an_input(inspect, capfd):
    onnx.save(mobile_net(), "a.onnx")
    onnx.save(mobile_net(), "b.onnx")
    assert main(["inspect", "a.onnx", "--float", "b.onnx", "--html", "b.onnx"]) == 2
    assert onnx.load("b.onnx") == mobile_net()
