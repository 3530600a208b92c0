"""Remember which real tensors went through a rounding step, and where."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_torch._support.module_scope import current_line

_ROUNDING = {"round", "floor", "ceil", "trunc", "sign", "floordiv", "floor_divide"}


class Provenance:
    def __init__(self, quantizing: Iterable[str]) -> None:
        """`quantizing` names the operators that round, beside the plain ones."""
        self._rounding = _ROUNDING | {name.strip("_") for name in quantizing}
        self._lines = WeakTensorKeyDictionary()

    def note(self, function_name: str, args: tuple[Any, ...], result: Any) -> None:
        if not isinstance(result, Tensor):
            return
        # A rounded scale does not make a rounded weight.
        alike = [a for a in args if isinstance(a, Tensor) and a.numel() == result.numel()]
        if earlier := [self._lines[a] for a in alike if a in self._lines]:
            self._lines[result] = earlier[0]
        elif alike and function_name.strip("_") in self._rounding:
            self._lines[result] = current_line()

    def rounded_at(self, tensor: Tensor) -> str | None:
        return self._lines.get(tensor)
