import collections
import copy
import html.parser
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from helpers import SmallResNet, calibrated, constants, export, images, with_constant
from qonnx_core.formats.manifest import Manifest
from qonnx_core.parity.report import Cause, LayerParity, ParityReport, Verdict
from qonnx_runtime import QonnxError
from qonnx_runtime._parity.engine import judge
from qonnx_torch import PACT, export_quantized, quantize, validate_parity
from qonnx_torch._export.capture.reference import Reference, plain_settings
from qonnx_torch._export.pipeline import trace


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model = calibrated(nn.Sequential(SmallResNet(), PACT(8, 1.0, signed=True)), images(16))
    return model, export(model, images()).model


@pytest.fixture(scope="module")
def record(exported):
    with plain_settings():
        return trace(Reference(exported[0], (images(16),), None), [], exact=False)[2]


def first_failure(report):
    assert not report.ok
    assert not report
    return next(row for row in report.layers if not row.ok)


def test_a_row_for_each_quantized_layer(exported, tmp_path):
    model, proto = exported
    onnx.save(proto, tmp_path / "m.onnx")
    report = validate_parity(model, tmp_path / "m.onnx", (images(9),))
    assert report.ok
    weights = [row.name for row in report.layers if row.kind == "weight"]
    assert weights == [f"0.{n}.weight" for n in ("stem.0", "block.conv1", "block.conv2", "head")]
    assert sum(row.kind == "activation" for row in report.layers) == 7
    assert all(row.name in str(report) for row in report.layers)


def test_one_changed_weight_code_fails(exported):
    def change(codes):
        codes = codes.copy()
        codes.flat[5] ^= 1
        return codes

    model, proto = exported
    edited = with_constant(proto, "0.block.conv2.weight.codes", change)
    assert first_failure(validate_parity(model, edited, (images(),))).name == "0.block.conv2.weight"


def test_the_smallest_change_to_any_scale_fails(exported, record):
    proto = exported[1]
    scales = [name for name in constants(proto) if name.endswith((".scale", ".step"))]
    assert len(scales) > 20
    for name in scales:
        assert not judge(with_constant(proto, name, lambda s: np.nextafter(s, 9)), record).ok, name


@pytest.mark.parametrize(
    ("name", "change", "blamed"),
    [
        ("0.block.conv1.weight.scale", lambda s: s * 1.01, "0.block.relu.relu"),
        ("0.stem.2.relu.step", lambda s: s * 1.003, "0.stem.2.relu"),
        ("0.block.conv2.Conv.bias.codes", lambda b: b + 30, "0.block.bn2.batch_norm"),
    ],
)
def test_the_numbers_alone_reveal_a_change(exported, record, monkeypatch, name, change, blamed):
    read = Manifest.read

    def without_digests(model):
        manifest = read(model)
        manifest.digests = {}
        return manifest

    monkeypatch.setattr(Manifest, "read", without_digests)
    assert judge(exported[1], record).ok
    report = judge(with_constant(exported[1], name, change), record)
    assert [row.name for row in report.layers if not row.ok] == [blamed]


def test_a_model_that_has_trained_on_fails(exported):
    model = copy.deepcopy(exported[0])
    model[1].low.data *= 1.0001
    assert first_failure(validate_parity(model, exported[1], (images(),))).name == "1"


def test_another_model_fails(exported):
    assert not validate_parity(SmallResNet(), exported[1], (images(),)).ok


def test_a_file_without_metadata_is_inconclusive(exported, record):
    proto = copy.deepcopy(exported[1])
    del proto.metadata_props[:]
    report = judge(proto, record)
    assert (report.ok, report.verdict) == (False, "inconclusive")


@pytest.mark.parametrize(
    ("metadata", "message"), [('{"version": 99}', "Upgrade"), ("[", "corrupt"), ("[]", "corrupt")]
)
def test_unreadable_metadata(exported, record, metadata, message):
    proto = copy.deepcopy(exported[1])
    proto.metadata_props[0].value = metadata
    with pytest.raises(QonnxError, match=message):
        judge(proto, record)


def test_bad_input(exported, tmp_path):
    model, proto = exported
    with pytest.raises(QonnxError, match="Expected an ONNX file"):
        validate_parity(model, tmp_path / "missing.onnx", (images(),))
    with pytest.raises(QonnxError, match=r"float32\[batch, 3, 12, 12\]"):
        validate_parity(model, proto, (images(size=14),))


