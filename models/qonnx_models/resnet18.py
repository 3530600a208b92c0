"""Quantize a pretrained ResNet-18, export it, and check it. Downloads its weights (47 MB).

python -m qonnx_models.resnet18 [FILE]
"""

import argparse
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from qonnx_models.photos import crops
from qonnx_runtime import Session
from qonnx_torch import export_quantized, quantize, validate_parity


def pretrained() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def calibration_batches() -> tuple[Tensor, ...]:
    return crops(64, seed=0).split(8)


def agreement(model: nn.Module, path: Path, count: int = 250) -> tuple[float, int]:
    """The share of unseen crops that the file classifies as `model` does, and how many counted.

    Only crops to whose class `model` gives a probability over 0.5 count.
    """
    session, same = Session(path), []
    with torch.no_grad():
        for batch in crops(count, seed=1).split(10):
            probability, label = model(batch).softmax(1).max(1)
            sure = probability > 0.5
            if sure.any():
                same += list(session.run(batch[sure].numpy())[0].argmax(1) == label[sure].numpy())
    return sum(same) / len(same), len(same)


def main(path: Path) -> None:
    model = pretrained()
    qmodel = quantize(model, calibration_batches())
    export_quantized(qmodel, (crops(1, seed=2),), path)
    print(report := validate_parity(qmodel, path, (crops(2, seed=3),)))
    share, count = agreement(model, path)
    print(f"Top-1 agrees with float on {share:.1%} of the {count} unseen crops that it is sure of.")
    if not report.ok:
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=Path("resnet18.onnx"))
    main(parser.parse_args().file)
