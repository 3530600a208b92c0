"""The frontend for code that asks `torch.compiler` whether it is being exported.

Such code often takes a path that is meant for another exporter, so at first it is told that it is
not. Other code asks in order to skip a step that cannot be traced. If export fails, or has to fix
a size, the model is therefore captured again with the other answers.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack

import torch

from qonnx_torch._export.frontends.base import Context, Frontend, Outputs
from qonnx_torch._support.dispatcher import compiler_flag
from qonnx_torch._support.stack import is_users


class _Answer:
    """A truth value. PyTorch's own code needs the truth, so only the user's gets `value`."""

    def __init__(self, value: bool) -> None:
        self.value, self.was_asked = value, False

    def __bool__(self) -> bool:
        return self._for_caller()

    def __or__(self, other: object) -> bool:
        return self._for_caller() or bool(other)

    def __and__(self, other: object) -> bool:
        return self._for_caller() and bool(other)

    __ror__, __rand__ = __or__, __and__

    def _for_caller(self) -> bool:
        if not is_users(sys._getframe(2).f_code.co_filename):
            return True
        self.was_asked = True
        return self.value


class ExportFlags(Frontend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._exporting, self._compiling = _Answer(False), _Answer(True)

    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        with ExitStack() as flags:
            if torch.compiler.is_exporting():
                flags.enter_context(compiler_flag("is_exporting", self._exporting))
                flags.enter_context(compiler_flag("is_compiling", self._compiling))
            return forward()

    def try_another_way(self, has_failed: bool) -> bool:
        exporting, compiling = self._exporting, self._compiling
        if compiling.value and not exporting.value and exporting.was_asked:
            exporting.value = True
            return True
        if compiling.value and compiling.was_asked and has_failed:
            exporting.value = compiling.value = False
            return True
        return False