def test_the_share_that_is_clipped():
    model, x = PACT(4, 1.5), torch.linspace(-1, 3, 4001).view(1, -1)
    (row, _) = validate_parity(model, export(model, x).model, (x,)).layers
    assert row.clipped == pytest.approx((0.95 + 1.45) / 4, abs=0.001)
    assert row.bounds == pytest.approx((0, 1.5))


def test_many_batches(exported):
    model, proto = exported
    batches = [images(5), (9 * images(3),), {"input": images(1)}]
    together = validate_parity(model, proto, batches=iter(batches))
    assert together.ok
    alone = [validate_parity(model, proto, batches=[batch]).layers[0].clipped for batch in batches]
    assert together.layers[0].clipped == pytest.approx(np.mean(alone))
    spoiled = validate_parity(model, proto, batches=[images(), images() * torch.nan, images()])
    assert first_failure(spoiled).cause == "NaN"
    with pytest.raises(QonnxError, match="empty"):
        validate_parity(model, proto, batches=[])


def test_the_assertion_shows_the_layer_and_the_remedy(exported, record):
    judge(exported[1], record).assert_ok()
    edited = with_constant(exported[1], "0.head.weight.codes", np.negative)
    with pytest.raises(AssertionError, match=r"(?s)0\.head\.weight: changed weights.*Export the"):
        judge(edited, record).assert_ok()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href", "onerror"} & set(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_the_page_keeps_names_as_text(tmp_path):
    name = "<img src=x onerror=alert(1)></svg>&amp;"
    model = nn.Sequential(collections.OrderedDict({name: PACT(), "next": PACT(3)}))
    report = export(model, images()).parity
    report.save_html(tmp_path / "report.html")
    for text in ((tmp_path / "report.html").read_text(), report._repr_html_()):
        page = Page(text)
        assert name in page.text
        assert page.tags.count("svg") == 3
        assert not {"img", "script"} & set(page.tags)


def test_the_bars_name_their_layers_and_a_crowd_names_the_one_that_fails():
    rows = [LayerParity(f"layer{n}", "activation", Verdict.PASS, differing=0.0) for n in range(400)]
    rows[201] = rows[201].failed(Cause.UNEXPLAINED)

    def named(rows):
        return re.findall(r"rotate[^>]*>(\w+)<", ParityReport(tuple(rows))._repr_html_())

    assert set(named(rows[:40])) == {row.name for row in rows[:40]}
    assert "layer201" in named(rows)
    assert 30 < len(named(rows)) < 70


@pytest.mark.parametrize(
    ("constant", "change", "source"),
    [
        ("0.block.conv1.weight.codes", np.negative, "0.block.conv1.weight"),
        ("0.block.conv1.weight.scale", lambda s: s * 2, "0.block.conv1.weight"),
        ("0.stem.2.relu.scale", lambda s: s * 2, "0.stem.2.relu"),
    ],
)
def test_a_row_that_fails_because_of_an_earlier_one(exported, record, constant, change, source):
    report = judge(with_constant(exported[1], constant, change), record)
    first, *later = (row for row in report.layers if not row.ok)
    assert first.name == source
    assert {row.explanation for row in later} == {f"earlier failure: it follows from {source}"}


def test_a_fault_of_its_own_is_not_blamed_on_an_earlier_row(exported, record):
    edited = with_constant(exported[1], "0.stem.0.weight.codes", np.negative)
    next(node for node in edited.graph.node if node.op_type == "Add").op_type = "Sub"
    causes = [row.cause for row in judge(edited, record).layers if not row.ok]
    assert causes == ["changed weights", "earlier failure", "unexplained"]


def test_what_is_printed_fits_100_columns(capsys):
    name = "a_block_with_a_long_name" * 2
    model = nn.Sequential(collections.OrderedDict({name: SmallResNet(), "last": nn.Linear(5, 2)}))
    model = quantize(model.eval(), [images()], rules={"last": "float"})
    result = export_quantized(model, (images(),))
    assert max(map(len, result.summary.splitlines())) > 100
    edited = with_constant(result.model, f"{name}.head.weight.codes", np.negative)
    printed = f"{capsys.readouterr().out}{validate_parity(model, edited, (images(),))}"
    assert max(map(len, printed.splitlines())) <= 100
    assert str(result).split() == result.summary.split()
