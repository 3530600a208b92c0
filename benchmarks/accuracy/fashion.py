"""A small ResNet on Fashion-MNIST at 8, 4 and 2 bits, beside onnxruntime's tool and Brevitas.

python -m benchmarks.accuracy.fashion [FILE]

FILE keeps the float weights between runs.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks import peers
from benchmarks.accuracy.fashion_data import fit, load, small_resnet
from benchmarks.targets import Targets
from qonnx_runtime import Session
from qonnx_torch import export_quantized, quantize

# For each bit width: the epochs and the rate of its training, and the points that it may lose.
TRAINING = {4: (1, 1e-3, 1), 2: (2, 3e-3, 3)}


def main(folder: Path, weights: Path) -> None:
    torch.manual_seed(0)
    targets, model, path = Targets(), small_resnet(), folder / "ours.onnx"
    if not weights.exists():
        torch.save(fit(model, epochs=6, rate=5e-3).state_dict(), weights)
    model.eval().load_state_dict(torch.load(weights))
    batches, (images, labels) = load("train")[0][:1024].split(64), load("t10k")

    def accuracy(source: nn.Module | Path) -> float:
        """That of a file. A quantized module is exported first."""
        if isinstance(source, nn.Module):
            export_quantized(source, (images[:8],), source := path, verbose=False)
        session = Session(source)
        logits = [torch.from_numpy(session.run(x.numpy())[0]) for x in images.split(500)]
        return 100 * (torch.cat(logits).argmax(1) == labels).double().mean().item()

    plain, sizes = folder / "float.onnx", ({0: "batch"},)
    torch.onnx.export(model, batches[:1], plain, dynamic_shapes=sizes, verbose=False)
    targets.at_least("float, in percent", best := accuracy(plain), 91)
    targets.at_most("8 bits: points lost", best - accuracy(quantize(model, batches)), 0.3)
    feeds = [{"input": batch.numpy()} for batch in batches]
    for peer, results in (
        ("onnxruntime", peers.by_onnxruntime(plain, feeds)),
        ("Brevitas", peers.by_brevitas(model, batches)),
    ):
        if scores := [accuracy(result) for _, result in results]:
            targets.note(f"8 bits: points lost by {peer}", best - max(scores))

    for bits, (epochs, rate, target) in TRAINING.items():
        ours = fit(quantize(model, batches, weight_bits=bits, activation_bits=bits), epochs, rate)
        targets.at_most(f"{bits} bits, trained: points lost", best - accuracy(ours), target)
        if peers.ENABLED:
            theirs = fit(peers.for_training(model, batches, bits, outer=("0", "8")), epochs, rate)
            targets.note(f"{bits} bits, trained: points lost by Brevitas", best - accuracy(theirs))
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), Path(sys.argv[1] if sys.argv[1:] else Path(temporary, "float.pt")))
