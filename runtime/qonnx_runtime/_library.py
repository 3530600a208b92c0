"""The shared library that holds our onnxruntime kernels."""

import ctypes
from pathlib import Path

import qonnx_runtime
from qonnx_runtime._errors import QonnxError, brief

KERNEL_DOMAIN = "qonnx_kernels"
_FILE_NAME = "libqonnx_kernels.so"


def library_path() -> str:
    """The path of the kernel library, for `SessionOptions.register_custom_ops_library`."""
    # An editable install spreads the package over the checkout and site-packages.
    for folder in qonnx_runtime.__path__:
        if (path := Path(folder, _FILE_NAME)).is_file():
            return str(path)
    raise QonnxError(
        f"{_FILE_NAME} is missing from the qonnx_runtime package. "
        "Build it by installing the project: run `pip install .` in its checkout."
    )


def instruction_set() -> str:
    """The instruction set that kernels created now will use."""
    try:
        library = ctypes.CDLL(library_path())
    except OSError as error:
        raise QonnxError(
            f"The kernel library does not load ({brief(error)}). "
            "Reinstall qonnx-toolchain from source on this machine."
        ) from error
    text = ctypes.create_string_buffer(512)
    if library.QonnxInstructionSet(text, ctypes.c_size_t(len(text))):
        raise QonnxError(text.value.decode(errors="replace"))
    return text.value.decode()
