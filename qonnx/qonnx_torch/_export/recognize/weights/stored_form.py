"""Where no grid fits a weight, keep what the model itself stores, and the steps that decode it.

The weight is computed once more while each ATen operator is noted. Working back from the result,
each tensor is either stored, in its narrowest type, or computed from its operands: whichever
takes fewer bytes.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_core.scheme import decoding as forms
from qonnx_core.scheme.decoding import Decoding, Stored
from qonnx_torch._export.capture.provenance import Derivation
from qonnx_torch._export.recognize.weights.aten_steps import STEPS, Unsupported
from qonnx_torch._export.recognize.weights.encodings import Encoding, is_worth_storing
from qonnx_torch._export.recognize.weights.precision import Precision, is_close
from qonnx_torch._support.dispatcher import is_wrapper
from qonnx_torch._support.torch_internals import operator_name

_HALVES = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}
_FLOAT8 = (
    ir.DataType.FLOAT8E4M3FN,
    ir.DataType.FLOAT8E5M2,
    ir.DataType.FLOAT8E4M3FNUZ,
    ir.DataType.FLOAT8E5M2FNUZ,
)
# They may change only a few values of an operand, as for outliers that stay in float.
_PATCHES = ("write", "where", "index_put", "index_copy", "masked_scatter", "scatter")
# Smaller tensors are not worth a narrower type.
_SMALL = 32


@dataclass(eq=False)
class _Node:
    """A tensor, and the call that gave it, with nodes in place of its tensors."""

    values: np.ndarray
    dtype: torch.dtype
    operator: str = ""
    args: Any = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def operands(self) -> list["_Node"]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, _Node)]


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # By id. The tensor is held so that its id is not used again.
        self._nodes: dict[int, tuple[Tensor, _Node]] = {}

    def node_of(self, tensor: Tensor) -> _Node:
        values, known = _values(tensor), self._nodes.get(id(tensor))
        # A write through a view, or by compiled code, leaves only the values to go by.
        if known is None or not np.array_equal(known[1].values, values, equal_nan=True):
            node = (
                _Node(values, tensor.dtype, "write", known[1:])
                if known
                else _Node(values, tensor.dtype)
            )
            known = self._nodes[id(tensor)] = tensor, node
        return known[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func).removesuffix("_")
        if any(isinstance(x, Tensor) and is_wrapper(x) for x in tree_leaves(args)):
            return NotImplemented
        if name not in STEPS and name not in _PATCHES:
            return func(*args, **kwargs)
        operands = tree_map_only(Tensor, self.node_of, args)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point():
            self._nodes[id(result)] = (
                result,
                _Node(_values(result), result.dtype, name, operands, kwargs),
            )
        return result


def _values(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32, copy=True).numpy()


def recover_stored_form(weight: np.ndarray, derivation: Derivation) -> Encoding | None:
    try:
        with _Tape() as tape:
            result = derivation.replay()
        root = tape.node_of(result)
    except (RuntimeError, TypeError, IndexError):
        # Such as a step on a quantized tensor, or on state that has changed since.
        return None

    @cache
    def smallest(node: _Node) -> Decoding:
        options = [_narrowest(node.values)]
        if node.operator in _PATCHES:
            alike = [x for x in node.operands if x.shape == node.shape]
            patched = (_patched(smallest(x), x.values, node.values) for x in alike)
            options += filter(None, patched)
        elif node.operator:
            with suppress(Unsupported):
                computed = STEPS[node.operator](smallest, node, *node.args, **node.kwargs)
                options.append(
                    forms.rounded_to(computed, _HALVES.get(node.dtype, ir.DataType.FLOAT))
                )
        if node.operator in ("add", "sub"):
            # A straight-through estimator, `w + (q - w).detach()`, is `q`.
            options += [smallest(q) for q in _nearby(node) if is_close(q.values, node.values)]
        return min(options, key=forms.stored_bytes)

    decoding = smallest(root)
    arrays = [
        part.array
        for part in forms.parts(decoding)
        if isinstance(part, Stored) and part.role == "codes"
    ]
    if not arrays or not is_worth_storing(decoding, weight):
        return None
    bits = 8 * forms.stored_bytes(decoding) / weight.size
    return Encoding(
        decoding, f"the model's own stored form, {bits:.1f} bits for each weight", False
    )


def _nearby(node: _Node, depth: int = 3) -> list[_Node]:
    operands = node.operands if depth and node.operator in ("add", "sub", "detach") else []
    return [each for x in operands if x.values.ndim for each in (x, *_nearby(x, depth - 1))]


def _patched(base: Decoding, old: np.ndarray, new: np.ndarray) -> Decoding | None:
    """`base`, whose values are `old`, with those replaced that `new` has otherwise."""
    differs = old != new
    if np.count_nonzero(differs) > new.size / 8:
        return None
    places = np.flatnonzero(differs).astype(np.int32)
    if not places.size:
        return base
    patches = Stored("places", places), Stored("outliers", new.flat[places])
    flat = forms.step("ScatterElements", forms.reshaped(base, (-1,)), *patches)
    return forms.reshaped(flat, new.shape)


def _narrowest(values: np.ndarray) -> Decoding:
    """These values as float32, from the fewest bytes."""
    if values.size < _SMALL or not np.isfinite(values).all():
        return Stored("numbers", values)
    sample, least = values.flat[:: 1 + values.size // 1024], values.min()

    def holds(narrow: Precision) -> bool:
        return all((narrow.rounded(x) == x).all() for x in (sample, values))

    options: list[Decoding] = [Stored("numbers", values)]
    if not (sample % 1).any() and not (values % 1).any() and np.ptp(values) < 2**16:
        codes = forms.cast(forms.stored_codes(values - least, int(np.ptp(values))))
        options.append(
            forms.step("Add", codes, Stored("offset", np.array(least))) if least else codes
        )
    for dtype in (*_FLOAT8, *_HALVES.values()):
        if holds(Precision(dtype)):
            role = "codes" if dtype in _FLOAT8 else "numbers"
            options.append(forms.cast(Stored(role, values.astype(dtype.numpy()))))
            break
    zeros = forms.step(
        "Expand", Stored("number", np.zeros((), np.float32)), forms.integers("shape", *values.shape)
    )
    options += filter(None, [_patched(zeros, np.zeros((), np.float32), values)])
    if len(np.unique(sample)) <= 256:
        table = np.unique(values)
        if 1 < len(table) <= min(256, values.size // 8):
            options.append(forms.looked_up(table, np.searchsorted(table, values)))
    return min(options, key=forms.stored_bytes)
