"""Find the user's own code on the call stack."""

import contextlib
import os
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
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
