"""Name a place in the user's code by its text, which outlives new comments and new Pythons."""

import functools
import linecache
import re
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType

import torch

from qonnx_torch._support.stack import is_users

_CHECKPOINT = str(Path(torch.__file__).parent / "utils" / "checkpoint.py")


def is_checkpoint(frame: FrameType) -> bool:
    return frame.f_code.co_filename == _CHECKPOINT


def position(frames: list[FrameType]) -> str:
    """The expression that the innermost frame of the user's is running, or "" if none is."""
    for frame in frames:
        # Recomputation sees nothing beyond its checkpoint, and must come to the same name.
        if is_checkpoint(frame):
            break
        if is_users(file := frame.f_code.co_filename):
            return _expressions(frame.f_code, file)[frame.f_lasti // 2]
    return ""


@functools.lru_cache(maxsize=1024)
def _expressions(code: CodeType, file: str) -> list[str]:
    """For each instruction, its function, its source text, and which such text there it is."""
    lines = linecache.getlines(file)
    spans = [tuple(number or 0 for number in span) for span in code.co_positions()]
    names, seen = {}, Counter[str]()
    for span in sorted(set(spans)):
        text = _text(lines, *span) or f"line {span[0] - code.co_firstlineno}:{span[2]}-{span[3]}"
        names[span] = f"{code.co_qualname}: {text} #{seen[text]}"
        seen[text] += 1
    return [names[span] for span in spans]


def _text(lines: list[str], first: int, last: int, start: int, end: int) -> str:
    # Columns count bytes.
    chosen = [line.encode() for line in lines[max(first - 1, 0) : last]]
    if chosen:
        chosen[-1] = chosen[-1][:end]
        chosen[0] = chosen[0][start:]
    text = re.sub(r"#.*|\s", "", b"".join(chosen).decode(errors="replace"))
    return text.replace(",)", ")").replace("'", '"')
