"""SPAN and the detector at 8 bits, beside onnxruntime.quantization and Brevitas."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from benchmarks import peers
from benchmarks.targets import Targets
from qonnx_models import detector, span
from qonnx_models.scenes import mean_average_precision, scenes
from qonnx_runtime import Session
from qonnx_torch import export_quantized, quantize


def compare(
    label: str,
    model: nn.Module,
    batches: tuple[torch.Tensor, ...],
    x: torch.Tensor,
    score: Callable[[torch.Tensor], float],
    allowed: float,
) -> None:
    def measured(source: nn.Module | Path) -> float:
        if isinstance(source, nn.Module):
            return score(source(x).detach())
        session = Session(source)
        return score(torch.from_numpy(session.run(x.numpy())[0]))

    sizes = ({0: "n", 2: "height", 3: "width"} if label.startswith("SPAN") else {0: "n"},)
    with tempfile.TemporaryDirectory() as folder:
        ours, plain = Path(folder, "ours.onnx"), Path(folder, "float.onnx")
        export_quantized(
            model, batches[:1], plain, dynamic_shapes=sizes, input_names=["x"], verbose=False
        )
        targets.note(f"{label} in float", best := measured(plain))
        export_quantized(
            quantize(model, batches), batches[:1], ours, dynamic_shapes=sizes, verbose=False
        )
        targets.at_most(f"{label} lost", best - measured(ours), allowed)
        for peer, results in (
            ("onnxruntime", peers.by_onnxruntime(plain, [{"x": b.numpy()} for b in batches])),
            ("Brevitas", peers.by_brevitas(fused_for_good(model, x[:1]), batches)),
        ):
            if scores := [measured(result) for _, result in results]:
                targets.note(f"{label} lost by {peer}", best - max(scores))


def fused_for_good(model: nn.Module, x: torch.Tensor) -> nn.Module:
    """Brevitas would calibrate the branches, which eval mode does not run."""
    model(x)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, span.BranchedConv):
                setattr(parent, name, child.fused)
    return model


if __name__ == "__main__":
    targets = Targets()
    small, large = span.pairs(16, seed=0, size=96, unseen=True)
    model, batches = span.trained(steps=1000), span.calibration_batches()
    compare("SPAN: dB", model, batches, small, lambda y: span.psnr(y, large), 0.2)
    images, objects = scenes(500, seed=0, unseen=True)
    model, batches = detector.trained(steps=600), detector.calibration_batches()
    compare(
        "detector: mAP", model, batches, images, lambda y: mean_average_precision(y, objects), 1
    )
    targets.finish()
