"""Small models, and independent ways to look at a file: stock onnx and onnxruntime only."""

import platform
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qonnx_runtime import QonnxError
from qonnx_runtime._backends.cuda import provider
from qonnx_runtime._backends.library import cpu_support
from qonnx_torch import export_quantized, quantize
from qonnx_torch._layers.functional import fake_quantize
from qonnx_torch._quantize.checkpoints.state import get_max_code, recipes

INSTRUCTION_SETS = cpu_support().runnable


needs_tuned_kernels = pytest.mark.skipif(
    cpu_support().is_arm or not cpu_support().is_tuned,
    reason="Session leaves these nodes to onnxruntime here",
)


def force_instruction_set(name, monkeypatch):
    monkeypatch.setenv("QONNX_ISA", name)
    assert cpu_support().instruction_set == name


def require_gpu():
    try:
        provider.require_device("cuda")
    except QonnxError as error:
        pytest.skip(str(error))


def export(model, *args, **options):
    return export_quantized(model, args, verbose=False, **options)


def without_the_check(patch):
    """Lets export write a file that is wrong."""
    patch.setattr("qonnx_torch._export.api.check", lambda *_: None)
    patch.setattr("qonnx_torch._export.summary.Summary.text", lambda *_: "")


def calibrated(model, *args, **options):
    return quantize(model.eval(), [args], verbose=False, **options)


def tops(model):
    """The largest code of each activation that `quantize` added."""
    return {
        ".".join(filter(None, (path, name))): int(get_max_code(module, name))
        for path, module, recipe in recipes(model)
        for name in recipe["activations"]
    }


def relative_error(a, b):
    return float(((a - b).norm() / b.norm()).detach())


def run_stock(proto, *args):
    session = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = {info.name: np.asarray(x) for info, x in zip(session.get_inputs(), args, strict=True)}
    return session.run(None, feeds)


def run_as_written(proto, x):
    """Node by node, so that no integer kernel takes part."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {session.get_inputs()[0].name: np.asarray(x)})


_RUN_FILE = """
import sys, numpy, onnxruntime
model, x, y, runner = sys.argv[1:]
if runner == "Session":
    from qonnx_runtime import Session
    outputs = Session(model).run(numpy.load(x))
else:
    options = onnxruntime.SessionOptions()
    if runner.endswith(".so"):
        options.register_custom_ops_library(runner)
    session = onnxruntime.InferenceSession(model, options)
    outputs = session.run(None, {session.get_inputs()[0].name: numpy.load(x)})
numpy.save(y, outputs[0])
"""


def emulator():
    """The command for a CPU without VNNI, whose kernels saturate."""
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs x86-64 and qemu-user")
    return ["qemu-x86_64", "-cpu", "Haswell"]


def on_haswell(proto, x, folder, runner="onnxruntime"):
    paths = [folder / name for name in ("m.onnx", "x.npy", "y.npy")]
    onnx.save(proto, paths[0])
    np.save(paths[1], x.numpy())
    command = [*emulator(), sys.executable, "-c", _RUN_FILE, *paths, runner]
    subprocess.run(command, check=True, capture_output=True)
    return np.load(paths[2])


def operators(proto):
    return Counter(node.op_type for node in proto.graph.node)


def all_operators(proto):
    """With the functions inlined."""
    return operators(onnx.inliner.inline_local_functions(proto))


def optimized_operators(proto):
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.log_severity_level = 3
        ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        nodes = list(onnx.load(options.optimized_model_filepath).graph.node)
    for node in nodes:
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return Counter(node.op_type for node in nodes)


def constants(proto):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def integer_weights(proto):
    return [a for a in constants(proto).values() if a.ndim > 1 and a.dtype.kind in "iu"]


def with_constant(proto, name, change):
    """A copy of `proto` in which `change` has been applied to one initializer."""
    edited = onnx.load_model_from_string(proto.SerializeToString())
    (tensor,) = (tensor for tensor in edited.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array), array.dtype), name))
    return edited


def eager(model, *args):
    with torch.no_grad():
        return model(*(x.clone() for x in args)).numpy()


def threshold_probes(model, low, high, count):
    """Both neighbours of each of the model's thresholds, its levels, and random values.

    The model takes [rows, channels]. A sweep of `count` points finds each jump, and bisection in
    eager PyTorch narrows it to two adjacent floats.
    """
    sweep = low + (high - low) * torch.linspace(0, 1, count + 1)[:, None]
    y = torch.from_numpy(eager(model, sweep))
    least = y.diff(dim=0).abs().amax(0) / 32
    jumps = (y.diff(dim=0).abs() > least).any(1)
    left, right, start = sweep[:-1][jumps], sweep[1:][jumps], y[:-1][jumps]
    for _ in range(170):
        middle = (left + right) / 2
        is_open = ((left < middle) & (middle < right)).any(1)
        before = (torch.from_numpy(eager(model, middle[is_open])) - start[is_open]).abs() <= least
        left[is_open] = torch.where(before, middle[is_open], left[is_open])
        right[is_open] = torch.where(before, right[is_open], middle[is_open])
    assert len(left)
    return torch.cat([left, right, y.unique(dim=0), 5 * torch.randn(999, len(low))])


def assert_same_floats(proto, model, *args):
    np.testing.assert_allclose(run_stock(proto, *args)[0], eager(model, *args), rtol=0, atol=2e-5)


def assert_mostly_same_codes(proto, model, *args, share=0.02, steps=1):
    """A rounding tie moves an output by a step. A wrong scale, bias or rounding moves most of them.

    `share` of the outputs may move, by `steps` at most. More than one is justified only where later
    layers magnify a flipped code. A step is the gap between PyTorch's own levels. In an output that
    is finer, or on no grid, a flip shows as a step of the 7-bit codes before it.
    """
    expected = eager(model, *args)
    extent, gaps = np.ptp(expected), np.diff(np.unique(expected))
    step = max(gaps[gaps > 1e-5 * extent].min(), extent / 127)
    errors = np.abs(run_stock(proto, *args)[0] - expected)
    assert np.mean(errors > extent / 510) <= share  # Half a step of 8 bits.
    assert errors.max() <= steps * step + 1e-5 * extent


class Lambda(nn.Module):
    """`function(self, *inputs)` as a model, with `parts` as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def rounded(x, scale, qmin=-128, qmax=127):
    return fake_quantize(x, *map(torch.tensor, (scale, float(qmin), float(qmax))), "q")


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    for tensor in (norm.weight, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    for tensor in (norm.bias, norm.running_mean):
        tensor.data.normal_(0, 0.2)
    return norm


class Residual(nn.Module):
    """Uses one in-place ReLU twice and adds in place, as torchvision's block does."""

    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = batch_norm(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = batch_norm(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        y += x
        return self.relu(y)


class SmallResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), batch_norm(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = Residual(8)
        self.head = nn.Linear(8, 5)

    def features(self, x):
        return F.adaptive_avg_pool2d(self.block(self.stem(x)), 1).flatten(1)

    def forward(self, x):
        return self.head(self.features(x))


def images(batch=4, size=12):
    return torch.randn(batch, 3, size, size)
