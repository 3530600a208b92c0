"""The kernels outside onnxruntime: under sanitizers, on Arm, and CUDA's without a GPU."""

import importlib.util
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import kernel_host
from helpers import force_instruction_set
from instruction_sets import EVERY, or_skipped
from kernel_cases import ALL, DENSE, DYNAMIC, ON_CUDA, POINTWISE, cases_of
from kernel_cases.convolutions import convolution, tile_cases
from kernel_cases.mutations import mutated
from kernel_cases.transformers import TRANSFORMER

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("native")]
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 110, 120)


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}")


@pytest.fixture(scope="module")
def cases():
    return cases_of(*ALL, *TRANSFORMER)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    needs("cmake")
    # With sanitizers, -O1 takes several times as long to compile the unrolled tiles.
    flags = "-O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    settings = f"-DCMAKE_CXX_FLAGS={flags}", "-DQONNX_EMULATE_CUDA=ON", "-DQONNX_EMULATE_AMX=ON"
    return kernel_host.build(tmp_path_factory.mktemp("sanitized"), *settings)


def assert_no_crash(command, cases):
    answers = kernel_host.run(command, list(mutated(cases, 1500)))
    refused = np.mean([isinstance(answer, str) for answer in answers])
    assert 0.3 < refused < 0.9


@pytest.mark.parametrize("name", or_skipped(EVERY))
def test_under_sanitizers(sanitized, cases, name, monkeypatch):
    force_instruction_set(name, monkeypatch)
    kernel_host.check([*sanitized, "cpu"], cases, unaligned=True)
    assert_no_crash([*sanitized, "cpu"], cases)


def test_the_amx_tile_on_emulated_instructions(sanitized, cases):
    layers = [case for case in cases if re.fullmatch("IntegerConv.*|Linear.*", case.op)]
    kernel_host.check([*sanitized, "cpu"], layers, unaligned=True, QONNX_ISA="emulatedamx")


@pytest.mark.parametrize("unaligned", [False, True])
def test_cuda_kernels_on_an_emulated_grid(sanitized, unaligned):
    kernel_host.check([*sanitized, "emulated"], cases_of(*ON_CUDA), unaligned=unaligned)


@pytest.mark.parametrize("tile", ["large_tile", "small_tile"])
def test_the_gemms_other_tiles(sanitized, tile):
    cases = cases_of(tile_cases) + cases_of(*DYNAMIC)[:1]
    cases = [replace(case, attributes=case.attributes | {tile: 1}) for case in cases]
    kernel_host.check([*sanitized, "emulated"], cases, unaligned=True)
    kernel_host.check([*sanitized, "emulated"], cases[:2], QONNX_EMULATE_SM75="1")


@pytest.mark.parametrize(
    ("clock", "outputs", "timed", "fastest"),
    [("123", 128, [64, 128, 32], 64), ("313", 128, [64, 128, 32], 128), ("312", 64, [64, 32], 32)],
)
def test_the_fastest_tile_that_fits_is_chosen(sanitized, tmp_path, clock, outputs, timed, fastest):
    """The log names a tile by its channels."""
    case, log = convolution(np.random.default_rng(0), (1, 3, 3, 8), outputs, 1), tmp_path / "log"
    settings = {"QONNX_EMULATE_CLOCK": clock, "QONNX_EMULATE_LOG": str(log)}
    kernel_host.check([*sanitized, "emulated"], [case], **settings)
    assert log.read_text().splitlines() == [*(f"timed {n}" for n in timed), f"ran {fastest}"]


def test_the_gemm_with_the_instructions_of_sm_75(sanitized):
    kernel_host.check([*sanitized, "emulated"], cases_of(*DENSE), QONNX_EMULATE_SM75="1")


def test_cuda_kernels_refuse_malformed_nodes(sanitized):
    assert_no_crash([*sanitized, "emulated"], cases_of(*ON_CUDA))


