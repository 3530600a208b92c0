"""A formula in one variable, made of steps that IEEE 754 defines to the last bit.

NumPy, PyTorch and onnxruntime therefore all give it the same value. Operators have ONNX's names.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

FLOAT, DOUBLE, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(bool)
TO_WHOLE = ("Floor", "Ceil", "Round")
COMPARISONS = ("Less", "LessOrEqual", "Equal")
JUMPS = (*TO_WHOLE, *COMPARISONS, "Sign")

FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Min": np.minimum,
    "Max": np.maximum,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sign": np.sign,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Equal": np.equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Where": np.where,
    # A value of a narrow integer type. What it becomes outside the type's range is not modelled.
    "Within": lambda x, low, high: np.where((low <= x) & (x <= high), x, np.nan),
    # A formula as written, and a simpler one that is equal but for rounding errors.
    "Ideally": lambda written, simpler: simpler,
}


@dataclass(frozen=True, eq=False)
class Term:
    """Equal terms are the same object."""

    op: str
    dtype: np.dtype
    args: tuple["Term", ...] = ()
    # Of a constant: one number, or one for each channel.
    value: np.ndarray | None = None

    @cached_property
    def is_discrete(self) -> bool:
        """Whether the variable reaches it only through steps that jump."""
        if self.op == "Ideally":
            return self.args[1].is_discrete
        return self is not X and (self.op in JUMPS or all(arg.is_discrete for arg in self.args))

    @cached_property
    def parts(self) -> tuple["Term", ...]:
        """Everything in it, itself included: each once, and each after its own parts."""
        return (*dict.fromkeys(part for arg in self.args for part in arg.parts), self)

    @property
    def channels(self) -> int:
        return max((array.size for array in self.constants()), default=1)

    def has(self, *ops: str) -> bool:
        return any(part.op in ops for part in self.parts)

    def constants(self) -> list[np.ndarray]:
        return [part.value for part in self.parts if part.value is not None]

    def replace(self, replacements: Mapping["Term", "Term"]) -> "Term":
        return self._rebuild(lambda old, new: replacements.get(old, new))

    def as_written(self) -> "Term":
        return self._rebuild(lambda _, t: t.args[0] if t.op in ("Ideally", "Within") else t)

    def idealized(self) -> "Term":
        return self._rebuild(lambda _, t: t.args[1] if t.op == "Ideally" else t)

    def _rebuild(self, change: Callable[["Term", "Term"], "Term"]) -> "Term":
        new: dict[Term, Term] = {}
        for part in self.parts:
            args = tuple(new[arg] for arg in part.args)
            new[part] = change(part, _make(part.op, part.dtype, args) if args else part)
        return new[self]

    def __call__(self, x: np.ndarray, channel: np.ndarray | int = 0) -> np.ndarray:
        """Its value, in the precision of `x` if that is higher. `channel` broadcasts against it."""
        values: dict[Term, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for part in self.parts:
                if part.value is not None:
                    values[part] = part.value[channel] if part.value.ndim else part.value
                elif not part.args:
                    values[part] = x
                else:
                    values[part] = compute(part, [values[arg] for arg in part.args])
        return np.broadcast_to(values[self], np.broadcast_shapes(x.shape, np.shape(channel)))


X = Term("Input", FLOAT)
# In the formula that follows a quantizer's codes: their dequantized value.
LEVEL = Term("Level", FLOAT)

_TERMS: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def constant(value: Any, dtype: np.dtype = FLOAT) -> Term:
    with np.errstate(over="ignore"):
        array = np.array(value, dtype)
    if (array == array.flat[0]).all():
        array = np.array(array.flat[0])
    return _TERMS.setdefault((dtype, array.tobytes()), Term("Constant", dtype, value=array))


def apply(op: str, *operands: Term | float) -> Term:
    """Plain numbers take the type of the last term among `operands`."""
    dtype = next((a.dtype for a in reversed(operands) if isinstance(a, Term)), FLOAT)
    args = tuple(a if isinstance(a, Term) else constant(a, dtype) for a in operands)
    return _make(op, BOOL if op in COMPARISONS else dtype, args)


def cast(term: Term, dtype: np.dtype) -> Term:
    if term.dtype == dtype:
        return term
    return apply("Not", apply("Equal", term, 0)) if dtype == BOOL else _make("Cast", dtype, (term,))


def truncated(x: Term) -> Term:
    if x.op in TO_WHOLE:
        return x
    return apply("Where", apply("Less", x, 0), apply("Ceil", x), apply("Floor", x))


def compute(term: Term, operands: list[np.ndarray]) -> np.ndarray:
    return operands[0].astype(term.dtype) if term.op == "Cast" else FUNCTIONS[term.op](*operands)


def _make(op: str, dtype: np.dtype, args: tuple[Term, ...]) -> Term:
    term = Term(op, dtype, args)
    if len(values := [arg.value for arg in args if arg.value is not None]) == len(args):
        with np.errstate(all="ignore"):
            return constant(compute(term, values), dtype)
    return _TERMS.setdefault((op, dtype, *map(id, args)), term)
