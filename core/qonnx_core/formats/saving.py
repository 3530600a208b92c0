"""Write files such that each is either whole or as it was, also after a kill."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.formats.external_data import SMALLEST_EXTERNAL, weight_bytes

# Protobuf's limit, less room for the graph itself.
LARGEST_WEIGHTS = 2**31 - 2**26


def check_destination(f: object) -> Path:
    """Refuse before the work of an export, not after it."""
    if not isinstance(f, str | os.PathLike):
        raise QonnxError(f"Expected the path of a file to write, but got a {type(f).__name__}.")
    path = Path(f)
    if path.exists() and not path.is_file():
        raise QonnxError(f"Expected the path of a file to write, but '{path}' is no plain file.")
    if not path.parent.is_dir():
        raise QonnxError(f"Cannot write '{path}': its folder does not exist. Create it first.")
    return path


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write_with_data(model: ir.Model, path: Path) -> None:
    ir.save(model, path, "protobuf", data_path(path).name, size_threshold_bytes=SMALLEST_EXTERNAL)


def save(files: Mapping[Path, bytes]) -> None:
    with _replacing() as replacements:
        replacements.write_all(files)


def save_model(
    model: ir.Model,
    path: Path,
    external_data: bool | None = None,
    others: Mapping[Path, bytes] | None = None,
) -> None:
    """By default with external data only if one file cannot hold it."""
    save_models({path: model}, external_data, others or {})


def save_models(
    models: Mapping[Path, ir.Model], external_data: bool | None, others: Mapping[Path, bytes]
) -> None:
    with _replacing() as replacements:
        for path, model in models.items():
            if external_data or weight_bytes(model) > LARGEST_WEIGHTS:
                _stage_with_data(replacements, model, path)
            else:
                replacements.write_all({path: ir.to_proto(model).SerializeToString()})
        replacements.write_all(others)


def _stage_with_data(replacements: "_Replacements", model: ir.Model, path: Path) -> None:
    data, staged = check_destination(data_path(path)), replacements.stage(path)
    write_with_data(model, staged)
    if data.exists():
        # Two files cannot change at once, and the old graph must never meet the new data. So
        # the new graph first moves in with a copy of its data under another name.
        interim = path.with_name(f"{staged.parent.name}.data")
        replacements.add(shutil.copyfile(data_path(staged), replacements.stage(interim)), interim)
        replacements.write_all({path: _pointing_to(staged, interim.name)})
        replacements.obsolete.append(interim)
    replacements.add(data_path(staged), data)
    replacements.add(staged, path)


def _pointing_to(path: Path, location: str) -> bytes:
    model = ir.load(path, "protobuf")
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(old := value.const_value, ir.ExternalTensor):
                value.const_value = ir.ExternalTensor(
                    location, old.offset, old.length, old.dtype, shape=old.shape, name=old.name
                )
    return ir.to_proto(model).SerializeToString()


class _Replacements:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.moves: list[tuple[Path, Path]] = []
        self.obsolete: list[Path] = []
        self.latest = Path()

    def stage(self, path: Path) -> Path:
        """A place with the same name, on the same file system."""
        self.latest = path
        folder = tempfile.TemporaryDirectory(".partial", ".qonnx-", path.resolve().parent)
        return Path(self._stack.enter_context(folder), path.name)

    def add(self, staged: Path, path: Path) -> None:
        with staged.open("r+b") as file:  # Windows flushes only what is open for writing.
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, staged)
        self.moves.append((staged, path.resolve()))

    def write_all(self, files: Mapping[Path, bytes]) -> None:
        for path, contents in files.items():
            (staged := self.stage(path)).write_bytes(contents)
            self.add(staged, path)


@contextmanager
def _replacing() -> Iterator[_Replacements]:
    """Nothing is replaced before all is written."""
    with ExitStack() as stack:
        replacements = _Replacements(stack)
        try:
            yield replacements
            for staged, path in replacements.moves:
                staged.replace(path)
            for path in replacements.obsolete:
                path.unlink()
        except OSError as error:
            raise QonnxError(
                f"Cannot write '{replacements.latest}': {error.strerror or error}. Any file there "
                "is whole. Check the free space and the folder's permissions."
            ) from error
