"""Make a file fail at sizes for which it would be wrong.

ONNX has no assertion. So an input is reshaped to its own shape, plus one if a limit is broken,
which any runtime refuses. The node's name, which runtimes print, states the limit.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from qonnx_core.graph.edits import Builder
from qonnx_torch._export.capture.axes import Axis, FixedAxis, with_totals
from qonnx_torch._export.record.limits import Limit

_INT, _DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE
# By the name of the expression's class. These take any number of operands, two at a time.
_SAME_TYPE = {"Add": "Add", "Mul": "Mul", "Min": "Min", "Max": "Max"}
_LOGICAL = {"And": "And", "Or": "Or"}
_COMPARISONS = {
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "StrictGreaterThan": "Greater",
    "LessThan": "LessOrEqual",
    "GreaterThan": "GreaterOrEqual",
}
# The Cast to an integer that follows them truncates.
_TO_INTEGER = {
    **dict.fromkeys(("FloorToInt", "floor"), "Floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "Ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "Identity"),
    "RoundToInt": "Round",
}


def enforce(model: ir.Model, axes: Sequence[Axis], limits: Sequence[Limit]) -> None:
    graph, axes = model.graph, with_totals(axes)
    for limit in limits:
        names = {symbol.name for symbol in limit.holds.free_symbols}
        concerned = [axis for axis in axes if axis.name in names]
        inputs = [graph.inputs[i] for i in sorted({i for a in axes for i, _ in a.dimensions})]
        # A runtime may drop a guard on which no output depends.
        x = next((x for x in inputs if x.uses()), inputs[0])
        readers, taken = list(x.uses()), sum((n.name or "").startswith("guard") for n in graph)
        build = Builder(graph[0], f"guard_{taken}")
        formula = _Formula(build, graph, concerned)
        try:
            is_broken = formula.node("Not", formula.of(limit.holds))
        except NotImplementedError as error:
            reason = f"{limit.reason} ONNX cannot test for that, since it uses {error}."
            raise FixedAxis(concerned[0], reason) from error
        shape = formula.node("Add", formula.node("Shape", x), formula.cast(is_broken, _INT))
        checked = build.node("checked", "Reshape", [x, shape], allowzero=1)
        checked.type, checked.shape = x.type, x.shape
        guard = checked.producer()
        assert guard is not None
        guard.name = f"guard_{taken}: this file needs {limit.rule}"
        for reader, index in readers:
            reader.replace_input_with(index, checked)


class _Formula:
    """Writes an expression on sizes as nodes. Like Python, they compute in int64 and float64."""

    def __init__(self, build: Builder, graph: ir.Graph, axes: Sequence[Axis]) -> None:
        self._build, self._graph = build, graph
        self._dimensions = {axis.name: axis.dimensions[0] for axis in axes}
        self._written: dict[sympy.Basic, ir.Value] = {}
        self._count = 0

    def of(self, expression: sympy.Basic) -> ir.Value:
        if expression not in self._written:
            self._written[expression] = self._write(expression)
        return self._written[expression]

    def node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        self._count += 1
        result = self._build.node(f"{op_type}_{self._count}", op_type, inputs, **attributes)
        dtype: Any = attributes.get("to", _INT if op_type == "Shape" else inputs[0].dtype)
        result.dtype = ir.DataType.BOOL if op_type in _COMPARISONS.values() else dtype
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.node("Cast", value, to=dtype)

    def _write(self, expression: Any) -> ir.Value:
        kind = type(expression).__name__
        if expression.is_Symbol:
            index, number = self._dimensions[expression.name]
            return self.node("Shape", self._graph.inputs[index], start=number, end=number + 1)
        if expression.is_Number:
            number_type = np.int64 if expression.is_Integer else np.float64
            return self._build.constant("number", np.array([expression], number_type))
        operands = [self.of(argument) for argument in expression.args]
        if any(operand.dtype == _DOUBLE for operand in operands):
            operands = [self.cast(operand, _DOUBLE) for operand in operands]
        if op_type := (_SAME_TYPE | _LOGICAL | _COMPARISONS).get(kind):
            return reduce(lambda a, b: self.node(op_type, a, b), operands)
        if kind in _TO_INTEGER:
            return self.cast(self.node(_TO_INTEGER[kind], self.cast(operands[0], _DOUBLE)), _INT)
        doubles = (self.cast(operand, _DOUBLE) for operand in operands)
        others: dict[str, Callable[[], ir.Value]] = {
            "Not": lambda: self.node("Not", *operands),
            "Abs": lambda: self.node("Abs", *operands),
            "Unequality": lambda: self.node("Not", self.node("Equal", *operands)),
            "ToFloat": lambda: next(doubles),
            "OpaqueUnaryFn_sqrt": lambda: self.node("Sqrt", *doubles),
            **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda: self.node("Div", *doubles)),
            **dict.fromkeys(
                ("Pow", "PowByNatural", "FloatPow"), lambda: self.node("Pow", *doubles)
            ),
            **dict.fromkeys(("Mod", "PythonMod"), lambda: self._divide(*operands)[1]),
            **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda: self._divide(*operands)[0]),
        }
        if kind not in others:
            raise NotImplementedError(kind)
        return others[kind]()

    def _divide(self, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
        """As `divmod`. ONNX's own Div rounds integers towards zero."""
        if a.dtype == _DOUBLE:
            quotient = self.node("Floor", self.node("Div", a, b))
            return quotient, self.node("Sub", a, self.node("Mul", quotient, b))
        rest = self.node("Mod", a, b)
        return self.node("Div", self.node("Sub", a, rest), b), rest
