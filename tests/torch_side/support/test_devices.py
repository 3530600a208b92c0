"""Models that live on a GPU, as far as that shows without one."""

import argparse
import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers import Lambda, SmallResNet, assert_same_floats, calibrated, export, images, run_stock
from qonnx_torch import PACT, as_deployed, validate_parity
from qonnx_torch._layers.dynamic import dynamic_steps
from qonnx_torch._quantize.training import weights

aten = torch.ops.aten


def ramp(device_of):
    def forward(self, x):
        return self.pact(x + torch.arange(4, device=device_of(self)).to(device_of(self)))

    return forward


@pytest.mark.parametrize("device", ["cuda:1", torch.device("mps")])
def test_a_model_that_remembers_its_device_exports(device):
    x = torch.randn(2, 4)
    on_the_cpu = Lambda(ramp(lambda self: "cpu"), pact=PACT(4, 3.0))
    for model in (
        Lambda(ramp(lambda self: self.device), pact=PACT(4, 3.0), device=device),
        Lambda(
            ramp(lambda self: self.args.device),
            pact=PACT(4, 3.0),
            args=argparse.Namespace(device=device),
        ),
    ):
        assert_same_floats(export(model, x).model, on_the_cpu, x)
        assert getattr(model, "args", model).device == device


def test_a_graph_that_names_a_gpu_exports():
    model, x = Lambda(ramp(lambda self: "cpu"), pact=PACT(4, 3.0)), torch.randn(2, 4)
    program = torch.export.export(model, (x,))
    nodes = [node for node in program.graph.nodes if "device" in node.kwargs]
    assert nodes
    for node in nodes:
        node.update_kwarg("device", torch.device("cuda:0"))
    assert_same_floats(export(program, x).model, model, x)
    assert all(node.kwargs["device"].type == "cuda" for node in nodes)


def test_the_default_device_changes_nothing():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), images()
    expected = calibrated(model, x)
    # A tensor on "meta" has no values, so none may be made there.
    with torch.device("meta"):
        with torch.no_grad():
            model = calibrated(model, x)
            assert model(x).equal(expected(x))
        proto = export(model, x).model
        assert validate_parity(model, proto, (x,)).ok
        deployed = as_deployed(model, (x,))
    assert (deployed(x).numpy() == run_stock(proto, x)[0]).all()


class GpuHazards(TorchDispatchMode):
    """Lists the calls that would round otherwise on CUDA, wait for it, or fail on MPS."""

    def __init__(self):
        super().__init__()
        self.found, self.divisions = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if function.overloadpacket in (aten.div, aten.div_):
            self.divisions += 1
            if isinstance(args[1], int | float) and math.frexp(args[1])[0] != 0.5:
                self.found.append(f"division by {args[1]}")
        if function.overloadpacket in (aten.lift_fresh, aten._local_scalar_dense, aten.histc):
            self.found.append(str(function))
        if any(x.dtype == torch.float64 and x.device.type == "mps" for x in tensors):
            self.found.append(f"float64 from {function}")
        return result


@pytest.mark.parametrize(
    "options",
    [{}, {"target": "tensorrt"}, {"weight_bits": 4, "activation_bits": 4}, {"weight_bits": 2}],
    ids=str,
)
def test_a_training_step_rounds_alike_on_a_gpu_and_never_waits(options):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), PACT(4, 2.0), nn.Conv2d(8, 8, 3), nn.ReLU())
    model, x = calibrated(model.append(nn.Conv2d(8, 4, 1)), images(), **options).train(), images()
    with GpuHazards() as hazards:
        model(x).sum().backward()
    assert hazards.divisions
    assert not hazards.found


def test_steps_are_found_on_mps_without_float64():
    with FakeTensorMode(), GpuHazards() as hazards:
        rows = torch.empty(8, 32, device="mps")
        steps = weights._mean_size(rows, 0), weights._sawb_clip(rows, 3.0, 2.0)
        steps += dynamic_steps(rows, rows, 255)
    assert {step.device.type for step in steps} == {"mps"}
    assert not hazards.found


def test_calibration_runs_under_deterministic_algorithms():
    """On CUDA, `histc` raises under them."""
    with GpuHazards() as hazards:
        calibrated(SmallResNet(), images())
    assert str(aten.histc.default) not in hazards.found
