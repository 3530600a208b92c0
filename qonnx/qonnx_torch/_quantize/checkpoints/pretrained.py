"""Checkpoints as transformers' `save_pretrained` and `Trainer` write them."""

import importlib
import json
from pathlib import Path

from torch import Tensor, nn

from qonnx_core.errors import QonnxError, brief

_WEIGHTS = "model.safetensors"


def keep_names_when_saved(model: nn.Module) -> None:
    """`save_pretrained` otherwise gives some architectures the keys of their first release.

    Only `from_pretrained` can undo that, and it drops the quantizers.
    """
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["_weight_conversions"] = []


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """From a safetensors file, or a folder with one or with shards."""
    try:
        load_file = importlib.import_module("safetensors.torch").load_file
    except ImportError as error:
        raise QonnxError(
            "Reading a checkpoint from a path needs safetensors. Install it."
        ) from error
    try:
        return {key: x for file in _files(path) for key, x in load_file(file).items()}
    except Exception as error:
        raise QonnxError(
            f"Cannot read '{path}' ({brief(error)}). Expected a safetensors file, or a folder from "
            "save_pretrained. For a file from torch.save, pass torch.load(path)."
        ) from error


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    whole, index = path / _WEIGHTS, path / f"{_WEIGHTS}.index.json"
    # An earlier save may have left the other kind behind. transformers prefers this one too.
    if whole.exists() or not index.exists():
        return [whole]
    return [path / name for name in sorted({*json.loads(index.read_text())["weight_map"].values()})]
