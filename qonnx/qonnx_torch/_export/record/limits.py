"""A condition on sizes that the file has to enforce, and how to say it."""

from dataclasses import dataclass
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from qonnx_torch._export.capture.axes import Sizes
from qonnx_torch._export.record.bounds import TRUE, at


@dataclass(frozen=True)
class Limit:
    holds: sympy.Basic
    reason: str
    # False if the user loses no size by it that they could expect to work.
    is_news: bool = True

    def allows(self, sizes: Sizes) -> bool:
        return at(sizes).of(self.holds) == TRUE

    @property
    def rule(self) -> str:
        return _AsPython().doprint(self.holds)

    def __str__(self) -> str:
        remedy = " For other sizes, export again with such an example." if self.is_news else ""
        return f"The file raises an error unless {self.rule}: {self.reason}{remedy}"


class _AsPython(StrPrinter):
    def _print_Relational(self, expr: Any) -> str:
        return f"{self._print(expr.lhs)} {expr.rel_op} {self._print(expr.rhs)}"

    def _print_Or(self, expr: Any) -> str:
        return self.stringify(expr.args, " or ", PRECEDENCE["Or"])

    def _print_And(self, expr: Any) -> str:
        return self.stringify(expr.args, " and ", PRECEDENCE["And"])

    def _print_Mod(self, expr: Any) -> str:
        return f"({self.stringify(expr.args, ' % ', PRECEDENCE['Mul'])})"

    _print_PythonMod = _print_Mod
