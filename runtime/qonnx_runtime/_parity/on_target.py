"""Load and run a file in its target's own runtime, and compare that with the file as written.

A runtime may skip a rounding, or break a tie the other way, and later layers spread that. So it may
lie about as far from the file as the file does from itself when its quantizers round at random.
"""

import bisect
from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from qonnx_core.graph.edits import constant, first_input, is_op, producer
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.randomness import seed_random_nodes
from qonnx_core.parity.jitter import CodeError, add_dither
from qonnx_core.parity.tolerance import loose_tolerance
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_core.targets.quant_nodes import DOMAINS as QONNX_DOMAINS
from qonnx_core.targets.runtime import Run, RuntimeFailure
from qonnx_core.targets.target import Target
from qonnx_runtime._parity.providers import working_provider
from qonnx_runtime._parity.runners import Arrays
from qonnx_runtime._stock import NO_OPTIMIZATION, RunFailure, open_session, run_by_name, run_once

# Each dithered run is a random sample, which for a small output can come out small.
_MOST_RUNS, _MARGIN = 16, 2
# Another runtime approximates functions in its own way, and GPUs sum with fewer bits.
_FLOAT_SLACK = 16
# The share of an output's norm by which quantizers that only the file has may move it.
_FILLER_ERROR = 0.03


class TargetCheck:
    """The file is loaded once, for all inputs."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self._model, self._target = model, target
        provider = target.provider
        self.runtime = (
            working_provider(provider, target.provider_package)
            if provider
            else target.installed_runtime()
        )

    @property
    def note(self) -> str:
        name = self._target.name
        if self.runtime is None:
            return f"Only our rules for {name} were checked: its runtime is not installed here."
        return f"Checked against our rules for {name}, and in {self.runtime.name} itself."

    def fault(self, inputs: Arrays | None) -> str | None:
        """Without inputs, the file is only loaded."""
        if inputs is not None and (fault := self._too_coarse(inputs)):
            return fault
        if (runtime := self.runtime) is None:
            return None
        action = "load"
        try:
            run, action = self._run, "run"
            if inputs is None or self._means(self._model, inputs, run(inputs)):
                return None
        except RuntimeFailure as error:
            return (
                f"{runtime.name} cannot {action} the file ({error}). Export it for "
                f'"{self._target.name}". If it was, write that step with other operators'
            )
        place = self._first_wrong(
            lambda part: self._means(part, inputs, runtime.load(part)(inputs))
        )
        remedy = "other bits" if self._target.rounds_every_result else 'the rule "float"'
        return (
            f"{runtime.name} gives other results than the file means, first in {place}. "
            f'Export it for "{self._target.name}". If it was, give the layers there {remedy}'
        )

    def _too_coarse(self, inputs: Arrays) -> str | None:
        """The quantizers that only the file has must not show in its results."""

        def is_fine(model: ir.Model) -> bool:
            outputs = _as_written(model, inputs)
            return _agrees(self._target.as_simulated(model), inputs, outputs, share=_FILLER_ERROR)

        if not self._target.rounds_every_result or is_fine(self._model):
            return None
        return (
            f"16 bits are too few for the range that {self._first_wrong(is_fine)} may have. "
            "Put a quantizer there, or leave that step out of the model"
        )

    def _means(self, model: ir.Model, inputs: Arrays, outputs: list[np.ndarray]) -> bool:
        return _agrees(as_standard(model), inputs, outputs, self._target.code_error)

    def _first_wrong(self, is_right: Callable[[ir.Model], bool]) -> str:
        """By bisection over the quantized tensors, with the graph cut off after each."""
        _with_types(model := self._model.clone())
        names = [str(node.outputs[0].name) for node in model.graph if _gives_levels(node)]

        def is_wrong(name: str) -> bool:
            start = model.clone()
            start.graph.outputs[:] = [ir.convenience.create_value_mapping(start.graph)[name]]
            RemoveUnusedNodesPass()(start)
            try:
                return not is_right(start)
            except RuntimeFailure:
                return True

        index = bisect.bisect_left(names, True, key=is_wrong)
        return f"'{names[index]}'" if index < len(names) else "the steps after the last quantizer"

    @cached_property
    def _run(self) -> Run:
        assert self.runtime is not None
        return self.runtime.load(self._model)


def _as_written(model: ir.Model, inputs: Arrays) -> list[np.ndarray]:
    return list(run_once(model, inputs, graph_optimization_level=NO_OPTIMIZATION).values())


def _agrees(
    model: ir.Model,
    inputs: Arrays,
    outputs: list[np.ndarray],
    code_error: Callable[[ir.Node], CodeError] = lambda _: CodeError(),
    share: float = 0,
) -> bool:
    """`share` of an output's norm is allowed in any case."""
    if seed_random_nodes(model := model.clone()):
        return True  # Each runtime draws other numbers.
    expected = _as_written(model, inputs)
    if len(outputs) != len(expected):
        return False
    errors = np.array(list(map(_distance, outputs, expected)))
    if share:
        errors[errors <= share * np.array([_distance(0 * y, y) for y in expected])] = 0
    if not errors.any():
        return True
    _with_types(model)
    add_dither(model.graph, code_error)
    dithered = open_session(model, graph_optimization_level=NO_OPTIMIZATION)
    for _ in range(_MOST_RUNS):
        try:
            spreads = list(map(_distance, run_by_name(dithered, inputs).values(), expected))
        except RunFailure:  # Such as an index that was computed with Floor.
            continue
        errors[errors <= _MARGIN * np.array(spreads)] = 0
        if not errors.any():
            return True
    return False


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the errors that float noise does not explain."""
    if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "fiub":
        return 0.0  # A sequence, or text.
    if actual.shape != expected.shape:
        return np.inf
    slack = _FLOAT_SLACK * loose_tolerance(expected) if expected.dtype.kind == "f" else 0
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        errors = np.where(is_same | (np.abs(a - b) <= slack), 0, a - b)
        return float(np.nan_to_num(np.linalg.norm(errors.ravel()), nan=np.inf, posinf=np.inf))


def _with_types(model: ir.Model) -> None:
    inline_functions(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _gives_levels(node: ir.Node) -> bool:
    """Those of an activation."""
    if node.domain in QONNX_DOMAINS:
        return constant(node.inputs[0]) is None
    quantize = is_op(node, "DequantizeLinear") and producer(first_input(node), "QuantizeLinear")
    return isinstance(quantize, ir.Node) and constant(quantize.inputs[0]) is None
