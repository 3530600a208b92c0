"""The kernels outside onnxruntime: under sanitizers, on Arm, and CUDA's without a GPU."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import kernel_host
from helpers import INSTRUCTION_SETS, force_instruction_set
from kernel_cases import ALL, POINTWISE, cases_of, mutated

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("native")]
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}")


@pytest.fixture(scope="module")
def cases():
    return cases_of(*ALL)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    needs("cmake")
    flags = "-O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    settings = f"-DCMAKE_CXX_FLAGS={flags}", "-DQONNX_EMULATE_CUDA=ON"
    return kernel_host.build(tmp_path_factory.mktemp("sanitized"), *settings)


def assert_no_crash(command, cases):
    answers = kernel_host.run(command, list(mutated(cases, 1500)))
    refused = np.mean([isinstance(answer, str) for answer in answers])
    assert 0.3 < refused < 0.9


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_under_sanitizers(sanitized, cases, name, monkeypatch):
    force_instruction_set(name, monkeypatch)
    kernel_host.check([*sanitized, "cpu"], cases, unaligned=True)
    assert_no_crash([*sanitized, "cpu"], cases)


@pytest.mark.parametrize("unaligned", [False, True])
def test_cuda_kernels_on_an_emulated_grid(sanitized, unaligned):
    kernel_host.check([*sanitized, "emulated"], cases_of(*POINTWISE), unaligned=unaligned)


def test_cuda_kernels_refuse_malformed_nodes(sanitized):
    assert_no_crash([*sanitized, "emulated"], cases_of(*POINTWISE))


def test_on_arm(cases, tmp_path):
    needs("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64")
    settings = (
        "SYSTEM_NAME=Linux",
        "SYSTEM_PROCESSOR=aarch64",
        "BUILD_TYPE=Release",
        "CXX_COMPILER=aarch64-linux-gnu-g++",
    )
    host = kernel_host.build(
        tmp_path, "-DQONNX_CUDA=OFF", *(f"-DCMAKE_{each}" for each in settings)
    )
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", *host, "cpu"]
    for name in ("neon", "portable"):
        kernel_host.check(command, cases, unaligned=True, QONNX_ISA=name)


def test_what_nvcc_makes_of_the_kernels(tmp_path):
    needs("nvcc")
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in ARCHITECTURES]
    command = [
        *kernel_host.NVCC,
        *targets,
        "-c",
        "--keep",
        "-Xptxas=-v",
        kernel_host.SOURCE / "cuda/launch.cu",
    ]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    local_bytes = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
    kernels = [
        kernel for path in tmp_path.glob("*.ptx") for kernel in path.read_text().split(".entry")[1:]
    ]
    assert len(kernels) == len(local_bytes) == 13 * len(ARCHITECTURES)
    assert set(local_bytes) == {("0", "0", "0")}
    for kernel in kernels:
        name = kernel.split("(")[0]
        assert re.search(r"ld\.global\S*\.(v4\.[ufb]32|v2\.[ub]64)", kernel), name
        # The codes of PactCodes are narrower than what it loads.
        assert re.search(r"st\.global\S*\.(v4\.[ufb]32|v2\.[ub]64)", kernel) or "hEE" in name, name
        assert not re.search(r"div\.(approx|full)|\.ftz|(mul|add|sub)\.f32", kernel), name
        # Only the sum of codes is written with fused multiply-adds.
        assert "fma." not in kernel or "FormJob" in name, name


def test_the_gpu_host_builds_and_says_that_there_is_no_gpu(tmp_path):
    needs("nvcc")
    command = kernel_host.build_for_gpu(tmp_path, "sm_90")
    kernel_host.check([*command, "cpu"], cases_of(*POINTWISE))
    with pytest.raises(AssertionError, match=r"driver|no CUDA-capable"):
        kernel_host.run([*command, "gpu"], [], CUDA_VISIBLE_DEVICES="")
