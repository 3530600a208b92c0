"""`Distiller`, and the gradients of a learned range."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qonnx_runtime import QonnxError
from qonnx_torch import Distiller, quantize
from qonnx_torch._quantize.training.activations import quantize_activation


def net(seed):
    torch.manual_seed(seed)
    steps = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 16)
    return nn.Sequential(*steps, nn.ReLU(), nn.Linear(16, 5))


def test_the_loss_and_the_teacher_stays_as_it_is():
    student, teacher, x = net(0).eval(), net(1), torch.randn(9, 6)
    y, loss = Distiller(student, teacher, ["1"], temperature=2)(x)
    assert teacher.training
    assert teacher[1].num_batches_tracked == 0
    assert not teacher[1]._forward_hooks
    ours, theirs = student[:2](x), teacher.eval()[:2](x)
    divergence = F.kl_div(
        (y / 2).log_softmax(1), (teacher(x) / 2).softmax(1), reduction="batchmean"
    )
    torch.testing.assert_close(
        loss, 4 * divergence + 30 * F.mse_loss(ours, theirs) / theirs.square().mean()
    )
    loss.backward()
    assert all(p.grad is None for p in teacher.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_brings_a_two_bit_model_closer():
    teacher, x = net(0).eval(), torch.randn(512, 6)
    options = {"rounding": "nearest", "bias_correction": False, "verbose": False}
    qmodel = quantize(teacher, [x], weight_bits=2, activation_bits=2, **options)
    distiller, optimizer = (
        Distiller(qmodel, teacher, temperature=None),
        torch.optim.Adam(qmodel.parameters(), 1e-3),
    )
    before = F.mse_loss(qmodel(x), teacher(x))
    for _ in range(200):
        optimizer.zero_grad()
        distiller(torch.randn(128, 6))[1].backward()
        optimizer.step()
    assert F.mse_loss(qmodel(x), teacher(x)) < 0.8 * before


def test_an_unknown_module_is_named():
    with pytest.raises(QonnxError, match="share no module 'blocks"):
        Distiller(net(0), net(1), ["blocks.*"])


@pytest.mark.parametrize("low", [0.0, -1.0])
def test_a_range_has_the_gradients_of_lsq(low):
    x, grad = 2 * torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    x = (x.relu() if low == 0 else x).requires_grad_()
    bounds = torch.tensor([low, low + 3], requires_grad=True)
    quantize_activation(x, bounds, 3).backward(grad)
    # The step is 1. LSQ's gradient for it is the rounding error within the range.
    is_inside = (x.round() >= low) & (x.round() <= low + 3)
    torch.testing.assert_close(x.grad, grad * is_inside)
    share = (grad * (x.round() - x.detach()))[is_inside].sum() / 3
    below, above = grad[x.round() < low].sum(), grad[x.round() > low + 3].sum()
    torch.testing.assert_close(bounds.grad, torch.stack([below - share * (low < 0), above + share]))
