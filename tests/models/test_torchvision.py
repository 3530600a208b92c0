"""torchvision's quantizable networks, through PyTorch's own flows."""

import numpy as np
import pytest
import torch
import torch.ao.quantization as tq
import torchvision
from torch import nn

from frontends import integer_layers, through_pt2e
from helpers import eager, export, optimized_operators, run_stock
from qonnx_models.photos import crops
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.pipeline import trace

pytestmark = pytest.mark.slow


def warmed_up(name, quantizable):
    """Fresh weights give logits near 1e-10 until BatchNorm has seen photos."""
    model = getattr(torchvision.models.quantization if quantizable else torchvision.models, name)()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(crops(16, seed=0, size=64))
    return model


def through_eager_qat(name):
    model = warmed_up(name, quantizable=True)
    model.fuse_model(is_qat=True)
    model.qconfig = tq.get_default_qat_qconfig("fbgemm")
    model = tq.prepare_qat(model)
    with torch.no_grad():
        model(crops(16, seed=0, size=64))
    return model.eval().apply(tq.disable_observer)


FLOWS = {
    "prepared": through_eager_qat,
    "converted": lambda name: tq.convert(through_eager_qat(name)),
    "pt2e": lambda name: through_pt2e(warmed_up(name, False), crops(16, seed=0, size=64)),
}


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(("name", "layers"), [("resnet18", 21), ("mobilenet_v3_large", 64)])
def test_parity_holds_and_the_layers_run_in_integers(name, layers, flow, monkeypatch):
    traces = []

    def remembered(reference: Reference, *args, **options):
        traces.append(trace(reference, *args, **options))
        return traces[-1]

    monkeypatch.setattr("qonnx_torch._export.pipeline.trace", remembered)
    model, x = FLOWS[flow](name), crops(4, seed=1, size=64)
    result = export(model, x, strict=True, dynamic_shapes={})
    assert result.parity.ok
    assert (
        min(len(np.unique(recorded.codes)) for recorded in traces[0][2].activations.values()) >= 8
    )
    # Before `convert`, no quantizer follows a global pool, so the layer after each gets floats.
    after_pools = {"resnet18": 1, "mobilenet_v3_large": 9}[name] if flow == "prepared" else 0
    assert integer_layers(result.model) == layers - after_pools
    assert "ConvInteger" not in optimized_operators(result.model)
    actual, expected = run_stock(result.model, x)[0], eager(model, x)
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.8
