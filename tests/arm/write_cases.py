"""For .ci/check-arm: files with weights of -128, and the results that they have to give."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from helpers import calibrated, export, run_as_written
from lowest_weights import exported_model, images_with_lowest_codes, peer_file
from qonnx_runtime._cli.main import main
from qonnx_torch import Rule

folder, x = Path(sys.argv[1]), images_with_lowest_codes()
np.save(folder / "x.npy", x.numpy())
files = {
    f"{kind}-{np.dtype(codes)}": peer_file(kind, codes)
    for kind in ("dense", "depthwise", "matmul")
    for codes in (np.uint8, np.int8)
}
for target in ("onnxruntime", "arm"):
    reference = folder / f"for-{target}.npz"
    files[f"for-{target}"] = export(exported_model(), x, target=target, reference=reference).model
rows = torch.randn(5, 64)
for bits in (4, 8):
    rules = {"*": Rule(weight_bits=bits, group_size=32)}
    model = calibrated(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 9)), rows, rules=rules)
    export(model, rows, f=folder / f"blocks-{bits}.onnx", reference=folder / f"blocks-{bits}.npz")
for name, proto in files.items():
    onnx.save(proto, folder / f"{name}.onnx")
    np.save(folder / f"{name}.npy", run_as_written(proto, x)[0])
# No node of this one is then ours, so it runs without the library.
os.environ["QONNX_ISA"] = "portable"
assert main(["compile", str(folder / "depthwise-int8.onnx"), str(folder / "compiled.onnx")]) == 0
