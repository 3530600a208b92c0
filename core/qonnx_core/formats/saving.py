"""Write files, but never over an input. Each is either whole or as it was, also after a kill."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.formats.external_data import SMALLEST_EXTERNAL, weight_bytes

# Protobuf's limit, less room for the graph itself.
LARGEST_WEIGHTS = 2**31 - 2**26


def save(
    files: Mapping[Path, ir.Model | bytes],
    *,
    inputs: Collection[Path],
    external_data: bool | None = None,
) -> None:
    """The one way to a user's disk. `inputs` is what `files_read` gives for the whole call.

    By default a model gets external data only if one file cannot hold it.
    """
    with_data = {
        path: model
        for path, model in files.items()
        if isinstance(model, ir.Model) and (external_data or weight_bytes(model) > LARGEST_WEIGHTS)
    }
    check_outputs([*files, *map(data_path, with_data)], inputs)
    with _replacing() as replacements:
        for path, contents in files.items():
            if path in with_data:
                _stage_with_data(replacements, with_data[path], path)
            elif isinstance(contents, ir.Model):
                replacements.write(path, ir.to_proto(contents).SerializeToString())
            else:
                replacements.write(path, contents)


def check_outputs(outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    """What `save` would refuse. Call it before long work, too."""
    read, written = set(map(_identity, inputs)), set()
    for path in map(as_output, outputs):
        if (identity := _identity(path)) in read:
            raise QonnxError(
                f"Writing '{path}' would replace one of the inputs, or a model's external data. "
                "Give the output another name."
            )
        if identity in written:
            raise QonnxError(f"Two of the outputs would both be '{path}'. Rename one.")
        written.add(identity)


def as_output(f: object) -> Path:
    if not isinstance(f, str | os.PathLike):
        raise QonnxError(f"Expected the path of a file to write, but got a {type(f).__name__}.")
    path = Path(f)
    if path.exists() and not path.is_file():
        raise QonnxError(f"Expected the path of a file to write, but '{path}' is no plain file.")
    if not path.parent.is_dir():
        raise QonnxError(f"Cannot write '{path}': its folder does not exist. Create it first.")
    return path


def _identity(path: Path) -> tuple[int, int] | str:
    """The same for every name of a file: links, and other case where the disk ignores that."""
    try:
        status = path.stat()
    except OSError:
        status = None
    # Some network drives number no files.
    if status is None or not status.st_ino:
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def model_paths(path: Path, external_data: bool | None) -> list[Path]:
    """The files that a model at `path` is sure to take."""
    return [path, data_path(path)] if external_data else [path]


def write_with_data(model: ir.Model, path: Path) -> None:
    """For a temporary folder only."""
    ir.save(model, path, "protobuf", data_path(path).name, size_threshold_bytes=SMALLEST_EXTERNAL)


def _stage_with_data(replacements: "_Replacements", model: ir.Model, path: Path) -> None:
    data, staged = data_path(path), replacements.stage(path)
    write_with_data(model, staged)
    if data.exists():
        # Two files cannot change at once, and the old graph must never meet the new data. So
        # the new graph first moves in with a copy of its data under another name.
        interim = path.with_name(f"{staged.parent.name}.data")
        replacements.add(shutil.copyfile(data_path(staged), replacements.stage(interim)), interim)
        replacements.write(path, _pointing_to(staged, interim.name))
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

    def write(self, path: Path, contents: bytes) -> None:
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
