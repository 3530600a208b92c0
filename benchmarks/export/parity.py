"""What the parity check costs, and that it raises no false alarm on the example models."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
from torch import nn

from benchmarks.targets import Targets
from qonnx_models import adain, detector, digits, mobilenet, research_pact, resnet18, span
from qonnx_models.photos import crops
from qonnx_torch import export_quantized, quantize, validate_parity


def seconds(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cost(targets: Targets, path: Path) -> None:
    model, x = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), crops(8, seed=1)
    qmodel = quantize(model, crops(8, seed=0).split(2), verbose=False)
    export_quantized(qmodel, (x[:2],), path, verbose=False)
    checking = seconds(lambda: validate_parity(qmodel, path, (x,)).assert_ok())
    with torch.no_grad():
        passes = [min(seconds(lambda m=m: m(x)) for _ in range(3)) for m in (qmodel, model)]
    targets.at_most("checking ResNet-50 on 8 images, in forward passes", checking / passes[0], 30)
    targets.note("the same, in passes of the float model", checking / passes[1])

    resident = []

    def batches():
        for seed in range(12):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident.append(pages * resource.getpagesize())
            yield crops(2, seed)

    validate_parity(qmodel, path, batches=batches()).assert_ok()
    targets.at_most("memory at batch 12 against batch 4", resident[-1] / resident[3], 1.05)
    command = [sys.executable, "-m", "qonnx_runtime", "inspect", "--help"]
    start = min(
        seconds(lambda: subprocess.run(command, capture_output=True, check=True)) for _ in range(3)
    )
    targets.at_most("seconds for the qonnx command to start", start, 1)


def false_alarms(targets: Targets) -> None:
    plain = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU())
    examples = {
        "digits": (digits.DigitsNet(4), (1, 8, 8)),
        "mobilenet": (mobilenet.mobilenet(), (1, 8, 8)),
        "research_pact": (research_pact.with_floor_pact(plain, 4, 1.0), (1, 8, 8)),
        "adain": (adain.Generator(), (16,)),
        "detector": (detector.Detector(), (1, 64, 64)),
        "span": (span.Span(16, 3, 4.0), (3, 24, 24)),
        "resnet18": (resnet18.pretrained(), (3, 96, 96)),
    }
    for name, (model, shape) in examples.items():
        x = torch.rand(16, *shape)
        torch.optim.swa_utils.update_bn([x], model)
        model = (
            model.eval() if name == "research_pact" else quantize(model.eval(), [x], verbose=False)
        )
        proto = export_quantized(model, (x[:2],), verbose=False).model
        seeded = (torch.rand(4, *shape, generator=torch.manual_seed(seed)) for seed in range(20))
        report = validate_parity(model, proto, batches=seeded)
        targets.at_least(f"{name} passes on 20 seeds", report.ok, 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    targets = Targets()
    with tempfile.TemporaryDirectory() as temporary:
        cost(targets, Path(temporary, "model.onnx"))
    false_alarms(targets)
    targets.finish()
