"""Find the user's own code on the call stack."""

import contextlib
import os
from pathlib import Path
from types import FrameType

import torch

import qonnx_core

_PACKAGES = Path(torch.__file__).parent, Path(__file__).parents[1], Path(qonnx_core.__file__).parent
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in _PACKAGES)
# The code that torch.fx writes for a graph.
_GENERATED = "<eval_with_key>"


def is_users(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, _GENERATED)) and file != contextlib.__file__


def frames_below(frame: FrameType | None, stop: FrameType | None = None) -> list[FrameType]:
    """The call stack from `frame` outwards, up to but without `stop`."""
    frames = []
    while frame is not None and frame is not stop:
        frames.append(frame)
        frame = frame.f_back
    return frames