def test_no_type_is_defined_in_two_ways(tmp_path):
    """An optimized build inlines both, so that only a Debug build would mix them up."""
    needs("g++")
    emulation = (kernel_host.SOURCE / "tests/emulation" / name for name in ("block.cc", "grid.cc"))
    flags = ["-std=c++17", "-flto", "-Werror=odr", "-Werror=lto-type-mismatch", "-fPIC", "-shared"]
    sources = [f"-I{kernel_host.SOURCE}", *kernel_host.portable_sources(), *emulation]
    command = ["g++", *flags, *sources, "-o", tmp_path / "library.so"]
    linked = subprocess.run(command, capture_output=True, text=True)
    assert linked.returncode == 0, linked.stderr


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
    layers = [case for case in cases if re.search("Conv|Block|Linear", case.op)]
    # Each runs on a CPU that lacks the next.
    for cpu, names, chosen, lacking in (
        ("cortex-a53", ("portable", "neon"), cases, "neondot"),
        ("neoverse-n1", ("neondot",), layers, "neoni8mm"),
        ("max", ("neoni8mm",), layers, "avx2"),
    ):
        command = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", *host, "cpu"]
        for name in names:
            kernel_host.check(command, chosen, unaligned=True, QONNX_ISA=name)
        (refusal,) = kernel_host.run(command, layers[:1], QONNX_ISA=lacking)
        assert refusal.endswith(names[-1])


def test_what_nvcc_makes_of_the_kernels(tmp_path, pytestconfig):
    needs("nvcc")
    # The source has one path for sm_75, and one for all the others.
    architectures = (75, 120) if pytestconfig.getoption("slow_cases") else ARCHITECTURES
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures]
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
    assert len(kernels) == len(local_bytes) == 26 * len(architectures)
    assert set(local_bytes) == {("0", "0", "0")}
    for kernel in kernels:
        name = kernel.split("(")[0]
        assert not re.search(r"div\.(approx|full)|\.ftz|(mul|add|sub)\.f32", kernel), name
        # Only sums of codes and of blocks are written with fused multiply-adds.
        assert "fma." not in kernel or re.search("FormJob|GemmJob|DepthwiseJob|BlockJob", name), (
            name
        )
        if re.search("GemmJob|DepthwiseJob|WindowJob|PoolJob|BlockJob|FramesJob", name):
            continue
        assert re.search(r"ld\.global\S*\.(v4\.[ufb]32|v2\.[ub]64)", kernel), name
        # These write far less than they read.
        narrows = re.search("hEE|QuantizeJob|DynamicCodesJob|ExtremesJob", name)
        assert re.search(r"st\.global\S*\.(v4\.[ufb]32|v2\.[ub]64)", kernel) or narrows, name

    # PyTorch for CUDA brings the disassembler along, which nvcc's own package may lack.
    triton = importlib.util.find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends/nvidia/bin"
    disassembler = shutil.which("nvdisasm") or shutil.which("nvdisasm", path=folder)
    assert disassembler
    cubins = list(tmp_path.glob("*.cubin"))
    assert len(cubins) == len(architectures)
    for cubin in cubins:
        code = subprocess.check_output([disassembler, "--print-code", cubin], text=True)
        is_turing = "sm_75" in code
        assert f"IMMA.{8816 if is_turing else 16832}.U8.S8" in code, cubin
        assert "LDSM" in code
        assert ("LDGSTS" in code) != is_turing


def test_the_gpu_host_builds_and_says_that_there_is_no_gpu(tmp_path):
    needs("nvcc")
    command = kernel_host.build_for_gpu(tmp_path, "sm_90")
    kernel_host.check([*command, "cpu"], cases_of(*POINTWISE))
    with pytest.raises(AssertionError, match=r"driver|no CUDA-capable"):
        kernel_host.run([*command, "gpu"], [], CUDA_VISIBLE_DEVICES="")


def test_the_gpu_benchmark_has_resnet_50s_layers(sanitized, monkeypatch):
    monkeypatch.syspath_prepend(kernel_host.SOURCE.parent)
    from benchmarks.speed.gpu_convolutions import Layer, our_case, resnet50

    model, seen = torchvision.models.resnet50().to("meta").eval(), Counter()

    def note(conv, inputs):
        sizes = conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0]
        seen[inputs[0].shape[-1], *sizes] += 1

    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(note)
    model(torch.empty(1, 3, 224, 224, device="meta"))
    assert seen == resnet50()
    small = [our_case(layer, 2) for layer in (Layer(32, 3, 64, 7, 2), Layer(8, 64, 256, 1, 2))]
    kernel_host.check([*sanitized, "emulated"], small)
