import importlib.util
import pickle
import re
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import (
    Lambda,
    Residual,
    SmallResNet,
    assert_mostly_same_codes,
    calibrated,
    export,
    images,
)
from qonnx_runtime import QonnxError
from qonnx_torch import load_quantized


class TwoHeads(nn.Module):
    """In training, an extra add and an extra use of the ReLU come before the shared path."""

    def __init__(self):
        super().__init__()
        self.body, self.neck = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)
        self.head, self.auxiliary = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1)
        self.relu = nn.ReLU()

    def forward(self, x):
        x = self.relu(self.body(x))
        if self.training:
            extra = self.relu(100 * self.auxiliary(x + x))
        y = self.head(self.relu(self.neck(x) + x))
        return (y, extra) if self.training else y.flatten(2)


def test_a_head_that_branches_on_training():
    model, x = calibrated(TwoHeads(), images()), images()
    evaluated = model(x)
    with warnings.catch_warnings(action="error"):
        trained, extra = model.train()(x)
    assert torch.equal(trained.flatten(2), evaluated)
    assert len(extra.unique()) > 256
    (trained.sum() + extra.sum()).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())

    proto = export(model, x).model
    assert model.training
    assert_mostly_same_codes(proto, model.eval(), images())


def test_each_pass_of_a_loop_has_its_own_range():
    def forward(self, x):
        for layer in self.layers:
            x = 30 * F.relu(layer(x))
        return x

    model = Lambda(forward, layers=nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3)))
    x = images()
    assert (calibrated(model, x)(x) - model(x)).norm() < 0.03 * model(x).norm()


def test_an_in_place_result_reaches_every_alias():
    def forward(self, x):
        y = self.conv(x)
        alias = y[:]
        y.relu_()
        return y, alias, self.last(y)

    model = Lambda(forward, conv=nn.Conv2d(3, 8, 1), last=nn.Conv2d(8, 1, 1))
    y, alias, _ = calibrated(model, images())(images())
    assert torch.equal(y, alias)
    assert len(y.unique()) <= 256


def gradients(model, x):
    model.zero_grad()
    model(x.clone().requires_grad_()).square().sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["module", "method"])
def test_checkpointing_keeps_the_gradients(reentrant, part):
    class Net(nn.Module):
        recompute = False

        def __init__(self):
            super().__init__()
            self.block, self.conv = Residual(3), nn.Conv2d(3, 3, 1)

        def both(self, x):
            return F.relu(self.conv(self.block(x)))

        def forward(self, x):
            step = self.block if part == "module" else self.both
            return checkpoint(step, x, use_reentrant=reentrant) if self.recompute else step(x)

    x = images()
    model = calibrated(Net(), x, activation_bits=3).train()
    if part == "module":
        del model.conv
    expected = gradients(model, x)
    model.recompute = True
    torch.testing.assert_close(gradients(model, x), expected)


def test_checkpointing_a_closure_is_refused():
    def forward(self, x):
        return checkpoint(lambda x: F.relu(self.conv(x)), x, use_reentrant=False)

    model = calibrated(Lambda(forward, conv=nn.Conv2d(3, 3, 1)), images()).train()
    with pytest.raises(QonnxError, match="Checkpoint a submodule"):
        model(images())


def test_an_interrupt_leaves_no_mode_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = calibrated(Residual(3), images()), images()
    expected = model(x)
    with model.bn2.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert not torch.overrides.has_torch_function((x,))
    assert torch.equal(model(x), expected)


SOURCE = """
import torch

class Net(torch.nn.Conv2d):
    def forward(self, x):
        {body}
"""


@pytest.fixture
def define(tmp_path, monkeypatch):
    def define(body):
        path = tmp_path / f"version{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(SOURCE.format(body=body))
        spec = importlib.util.spec_from_file_location("edited", path)
        monkeypatch.setitem(sys.modules, "edited", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["edited"])
        return sys.modules["edited"].Net

    return define


def test_a_saved_model_outlives_new_comments_and_notices_new_code(define):
    model, x = (
        calibrated(define("return torch.relu(super().forward(x))")(3, 4, 1), images()),
        images(),
    )
    expected, saved = model(x), pickle.dumps(model)
    define("# why\n        return torch.relu(  # so\n            super().forward(x),\n        )")
    assert torch.equal(pickle.loads(saved)(x), expected)
    define("y = super().forward(x)\n        return torch.relu(y)")
    with pytest.warns(UserWarning, match="calibration (never saw|placed no longer run)"):
        pickle.loads(saved)(x)


@pytest.mark.parametrize("training", [False, True])
def test_a_checkpoint_on_renamed_code_is_never_silent(define, training):
    old = define("y = super().forward(x)\n        return torch.relu(y)")(3, 4, 1)
    tensors = calibrated(old, images()).state_dict()
    new = define("z = super().forward(x)\n        return torch.relu(z)")(3, 4, 1)
    with pytest.warns(UserWarning, match="calibration.*quantize"):
        load_quantized(new, tensors).train(training)(images())


def new_convolution(model):
    model.block.conv1 = nn.Conv2d(8, 8, 3, padding=1)


def no_norm(model):
    model.block.bn2 = nn.Identity()


def norm_skipped(model):
    model.block.bn2.forward = nn.Identity().forward


@pytest.mark.parametrize(
    ("fuse", "lost"),
    [(new_convolution, "block.conv1"), (no_norm, "block.bn2"), (norm_skipped, "block.bn2")],
)
def test_fusing_after_quantize_is_never_silent(fuse, lost):
    model, x = calibrated(SmallResNet(), images()), images()
    fuse(model)
    with pytest.warns(UserWarning, match=f"no longer run.*{lost}"):
        model.train()(x)
    with warnings.catch_warnings(action="ignore"):
        assert re.search(f"warning .*no longer run.*{lost}", export(model, x).summary)


def test_a_block_that_training_skips_is_not_lost():
    def forward(self, x):
        x = self.a(x).relu()
        return self.c(x if self.training else self.block(x))

    model = Lambda(forward, a=nn.Conv2d(3, 3, 1), block=Residual(3), c=nn.Conv2d(3, 3, 1))
    qmodel = calibrated(model, images())
    with warnings.catch_warnings(action="error"):
        qmodel.train()(images())
        qmodel.c(images())
