"""The shared library that holds our onnxruntime kernels."""

import ctypes
import functools
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

import qonnx_runtime
from qonnx_core.errors import QonnxError, brief

KERNEL_DOMAIN = "qonnx_kernels"
# As compilers name it on Linux, macOS and Windows.
_FILE_NAMES = (
    "libqonnx_kernels.so",
    "libqonnx_kernels.dylib",
    "qonnx_kernels.dll",
    "libqonnx_kernels.dll",
)


def library_path() -> str:
    """The path of the kernel library, for `SessionOptions.register_custom_ops_library`."""
    # An editable install spreads the package over the checkout and site-packages.
    for folder, name in itertools.product(qonnx_runtime.__path__, _FILE_NAMES):
        if (path := Path(folder, name)).is_file():
            return str(path)
    raise QonnxError(
        "The kernel library, libqonnx_kernels, is missing. To get it, install a C++17 compiler "
        "(GCC or Clang), and run `pip install --force-reinstall --no-deps .` in the project's "
        "checkout, with the environment variable QONNX_KERNELS=ON. Or install a wheel, as "
        "docs/install.md describes."
    )


def options_with_kernels() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.register_custom_ops_library(library_path())
    return options


_loaded = functools.cache(ctypes.CDLL)


def _library() -> ctypes.CDLL:
    try:
        return _loaded(library_path())
    except OSError as error:
        raise QonnxError(
            f"The kernel library does not load ({brief(error)}). "
            "Reinstall qonnx-toolchain from source on this machine."
        ) from error


def cuda_obstacle(gpu: int) -> str:
    """Why our kernels cannot run on that GPU, or nothing if they can."""
    text = ctypes.create_string_buffer(512)
    try:
        _library().QonnxCudaObstacle(gpu, text, ctypes.c_size_t(len(text)))
    except QonnxError as error:
        return str(error)
    return text.value.decode(errors="replace")


@contextmanager
def same_current_gpu() -> Iterator[None]:
    """onnxruntime makes its GPU the thread's current one, and PyTorch would then follow it."""
    library = _library()
    before = library.QonnxCudaCurrentDevice()
    try:
        yield
    finally:
        if before >= 0 and library.QonnxCudaCurrentDevice() != before:
            library.QonnxCudaSetCurrentDevice(before)


@dataclass(frozen=True)
class CpuSupport:
    """What kernels that are created now will use on this CPU."""

    instruction_set: str
    # Whether the kernels that replace onnxruntime's own have been measured to be better.
    is_tuned: bool
    has_vnni: bool
    # Each name that QONNX_ISA accepts here.
    runnable: list[str]

    @property
    def is_arm(self) -> bool:
        return self.instruction_set.startswith("neon")

    @property
    def is_timed(self) -> bool:
        """Whether our kernels have been timed on such a CPU, and not only emulated."""
        return not self.is_arm and self.instruction_set != "amx"


def cpu_support() -> CpuSupport:
    text = ctypes.create_string_buffer(512)
    if _library().QonnxCpuSupport(text, ctypes.c_size_t(len(text))):
        raise QonnxError(text.value.decode(errors="replace"))
    return CpuSupport(**json.loads(text.value))


def kernel_names(on_every_device: bool = False) -> frozenset[str]:
    names = _library().QonnxKernelNames
    names.restype = ctypes.c_char_p
    return frozenset(names(int(on_every_device)).decode().split())


def instruction_set() -> str:
    return cpu_support().instruction_set
