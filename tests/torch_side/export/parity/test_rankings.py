"""Parity passes any way of breaking a tie among scores, and no other ranking."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, nms

from helpers import Lambda, export, rounded, run_stock
from qonnx_core.parity.rankings import Suppression
from qonnx_torch import validate_parity

RANKINGS = {
    "topk": lambda scores, x: x.gather(1, scores.topk(20).indices),
    "unsorted": lambda scores, x: tuple(scores.topk(20, sorted=False)),
    "smallest": lambda scores, x: scores.topk(20, dim=1, largest=False).indices,
    "argsort": lambda scores, x: x.gather(1, scores.argsort(1, descending=True)),
}


@pytest.mark.parametrize("name", RANKINGS)
def test_tied_scores_pass_with_a_warning_and_another_ranking_fails(name):
    x, rank = torch.randn(4, 200), RANKINGS[name]
    model = Lambda(lambda _, x: rank(rounded(x, 0.5), x))
    result = export(model, x, dynamic_shapes={})
    (row,) = (row for row in result.parity.layers if row.kind == "ranking")
    assert (row.ok, row.cause) == (True, "ties in a ranking")
    assert "scores tie" in result.parity.warnings[0]

    (node,) = (node for node in result.model.graph.node if node.op_type == "TopK")
    (largest,) = (attribute for attribute in node.attribute if attribute.name == "largest")
    largest.i = 1 - largest.i
    assert validate_parity(model, result.model, (x,)).verdict == "fail"


def test_argmax_of_sums_that_tie():
    """Equal integer sums differ in PyTorch's floats, and not in the file."""
    head = nn.Linear(64, 50, bias=False)
    head.weight.data = torch.randint(-1, 2, (50, 64)) * 0.1
    model = Lambda(lambda m, x: m.head(rounded(x, 0.7)).argmax(1), head=head)
    assert export(model, torch.randn(512, 64)).parity.ok


def crowd(count):
    corners = 30 * torch.rand(count, 2)
    return torch.cat([corners, corners + 5 + 10 * torch.rand(count, 2)], 1)


def detections(rows, threshold):
    """Each row has a box and its logit."""
    kept = batched_nms(rows[:, :4], rows[:, 4].sigmoid(), rows[:, 0].long() % 2, threshold)
    return rows[kept]


def with_close_scores():
    """onnxruntime's sigmoid is too coarse to tell them apart."""
    return torch.cat([crowd(200), -4.6 + 1e-4 * torch.rand(200, 1)], 1), 0.5


def with_an_overlap_on_the_threshold():
    """It is 6 / 10 in float32, which torchvision compares with 0.6 in float64."""
    return torch.tensor([[0.0, 0, 10, 1, 2], [0, 0, 6, 1, 1], [20, 20, 24, 24, 0]]), 0.6


@pytest.mark.parametrize("make", [with_close_scores, with_an_overlap_on_the_threshold])
def test_ties_in_suppression_pass_with_a_warning(make):
    x, threshold = make()
    model = Lambda(lambda _, x: detections(x, threshold))
    result = export(model, x, dynamic_shapes={})
    assert not np.array_equal(run_stock(result.model, x)[0], model(x))
    (row,) = (row for row in result.parity.layers if row.kind == "ranking")
    assert (row.ok, row.cause) == (True, "ties in a ranking")
    assert "overlap lies on the threshold" in result.parity.warnings[0]


def test_suppression_of_other_boxes_fails():
    x = torch.cat([crowd(200), torch.randn(200, 1)], 1)
    result = export(Lambda(lambda _, x: detections(x, 0.5)), x, dynamic_shapes={})
    assert not result.parity.warnings
    report = validate_parity(Lambda(lambda _, x: detections(x, 0.4)), result.model, (x,))
    assert [(row.kind, row.cause) for row in report.layers if not row.ok] == [
        ("ranking", "unexplained")
    ]


@pytest.mark.parametrize("seed", range(5))
def test_suppression_may_break_ties_in_any_way_but_change_nothing_else(seed):
    torch.manual_seed(seed)
    boxes, scores = crowd(100), torch.randint(1, 4, (100,)) / 4
    kept, other = (nms(boxes, scores + 1e-3 * torch.rand(100), 0.3).numpy() for _ in range(2))
    operands = [boxes.numpy(), scores.numpy(), np.array(100), np.float32(0.3)]
    step = Suppression(ir.node("NonMaxSuppression", []))
    assert set(kept) != set(other)
    assert step.are_tied(operands, kept, other)
    gone = min(set(range(100)) - set(kept))
    for wrong in (kept[1:], kept[:-1], kept[::-1], [*kept, gone], [*kept, kept[-1]], [*kept, 100]):
        assert not step.are_tied(operands, kept, np.array(wrong))
        assert not step.are_tied(operands, np.array(wrong), kept)
