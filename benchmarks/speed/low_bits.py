"""An untrained ResNet-18 at few bits, with an 8-bit stem and head, against our W8A8 file.

python -m benchmarks.speed.low_bits [FOLDER]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.export.families import FAMILIES, warmed_up
from benchmarks.speed.runtimes import on_session
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_torch import Rule, export_quantized, quantize

FAMILY = FAMILIES["resnet"].at(224)
# The bits of the weights and of the activations, and the target.
KINDS = {
    "W8A8": (8, 8, None),
    "W4A4": (4, 4, 1.4),
    "W2A2": (2, 2, None),
    "ternary on 2 bits": ("ternary", 2, None),
    "W1A2": (1, 2, None),
    "W1A1": (1, 1, 2),
}


def file_of(kind: str, folder: Path) -> Path:
    if not (path := folder / f"{kind}.onnx").exists():
        model, x = warmed_up(FAMILY.build(), FAMILY), FAMILY.inputs(2, 0)
        rules = dict.fromkeys(("conv1", "fc"), Rule(weight_bits=8, activation_bits=8))
        bits = dict(zip(("weight_bits", "activation_bits"), KINDS[kind], strict=False))
        options = {"rules": rules, "rounding": "nearest", "min_sqnr": 0, "verbose": False}
        export_quantized(quantize(model, [x], **bits, **options), (x,), path, verbose=False)
    return path


def main(folder: Path) -> None:
    targets, x = Targets(), np.asarray(FAMILY.inputs(1, 1))
    start = partial(on_session, x=x, threads=1)
    times = median_times({kind: start(file_of(kind, folder)) for kind in KINDS}, 8)
    for kind, (*_, goal) in list(KINDS.items())[1:]:
        report = partial(targets.at_least, target=goal) if goal else targets.note
        report(f"{kind}, against W8A8", times["W8A8"] / times[kind])
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
