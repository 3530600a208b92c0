"""Write a file such that it is either whole or as it was."""

import os
import shutil
import uuid
from pathlib import Path

from qonnx_runtime import QonnxError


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


def save(data: bytes, path: Path) -> None:
    target = path.resolve()
    partial = target.with_name(f".qonnx-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise QonnxError(
            f"Cannot write '{path}': {error.strerror or error}. Any file there is unchanged. "
            "Check the free space and the folder's permissions."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
