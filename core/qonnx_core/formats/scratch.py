"""Temporary files, through which large weights pass without a second copy in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.external_data import map_external_data
from qonnx_core.formats.saving import write_with_data


@contextmanager
def scratch_file() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="qonnx-") as folder:
            yield Path(folder, "model.onnx")
    except OSError as error:
        raise QonnxError(
            f"Cannot write a temporary file ({brief(error)}). Set TMPDIR to a writable folder "
            "with room for three times the model."
        ) from error


def read_scratch(path: Path) -> ir.Model:
    model = ir.load(path, "protobuf")
    map_external_data(model, path)
    return model


def spilled(model: ir.Model) -> ir.Model:
    """A copy whose weights lie on the disk."""
    with scratch_file() as path:
        write_with_data(model, path)
        return read_scratch(path)
