"""Decide whether the arithmetic that ends in one node is a uniform quantizer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_core.scheme.arithmetic import Arithmetic
from qonnx_core.scheme.term import Term, constant
from qonnx_torch._export.capture.rounding import dtype_of
from qonnx_torch._export.recognize.fitting.fit import fit
from qonnx_torch._export.recognize.fitting.step_function import (
    NoGrid,
    Unbounded,
    find_step_function,
)
from qonnx_torch._export.recognize.symbolic.dataflow import range_of
from qonnx_torch._export.recognize.symbolic.formulas import Formula, Formulas, shape_of
from qonnx_torch._export.recognize.symbolic.intervals import EVERYTHING, bounds
from qonnx_torch._export.recognize.symbolic.straight_through import noise, noisy_before_rounding


def analyse(result: fx.Node, formulas: Formulas) -> tuple[fx.Node, Term, Arithmetic]:
    """Its source, its formula and its grid. Raises `NoGrid` if it has none."""
    local, formula = formulas, formulas.of(result)
    if (fragile := _fragile_part(formula.term)) is not None:
        # That part stays outside, and the quantizer gets its values as they really are.
        start = next(n for n in formulas.before(result) if formulas.of(n).term is fragile)
        local = formulas.fresh(start)
        if (formula := local.of(result)).source is not start:
            raise NoGrid("its clamp is a sum, whose errors reach a threshold. Use torch.clamp.")
    source, term = formula.source, formula.term
    assert source is not None
    try:
        step_function = find_step_function(term, EVERYTHING)
    except Unbounded:
        if (domain := range_of(source, formulas)) == EVERYTHING:
            raise
        step_function = find_step_function(term, domain)
    axis = None if formula.axis is None else formula.axis + len(shape_of(source))
    arithmetic = fit(term, step_function, axis)
    # A cast of a huge float to int32 is undefined, so the outer steps are probed further in.
    reach = 1024 * (
        np.abs(step_function.first[:, -1:]) + np.abs(step_function.last[:, :1]) + 2.0**-10
    ).clip(max=2.0**20)
    _compare_with_pytorch(
        result,
        local,
        formula,
        np.hstack([step_function.first, step_function.last]).clip(-reach, reach),
    )
    return source, term, arithmetic


def _fragile_part(term: Term) -> Term | None:
    """A part whose rounding errors change the codes of clipped values."""
    channel, ends = np.arange(term.channels), np.array(EVERYTHING, np.float32)
    for part in reversed(noisy_before_rounding(term)):
        limits = bounds(part, ends[:1], ends[1:], channel)
        for limit, error in zip(limits, noise(part, *limits), strict=True):
            below, above = (
                term.replace({part: constant(limit + sign * error)})(ends[:1], channel)
                for sign in (-1, 1)
            )
            if (below != above).any():
                return part
    return None


def _compare_with_pytorch(
    result: fx.Node, formulas: Formulas, formula: Formula, probes: np.ndarray
) -> None:
    """Run the graph's own nodes on both sides of every threshold."""
    assert formula.source is not None
    rank = len(shape_of(formula.source))
    channel_shape = [1] * rank
    if formula.axis is not None:
        channel_shape[formula.axis] = -1
    channel = np.arange(formula.term.channels)
    x = np.broadcast_to(probes.T, (probes.shape[1], len(channel)))
    shaped = torch.tensor(x).reshape(len(x), *channel_shape)
    values: dict[fx.Node, Tensor] = {formula.source: shaped}

    def value(node: fx.Node) -> Any:
        if node not in values and (array := formulas.of(node).term.value) is not None:
            values[node] = torch.tensor(array, dtype=dtype_of(node))
            if shape_of(node):
                values[node] = values[node].reshape(channel_shape if np.ndim(array) else [1])
        return values.get(node)

    for node in [*formulas.before(result)[1:], result]:
        args, kwargs = fx.node.map_arg((node.args, dict(node.kwargs)), value)
        values[node] = _call_on_probes(node, args, kwargs, shaped.shape)
    actual = values[result].reshape(x.shape).numpy()
    if not np.array_equal(actual, formula.term.as_written()(x, channel), equal_nan=True):
        raise NoGrid(
            "PyTorch's results at its thresholds are not those of its formula. Write it with "
            "clamp, round and plain arithmetic."
        )


def _call_on_probes(node: fx.Node, args: Any, kwargs: Any, shape: torch.Size) -> Tensor:
    aten = torch.ops.aten
    if node.target in (aten.view.default, aten.expand.default):
        return args[0]
    if node.target in (aten.copy.default, aten.index_put.default):
        target = torch.zeros((), dtype=dtype_of(node)) if args[0] is None else args[0]
        args = target.expand(shape).clone(), *args[1:]
    kwargs = {key: value for key, value in kwargs.items() if key != "memory_format"}
    return node.target(*args, **kwargs)  # type: ignore[operator]
