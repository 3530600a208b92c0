"""The manual's examples run, its links lead somewhere, and the errors that it quotes are real."""

import io
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import qonnx_runtime
import qonnx_torch
from float_files import paddle_net
from frontends import converted, prepared, stubbed
from helpers import Lambda, calibrated, export, images, optimized_operators, require_gpu
from qonnx_runtime._cli.main import main

ROOT = Path(__file__).parents[2]
README, WALKTHROUGHS = ROOT / "README.md", sorted(ROOT.glob("docs/walkthroughs/*.md"))
REFERENCE = sorted(ROOT.glob("docs/*.md"))


class FloatModel(nn.Module):
    """Has the modules that the examples name."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 4)
        self.blocks = nn.ModuleList([nn.ModuleDict({"gate": nn.Conv2d(8, 8, 1)})])
        self.quantizer = nn.Identity()

    def forward(self, x):
        return self.head(self.blocks[0].gate(self.stem(x).relu()).relu().mean((2, 3)))


def title(page):
    return page.relative_to(ROOT).as_posix()


def follow(page, names):
    """Runs the page's Python and its `qonnx` commands, in their order."""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in code.splitlines():
            if language == "sh" and line.startswith("qonnx "):
                assert main(shlex.split(line, comments=True)[1:]) == 0, line


def test_the_readme_runs_as_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(README, {"__name__": "__main__"})
    assert optimized_operators(onnx.load("pact.onnx"))["QLinearConv"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("page", WALKTHROUGHS, ids=title)
def test_walkthroughs_run_as_pasted(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow(page, {"__name__": "__main__"})
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 100


def text_names():
    from tiny_transformers import gpt2, tokenized

    def tokenizer(text, return_tensors):
        return tokenized(1, len(text))

    sizes = {"n_positions": 160}
    models = {"model": gpt2(**sizes), "float_model": gpt2(**sizes)}
    return models | {"tokenizer": tokenizer, "texts": ["a first text", "one more"]}


@pytest.mark.parametrize(
    "page", [page for page in REFERENCE if "```python" in page.read_text("utf-8")], ids=title
)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.stem == "cuda":
        require_gpu()
    monkeypatch.chdir(tmp_path)
    if page.stem == "text":
        return follow(page, text_names() | vars(qonnx_torch))
    model, x = FloatModel().eval(), images(2, size=64)
    export(qmodel := calibrated(model, x), x, f="model.onnx")
    onnx.save(paddle_net(), "float.onnx")
    np.savez("calibration.npz", x.numpy())
    names = {"model": model, "qmodel": qmodel, "x": x, "batches": [x], "FloatModel": FloatModel}
    names["accuracy"] = lambda other: float((other(x).argmax(1) == model(x).argmax(1)).sum() / 2)
    follow(page, names | {"torch": torch, "nn": nn, **vars(qonnx_runtime), **vars(qonnx_torch)})


@pytest.mark.parametrize("page", [README, *WALKTHROUGHS, *REFERENCE], ids=title)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def hard_sigmoid_by_parts():
    parts = {name: nn.quantized.FloatFunctional() for name in "ab"}
    return Lambda(
        lambda m, x: m.b.mul_scalar(m.r(m.a.add_scalar(x, 3.0)), 1 / 6), r=nn.ReLU6(), **parts
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "dynamo"),
    [
        (lambda: prepared(stubbed(nn.Conv2d(3, 4, 3)), images()), True),
        (lambda: prepared(stubbed(nn.Conv2d(3, 4, 3)), images()), False),
        (lambda: converted(stubbed(nn.Conv2d(3, 4, 3)), images()), True),
        (lambda: converted(stubbed(hard_sigmoid_by_parts()), images()), False),
        (
            lambda: Lambda(lambda m, x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 15)),
            False,
        ),
    ],
)
def test_the_quoted_export_errors_are_real_and_solved(build, dynamo):
    model, quoted = (
        build(),
        re.findall(r"^\| `(.*?)`", (ROOT / "docs/errors.md").read_text(), re.MULTILINE),
    )
    with pytest.raises(RuntimeError) as error:
        torch.onnx.export(model, (images(),), None if dynamo else io.BytesIO(), dynamo=dynamo)
    assert any(message in str(error.value) for message in quoted)
    assert export(model, images()).parity.ok
