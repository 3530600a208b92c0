"""Find hand-made hard sigmoids and hard swishes."""

import numpy as np
import torch
from torch import fx

from qonnx_core.scheme.term import FLOAT, Term, X
from qonnx_torch._export.recognize.findings import HardActivation
from qonnx_torch._export.recognize.symbolic.aten_terms import TERM_OF
from qonnx_torch._export.recognize.symbolic.formulas import Formulas
from qonnx_torch._export.recognize.symbolic.piecewise import hard_activation

_OPERATORS = {"HardSigmoid": torch.ops.aten.hardsigmoid, "HardSwish": torch.ops.aten.hardswish}


def find_hard_activations(
    nodes: list[fx.Node], formulas: Formulas
) -> dict[fx.Node, HardActivation]:
    found: dict[fx.Node, HardActivation] = {}
    seen = set()
    for node in nodes:
        if not _may_be_one(formulas.of(node).term):
            continue
        for source in reversed(formulas.before(node)):
            formula = formulas.fresh(source).of(node)
            if formula.source is not source or not (name := hard_activation(formula.term)):
                continue
            # A later node with the same values, such as a needless clamp, belongs to what follows.
            if (source, name) not in seen:
                seen.add((source, name))
                same_bits = formula.term is TERM_OF[_OPERATORS[name]](X)
                found[node] = HardActivation(source, _OPERATORS[name].default, same_bits)
            break
    return found


def _may_be_one(term: Term) -> bool:
    """A quick test: however it is written, it needs a third or a sixth."""
    numbers = np.abs([array for array in term.constants() if not array.ndim], dtype=float)
    close = np.abs(numbers[:, None] - (3, 6, 1 / 3, 1 / 6)) < 1e-6
    return term.dtype == FLOAT and bool(close.any())
