"""Temporary files, through which large weights pass without a second copy in memory."""

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.external_data import map_external_data
from qonnx_core.formats.saving import write_with_data

# Windows cannot delete a file while it is mapped, so a folder may have to wait for a later try.
_finished: set[Path] = set()


@atexit.register
def _remove_finished() -> None:
    for folder in list(_finished):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            _finished.discard(folder)


@contextmanager
def scratch_file() -> Iterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix="qonnx-"))
        try:
            yield folder / "model.onnx"
        finally:
            _finished.add(folder)
            _remove_finished()
    except OSError as error:
        raise QonnxError(
            f"Cannot write a temporary file ({brief(error)}). Set TMPDIR to a writable folder "
            "with room for three times the model."
        ) from error


def has_scratch_folder() -> bool:
    with suppress(QonnxError), scratch_file():
        return True
    return False


def read_scratch(path: Path) -> ir.Model:
    model = ir.load(path, "protobuf")
    map_external_data(model, path)
    return model


def spilled(model: ir.Model) -> ir.Model:
    """A copy whose weights lie on the disk."""
    with scratch_file() as path:
        write_with_data(model, path)
        return read_scratch(path)
