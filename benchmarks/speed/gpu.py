"""Everything that takes a GPU: the kernels' bits, compute-sanitizer, speed, and `Session`.

The kernels' part needs nvcc, a driver and NumPy, and any PyTorch to time cuDNN beside them. What
lacks its means is skipped, and says so.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))

import kernel_host  # noqa: E402
from benchmarks.speed.gpu_convolutions import check_convolutions  # noqa: E402
from benchmarks.targets import Targets  # noqa: E402
from kernel_cases import ON_CUDA, cases_of  # noqa: E402
from kernel_cases.arithmetic import grids, multiplied  # noqa: E402
from kernel_cases.case import IDENTITY, Case, codes  # noqa: E402

SHAPE = (64, 64, 256, 256)  # 256 Mi elements


def large_cases() -> Iterator[tuple[str, Case]]:
    """Each reads 256 MB."""
    random = np.random.default_rng(0)
    pact = {"axis": 1, "half": 0.0, "top": 15.0, "zero": 0.0}
    for dtype in (np.float32, np.float16):
        x = random.standard_normal((64 // np.dtype(dtype).itemsize, *SHAPE[1:]), np.float32)
        x = x.astype(dtype)
        for op in ("HardSigmoid", "HardSwish"):
            yield f"{op}, {x.dtype}", Case(op, [x])
        for count in (1, 64):
            steps = [np.full(count, 0.25, np.float32)] * 4
            yield f"Pact with {count} bounds, {x.dtype}", Case("Pact", [x, *steps], None, pact)
    x, small, table = codes(random, *SHAPE), codes(random, 64, 64, 1, 1), codes(random, 256)
    both = grids(random, "mul") | grids(random, "add") | {"product_second": 0}
    yield "Table", Case("Table", [x, table])
    yield "the squeeze-and-excite gate", Case("IntegerMul", [x, small, table], None, both)
    yield "AdaIN", Case("IntegerMulAdd", [x, small, small, table], None, both)
    yield "SPAN's gate", Case("IntegerAddMul", [x, x, x, table, table], None, both)


def check_past_32_bits(command: list) -> None:
    random = np.random.default_rng(0)
    a, b, attributes = codes(random, 66_000, 1), codes(random, 66_001), grids(random, "mul")
    (y,) = kernel_host.run(command, [Case("IntegerMul", [a, b, IDENTITY], None, attributes)])
    for rows in (slice(0, 9), slice(32_530, 32_545), slice(65_000, None)):
        np.testing.assert_array_equal(y[rows], multiplied(a[rows], b, attributes))


def check_kernels(targets: Targets, host: list) -> None:
    cases = cases_of(*ON_CUDA)
    for mode in ("cpu", "gpu"):
        for unaligned in (False, True):
            kernel_host.check([*host, mode], cases, unaligned=unaligned)
    check_past_32_bits([*host, "gpu"])
    targets.note("nodes on which the GPU and the CPU equal the reference", len(cases))
    for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
        if shutil.which("compute-sanitizer"):
            sanitizer = [
                "compute-sanitizer",
                f"--tool={tool}",
                "--error-exitcode=1",
                "--log-file=/dev/stderr",
            ]
            mode = "gpu-unfilled" if tool == "initcheck" else "gpu"
            kernel_host.check([*sanitizer, *host, mode], cases, unaligned=True)
        print(
            f"{tool}:",
            "clean" if shutil.which("compute-sanitizer") else "SKIPPED, no compute-sanitizer",
        )
    for name, case in large_cases():
        ((time, copy),) = kernel_host.run([*host, "gpu-timed"], [case])
        targets.at_least(f"{name}: share of a device copy's bandwidth", copy / time, 0.8)


def check_session(targets: Targets) -> None:
    try:
        import onnx
        import onnxruntime as ort

        from qonnx_core.timing import median_times
        from qonnx_runtime import Session
        from qonnx_runtime._backends.cuda import provider

        provider.require_device("cuda")
    except Exception as error:
        print(f"Session: SKIPPED. {error}")
        return
    tests = sorted(ROOT.glob("tests/runtime/backends/test_cuda*.py"))
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], check=True)
    pact = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[n] x) => (float[n] y)
        <float low = {-0.75}, float step = {0.25},
         float zero = {0}, float top = {15}, float one = {1}, uint8 z = {0}> {
            a = Sub(x, low) b = Div(a, step) c = Floor(b) d = Clip(c, zero, top)
            e = QuantizeLinear(d, one, z) f = DequantizeLinear(e, step, z) y = Add(f, low)
        }""")
    ours = Session(pact, device="cuda")
    assert list(ours.kernels.values()) == ["Pact"]
    stock = ort.InferenceSession(pact.SerializeToString(), providers=[provider.CUDA])
    noise = np.random.default_rng(0).standard_normal(2**26, np.float32)
    x, y = (ort.OrtValue.ortvalue_from_numpy(noise, "cuda", 0) for _ in range(2))
    binding = stock.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    times = median_times(
        {"stock": lambda: stock.run_with_iobinding(binding), "ours": lambda: ours.run_into([y], x)}
    )
    targets.at_least("PACT against the unfused graph", times["stock"] / times["ours"], 3)


def main(folder: Path) -> None:
    listing = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    if not (shutil.which("nvcc") and shutil.which("nvidia-smi")):
        raise SystemExit("SKIPPED: this needs nvcc, and an NVIDIA driver with its nvidia-smi.")
    targets = Targets(subprocess.check_output(listing, text=True).strip())
    host = kernel_host.build_for_gpu(folder)
    check_kernels(targets, host)
    check_convolutions(targets, host)
    check_session(targets)
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
