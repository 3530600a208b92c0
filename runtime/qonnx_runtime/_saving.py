"""Write files such that each is either whole or as it was."""

import os
import shutil
import uuid
from pathlib import Path

import onnx_ir as ir

from qonnx_runtime._errors import QonnxError


def check_destination(f: object) -> Path:
    """Refuse before the work of an export, not after it."""
    if not isinstance(f, str | os.PathLike):
        raise QonnxError(
            f"Expected the path of a file to write, but got a {type(f).__name__}. For the bytes, "
            "leave the path out and use result.model.SerializeToString()."
        )
    path = Path(f)
    if path.exists() and not path.is_file():
        raise QonnxError(f"Expected the path of a file to write, but '{path}' is no plain file.")
    if not path.parent.is_dir():
        raise QonnxError(f"Cannot write '{path}': its folder does not exist. Create it first.")
    return path


def save(files: dict[Path, bytes]) -> None:
    """None is replaced before all are written."""
    partials = {
        path: path.resolve().with_name(f".qonnx-{uuid.uuid4().hex}.partial") for path in files
    }
    try:
        for path, partial in partials.items():
            with partial.open("xb") as file:
                file.write(files[path])
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, partial)
        for path, partial in partials.items():
            partial.replace(path.resolve())
    except OSError as error:
        raise QonnxError(
            f"Cannot write '{path}': {error.strerror or error}. Any file there is unchanged. "
            "Check the free space and the folder's permissions."
        ) from error
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def save_model(model: ir.Model, path: Path) -> None:
    save({path: ir.to_proto(model).SerializeToString()})
