"""Count the Arm instructions of `Session` and of stock onnxruntime, and compare their bits.

Both are the real aarch64 code, under qemu 7. This needs what .ci/check-arm needs, and
PYTHONPATH=tests.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.speed.arm.layers import LAYERS, nothing
from benchmarks.targets import Targets

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# For each instruction set: qemu's CPU, and the part number by which onnxruntime picks kernels.
CPUS = {
    "neondot": ("neoverse-n1", 0xD0C),
    "neoni8mm": ("max,sve=off,sme=off,pauth=off", 0xD40),
}


def run(*command: object, **options) -> subprocess.CompletedProcess:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, **options)


def prepare(python: Path, work: Path) -> None:
    """Leaves the packages, with kernels for Arm, in `work`."""
    if not (python / "run").exists():
        run(ROOT / ".ci/foreign-python", "linux-aarch64", python)
    build = ROOT / "build/arm"
    settings = "SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "BUILD_TYPE=Release"
    settings += ("CXX_COMPILER=aarch64-linux-gnu-g++",)
    options = ["-DQONNX_CUDA=OFF", *(f"-DCMAKE_{each}" for each in settings)]
    run("cmake", "-S", ROOT / "custom_ops", "-B", build, *options)
    run("cmake", "--build", build, "-j2")
    for package in ("core/qonnx_core", "runtime/qonnx_runtime"):
        shutil.copytree(ROOT / package, work / Path(package).name)
    shutil.copy(build / "libqonnx_kernels.so", work / "qonnx_runtime")
    run("cc", "-O2", "-shared", "-fPIC", HERE / "counter.c", "-o", work / "counter.so")
    shutil.copytree(python / "root", work / "root", symlinks=True)


def count(name: str, files: list[Path], python: Path, work: Path) -> np.ndarray:
    """For each file, the instructions of one run: onnxruntime's, and ours."""
    cpu, part = CPUS[name]
    cores = (python / "root/proc/cpuinfo").read_text()
    (work / "root/proc/cpuinfo").write_text(cores.replace("0xd03", hex(part)))
    qemu = "qemu-aarch64", "-cpu", cpu, "-L", work / "root", "-plugin", work / "counter.so"
    variables = {"PYTHONPATH": f"{work}:{python}/site", "QONNX_ISA": name}
    command = *qemu, python / "python/bin/python", HERE / "guest.py", *files
    marks = run(*command, env=os.environ | variables).stdout.split()
    return np.array(marks[-4 * len(files) :], np.int64).reshape(-1, 4)[:, 1::2]


def write(model: onnx.ModelProto, path: Path) -> Path:
    kind = model.graph.input[0].type.tensor_type
    shape, random = [axis.dim_value or 1 for axis in kind.shape.dim], np.random.default_rng(0)
    is_float = kind.elem_type == onnx.TensorProto.FLOAT
    x = random.random(shape, np.float32) if is_float else random.integers(0, 256, shape, np.uint8)
    np.save(path.with_suffix(".npy"), x)
    onnx.save(model, path)
    return path


def main(work: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="models of one input, to count as well")
    parser.add_argument("--sets", nargs="+", choices=CPUS, default=list(CPUS))
    parser.add_argument("--python", type=Path, default=ROOT / "build/python/linux-aarch64")
    given = parser.parse_args()
    models = {label: build() for label, build in LAYERS.items()}
    models |= {path.stem: onnx.load(path) for path in given.files}
    files = [write(m, work / f"{i}.onnx") for i, m in enumerate([nothing(), *models.values()])]
    prepare(given.python.resolve(), work)
    targets = Targets("onnxruntime's instructions over ours. Nothing is timed.")
    for name in given.sets:
        # The first is what Python takes for any call.
        overhead, *counts = count(name, files, given.python.resolve(), work)
        for label, (stock, ours) in zip(models, counts - overhead, strict=True):
            targets.at_least(f"{name}: {label}, {stock / 1e6:.2f} million", stock / ours, 1)
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
