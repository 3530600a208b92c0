import copy
import dataclasses
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from helpers import Lambda, SmallResNet, calibrated, export, images, run_stock, with_constant
from qonnx_runtime import QonnxError, Session
from qonnx_torch import PACT, export_quantized
from qonnx_torch._export import pipeline


def test_result_file_and_summary(tmp_path, capfd):
    model = calibrated(SmallResNet(), images())
    result = export_quantized(model, (images(),), tmp_path / "m.onnx")
    assert onnx.load(result.path) == result.model
    assert result.parity.ok
    printed, progress = capfd.readouterr()
    assert printed == f"{result}\n"
    # Only a slow machine shows any.
    assert all(line.startswith("Export,") for line in progress.splitlines())
    assert "parity     pass" in result.summary
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_quantized_model_knows_its_inputs():
    result = export_quantized(calibrated(SmallResNet(), images()))
    assert result.path is None
    assert str(Session(result.model).inputs[0]) == "x: float32[batch, 3, 12, 12]"
    with pytest.raises(QonnxError, match="does not say what its inputs are"):
        export_quantized(SmallResNet())


def test_same_bytes_twice_without_local_paths():
    model, x = calibrated(SmallResNet(), images()), images()
    first, second = (export(model, x).model.SerializeToString() for _ in range(2))
    assert first == second
    assert b".py" not in first


def test_the_model_the_inputs_and_the_generator_are_untouched():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(3), PACT()).train(), images()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    export(model, x)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert model.training
    assert model[2].high.requires_grad


@dataclasses.dataclass
class Detections:
    boxes: torch.Tensor
    more: dict
    loss: None = None


class Nested(nn.Module):
    def forward(self, pair, gain=1, *, extra):
        total = (pair[0] + pair[1]) * gain
        return Detections(total, {"same": total, "levels": [extra["mask"], total.argmax(1)]})


def test_nested_inputs_and_outputs():
    a, b, mask = torch.randn(2, 3), torch.randn(2, 3), torch.tensor([True, False])
    proto = export(Nested(), [a, b], 3, kwargs={"extra": {"mask": mask}}, input_names=["a"]).model
    session = Session(proto)
    assert [info.name for info in session.inputs] == ["a", "pair_1", "extra_mask"]
    names = ["boxes", "more_same", "more_levels_0", "more_levels_1"]
    assert [info.name for info in session.outputs] == names
    total = 3 * (a + b)
    expected = (total, total, mask, total.argmax(1))
    for actual, wanted in zip(run_stock(proto, a, b, mask), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_names_may_be_those_of_inner_values():
    names = {"input_names": ["0.output"], "output_names": ["0.scale"]}
    result = export(nn.Sequential(PACT(), nn.Tanh()), images(), **names)
    assert result.model.graph.input[0].name == "0.output"
    assert result.model.graph.output[0].name == "0.scale"


@pytest.fixture
def existing(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(b"the old file")
    yield path
    assert path.read_bytes() == b"the old file"
    assert list(tmp_path.iterdir()) == [path]


def spoil(monkeypatch, change):
    """Edit the graph on its way to the check."""

    original = pipeline.translate_and_lower

    def spoiled(*arguments):
        draft = original(*arguments)
        return dataclasses.replace(draft, model=ir.from_proto(change(ir.to_proto(draft.model))))

    monkeypatch.setattr(pipeline, "translate_and_lower", spoiled)


def test_a_file_that_fails_parity_is_not_saved(existing, monkeypatch):
    spoil(monkeypatch, lambda proto: with_constant(proto, "head.weight.scale", lambda s: 2 * s))
    with pytest.raises(QonnxError, match=r"not saved(.|\n)*head\.weight"):
        export_quantized(calibrated(SmallResNet(), images()), (images(),), existing)


def test_a_file_that_is_right_at_one_size_only_is_not_saved(existing, monkeypatch):
    right_at_two = export(Lambda(lambda m, x: x.sum(0) / 2), torch.ones(2, 3)).model
    spoil(monkeypatch, lambda _: right_at_two)
    with pytest.raises(QonnxError, match="at batch = 3"):
        export_quantized(Lambda(lambda m, x: x.mean(0)), (torch.ones(2, 3),), existing)


def test_a_full_disk_leaves_the_old_file(existing, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(QonnxError, match="No space left"):
        export_quantized(PACT(), (images(),), existing)


def diverged():
    layer = PACT()
    layer.high.data.fill_(float("inf"))
    return layer


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        ("model.pt", (images(),), {}, r"nn\.Module"),
        (PACT(), (images(), images()), {}, "do not fit"),
        (PACT(), (images().numpy(),), {}, "from_numpy"),
        (Lambda(lambda m, x: m.clip(x.half()), clip=PACT()), (images(),), {}, "float32"),
        (PACT(), (images() * float("nan"),), {}, "NaN"),
        (diverged(), (images(),), {}, "NaN or infinite"),
        (Lambda(lambda m, x: (x, "text")), (images(),), {}, "returns a str"),
        (PACT(), (images(),), {"input_names": "x"}, "list of names"),
        (PACT(), (images(),), {"output_names": ["a", "b"]}, "at most 1"),
        (PACT(), (images(),), {"input_names": ["a"], "output_names": ["a"]}, "named 'a'"),
    ],
)
def test_bad_input(existing, model, args, options, message):
    with pytest.raises(QonnxError, match=message):
        export_quantized(model, args, existing, **options)


def test_bad_destinations(tmp_path):
    for path, message in [(tmp_path, "no plain file"), (tmp_path / "a" / "m", "does not exist")]:
        with pytest.raises(QonnxError, match=message):
            export_quantized(PACT(), (images(),), path)
    with pytest.raises(QonnxError, match="Pass it as f="):
        export_quantized(PACT(), "m.onnx")
