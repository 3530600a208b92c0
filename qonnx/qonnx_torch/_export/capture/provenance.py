"""Remember which real tensors went through a rounding step, and where."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_torch._export.frontends.decompositions import DECOMPOSITIONS
from qonnx_torch._support.module_scope import current_line

_ROUNDING = {"round", "floor", "ceil", "trunc", "sign", "floordiv", "floor_divide"}
_ROUNDING |= {name.strip("_") for name in DECOMPOSITIONS}


class Provenance:
    def __init__(self) -> None:
        self._lines = WeakTensorKeyDictionary()

    def note(self, function_name: str, args: tuple[Any, ...], result: Any) -> None:
        if not isinstance(result, Tensor):
            return
        # A rounded scale does not make a rounded weight.
        alike = [a for a in args if isinstance(a, Tensor) and a.numel() == result.numel()]
        if earlier := [self._lines[a] for a in alike if a in self._lines]:
            self._lines[result] = earlier[0]
        elif alike and function_name.strip("_") in _ROUNDING:
            self._lines[result] = current_line()

    def rounded_at(self, tensor: Tensor) -> str | None:
        return self._lines.get(tensor)
