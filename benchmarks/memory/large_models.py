"""Export's peak memory against the model's own, and a file past ONNX's 2 GB, run and verified.

python -m benchmarks.memory.large_models [CASE]

It needs 8 GB of memory, and 12 GB of disk in TMPDIR.
"""

import ctypes
import gc
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks.targets import Targets
from qonnx_models.research_pact import with_floor_pact
from qonnx_runtime import Session
from qonnx_runtime._cli.main import main as qonnx
from qonnx_torch import export_quantized, quantize


def stack(depth: int, width: int = 2048) -> nn.Module:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers).eval()


def at_8_bits() -> tuple[nn.Module, torch.Tensor]:
    x = torch.randn(4, 2048)
    return quantize(stack(32), [x], ranges="min_max", verbose=False), x


def own_quantizers() -> tuple[nn.Module, torch.Tensor]:
    return with_floor_pact(stack(32)), torch.randn(4, 2048)


def past_2_gb() -> tuple[nn.Module, torch.Tensor]:
    """Most of it stays in float, which is the hardest case for memory."""
    x, model = torch.randint(150_000, (4,)), nn.Sequential(nn.Embedding(150_000, 2048), stack(62))
    rules = {"0": "float", "1": "float", "1.0": "static", "1.2": "static"}
    return quantize(model, [x], rules=rules, ranges="min_max", verbose=False), x


CASES = {case.__name__: case for case in (at_8_bits, own_quantizers, past_2_gb)}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name: str, folder: Path) -> None:
    targets, path, reference = Targets(name), folder / "model.onnx", folder / "reference.npz"
    # The first export loads PyTorch's exporter.
    export_quantized(quantize(stack(1, 8), [torch.randn(2, 8)], verbose=False), verbose=False)
    model, x = CASES[name]()
    own = sum(tensor.nbytes for tensor in model.state_dict().values())
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    export_quantized(model, (x,), path, reference=reference, verbose=False)
    peak = own + resident("VmHWM") - before
    targets.at_most(f"peak memory, the model included, over its {own / 1e9:.2f} GB", peak / own, 3)
    if name == "past_2_gb":
        size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
        targets.at_least("GiB in the file and its data", size / 2**30, 2)
        with torch.no_grad():
            expected = model(x)
        error = (torch.from_numpy(Session(path).run(x.numpy())[0]) - expected).norm()
        targets.at_most("relative error of Session", float(error / expected.norm()), 0.02)
        targets.at_most(
            "exit status of qonnx verify", qonnx(["verify", str(path), str(reference)]), 0
        )
    targets.finish()


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(
            max(subprocess.call([sys.executable, "-m", __spec__.name, name]) for name in CASES)
        )
    with tempfile.TemporaryDirectory() as temporary:
        measure(sys.argv[1], Path(temporary))
