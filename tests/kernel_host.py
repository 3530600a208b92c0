"""Build the kernel library and the test host, and run cases through them without onnxruntime."""

import io
import os
import subprocess
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).parents[1] / "custom_ops"
NVCC = ["nvcc", "-std=c++17", "-O3", f"-I{SOURCE}", f"--options-file={SOURCE}/cuda/exact.flags"]
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 6: "i4", 7: "i8", 10: "f2"}


def build(folder, *settings):
    """With CMake. Returns the host's command, but for its mode."""
    subprocess.run(["cmake", "-S", SOURCE, "-B", folder, *settings], check=True)
    targets = ["--target", "qonnx_kernels", "qonnx_host"]
    subprocess.run(["cmake", "--build", folder, "-j2", *targets], check=True)
    return [folder / "qonnx_host", folder / "libqonnx_kernels.so"]


def portable_sources():
    """The library without CUDA, for a build that names no instruction set."""
    sources = [*SOURCE.glob("cpu/**/*.cc"), *SOURCE.glob("ops/*.cc")]
    return [path for path in sources if not path.stem.endswith("_table")]


def build_library_for_gpu(folder, architecture):
    """With nvcc alone, and so with the portable CPU kernels."""
    library, sources = (
        folder / "libqonnx_kernels.so",
        [*portable_sources(), SOURCE / "cuda/launch.cu"],
    )
    options = [f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run([*NVCC, *options, *sources, "-o", library], check=True)
    return library


def build_for_gpu(folder, architecture="native"):
    """Returns the host's command, but for its mode."""
    host = folder / "qonnx_host"
    sources = [SOURCE / "tests/host" / name for name in ("main.cc", "gpu_memory.cu")]
    options = [f"-arch={architecture}", "-DQONNX_HOST_GPU"]
    subprocess.run([*NVCC, *options, *sources, "-o", host], check=True)
    return [host, build_library_for_gpu(folder, architecture)]


def run(command, cases, unaligned=False, **environment):
    """For each case an array, an error's text, or the milliseconds for it and for a copy."""
    random, request = np.random.default_rng(0), io.BytesIO()

    def line(*words):
        request.write(" ".join(map(str, words)).encode() + b"\n")

    for case in cases:
        # Either all tensors start at one offset, or each at its own.
        offsets = random.integers(0, 16 if unaligned else 1, len(case.inputs) + 1)
        offsets = offsets if random.integers(2) else np.full_like(offsets, offsets[0])
        if unaligned and case.op == "CachedAttention":
            offsets[3:4] &= ~3  # The bytes of its cache hold floats.
        for name, value in case.attributes.items():
            if isinstance(value, float):
                line("float", name, np.float32(value).view(np.uint32))
            else:
                line("ints", name, np.size(value), *np.ravel(value))
        for x, offset in zip(case.inputs, offsets, strict=False):
            kind = next(number for number, dtype in _TYPES.items() if x.dtype == dtype)
            line("input", kind, x.ndim, *x.shape, offset)
            request.write(x.tobytes())
        line("run", case.op, offsets[-1])
    done = subprocess.run(
        command, input=request.getvalue(), capture_output=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    answers = io.BytesIO(done.stdout)
    return [_answer(answers) for _ in cases]


def _answer(answers):
    word, rest = answers.readline().decode().strip().split(" ", 1)
    if word != "output":
        return tuple(map(float, rest.split())) if word == "time" else rest
    kind, _, *shape = map(int, rest.split())
    y = np.empty(shape, _TYPES[kind])
    answers.readinto(y.reshape(-1).view(np.uint8))
    return y


def check(command, cases, **options):
    assert cases
    for case, actual in zip(cases, run(command, cases, **options), strict=True):
        case.check(actual)
