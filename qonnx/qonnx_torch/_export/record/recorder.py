"""Record what PyTorch computes at each quantizer, by running the captured graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.record import Record, RecordedActivation, WeightCodes
from qonnx_core.parity.compare import compare_output
from qonnx_core.scheme.decoding import evaluate
from qonnx_core.scheme.quantizers import (
    ActivationQuantizer,
    EncodedWeight,
    Float8Quantizer,
    WeightQuantizer,
)
from qonnx_torch._export.capture.axes import Axis, FixedAxis, example_to_trace, sizes_of
from qonnx_torch._export.capture.conditions import Origin
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.program import Capture, least_wanted
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.capture.rounding import record_rounding
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.bounds import FALSE, at
from qonnx_torch._export.record.dynamic import record_dynamic
from qonnx_torch._export.record.float8 import record_float8
from qonnx_torch._export.record.recognized import record_recognized
from qonnx_torch._export.record.wide_sums import WideSums
from qonnx_torch._layers.dynamic import DYNAMIC_OPERATORS
from qonnx_torch._support.symbolic import without_values

aten = torch.ops.aten
_EXTREMES = (aten.max.default, aten.min.default)


class CaptureMismatch(QonnxError):
    """The graph does not compute what the model does."""

    def __init__(self, inputs: Sequence[Tensor], cause: str) -> None:
        super().__init__(
            f"On inputs of shape {[list(x.shape) for x in inputs]}, {cause} Look for code that "
            "depends on a size, or that runs differently while it is being exported."
        )
        self.cause = cause


def record_example(
    reference: Reference, capture: Capture, findings: Findings, axes: Sequence[Axis]
) -> Record:
    example = reference.inputs.tensors
    try:
        return record(reference, Recorder(capture, findings), example, reference.outputs)
    except CaptureMismatch as error:
        if not (grown := [axis for axis in axes if axis.size(example) == 1]):
            raise
        traced = example_to_trace(example, axes)
        # This raises if the size is not to blame.
        record(reference, Recorder(capture, findings), traced, reference.run(traced))
        ones = at(sizes_of(axes, example))
        places = [
            f" {condition.place}"
            for condition in capture.log.conditions()
            if condition.origin < Origin.OPERATOR and ones.of(condition.holds) == FALSE
        ]
        reason = f"the model takes another path at size 1{''.join(places[:1])}: {error.cause}"
        raise FixedAxis(least_wanted(grown), reason) from error


def graph_runs(capture: Capture, inputs: Sequence[Tensor]) -> bool:
    try:
        Recorder(capture, Findings()).run_on(inputs)
    except Exception:
        return False
    return True


def shapes_fit(capture: Capture, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether the graph's operators take inputs of these shapes. It computes no value."""
    with without_values():
        inputs = [
            torch.empty(shape, dtype=node.meta["val"].dtype)
            for shape, node in zip(shapes, capture.inputs, strict=True)
        ]
        values: dict[fx.Node, Any] = dict(zip(capture.inputs, inputs, strict=True))
        interpreter = fx.Interpreter(capture.program.graph_module)
        try:
            interpreter.run(initial_env=values | capture.constants, enable_io_processing=False)
        except Exception:
            return False
    return True


def record(
    reference: Reference,
    recorder: "Recorder",
    inputs: Sequence[Tensor],
    expected: Mapping[str, Tensor],
) -> Record:
    """`expected` is what the user's own model gave. The graph has to agree with it."""
    capture = recorder.capture
    try:
        outputs = require_same_outputs(recorder, inputs, expected)
    except CaptureMismatch:
        if not (recorder.results and _agrees_but_for_sums(reference, capture, inputs)):
            raise
        # The outputs have to be those that follow from the recorded codes.
        outputs = [y.numpy() for y in recorder.results]
    weights = capture.weight_codes
    for each in capture.quantizers:
        if isinstance(each, WeightQuantizer) and each.name not in weights:
            weights[each.name] = WeightCodes.of(each.grid, each.codes)
        elif isinstance(each, EncodedWeight) and each.name not in weights:
            weights[each.name] = WeightCodes.of_values(evaluate(each.decoding))
    arrays = [_to_numpy(f"input {index}", x) for index, x in enumerate(inputs)]
    return Record(arrays, recorder.activations, weights, outputs)


def _agrees_but_for_sums(reference: Reference, capture: Capture, inputs: Sequence[Tensor]) -> bool:
    """A model may lay out a product in another way at one size, as attention does for one token.

    Its sums then differ in the last bit. That flips a code, and the flips grow from layer to layer.
    """
    with suppress(QonnxError), WideSums():
        require_same_outputs(Recorder(capture, Findings()), inputs, reference.run(inputs))
        return True
    return False


def require_same_outputs(
    recorder: "Recorder", inputs: Sequence[Tensor], expected: Mapping[str, Tensor]
) -> list[np.ndarray]:
    """Run the graph, and return `expected` as arrays."""
    outputs = [_to_numpy(name, tensor) for name, tensor in expected.items()]
    try:
        results = recorder.run_on(inputs)
    except QonnxError:
        raise
    except Exception as error:
        raise CaptureMismatch(inputs, f"the captured graph fails ({brief(error)}).") from error
    if all(np.array_equal(a.numpy(), b) for a, b in zip(results, outputs, strict=True)):
        # A NaN that no output depends on, as in padding, is no fault.
        for name, recorded in recorder.activations.items():
            recorder.activations[name] = replace(recorded, has_nan=False)
        return outputs
    for name, result, output in zip(expected, results, outputs, strict=True):
        if not np.array_equal(result.numpy(), output, equal_nan=output.dtype.kind == "f"):
            row = compare_output(name, result.numpy(), output)
            # Parity reports a NaN at its first quantizer, which makes a code of it.
            if not row.ok and not any(
                recorded.has_nan for recorded in recorder.activations.values()
            ):
                cause = f"'{name}' of the captured graph is not the model's: {row.detail}."
                raise CaptureMismatch(inputs, cause)
    return outputs


def _to_numpy(name: str, tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except TypeError as error:
        raise QonnxError(
            f"'{name}' is {tensor.dtype}, which onnxruntime cannot exchange with NumPy. Export "
            "model.float(), with float32 inputs."
        ) from error


class Recorder(fx.Interpreter):
    def __init__(self, capture: Capture, findings: Findings) -> None:
        super().__init__(capture.program.graph_module)
        self.extra_traceback = False
        self.activations: dict[str, RecordedActivation] = {}
        self.shapes: dict[fx.Node, torch.Size] = {}
        self.results: list[Tensor] = []
        self.capture, self._findings = capture, findings
        # The interpreter frees a value after its last use, which may be early in a quantizer.
        self._sources: dict[fx.Node, Tensor] = {}
        self._readers = Counter(quantizer.source for quantizer in findings.quantizers.values())

    def run_on(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values: dict[fx.Node, Any] = dict(zip(self.capture.inputs, inputs, strict=True))
        self._sources = {node: x for node, x in values.items() if node in self._readers}
        self.results = self.run(
            initial_env=values | self.capture.constants, enable_io_processing=False
        )
        return self.results

    def run_node(self, node: fx.Node) -> Any:
        result = self._compute(node)
        if isinstance(result, Tensor):
            self.shapes[node] = result.shape
        if node in self._readers:
            self._sources[node] = result
        if step := self._findings.steps.get(node):
            operands = list(self.fetch_args_kwargs_from_env(node)[0])
            self.activations[step.name] = record_rounding(node, operands, result)
        if node.target in DYNAMIC_OPERATORS:
            *args, name = self.fetch_args_kwargs_from_env(node)[0]
            if recorded := record_dynamic(node.target, args, result):
                self.activations[name] = recorded
        if quantizer := self._findings.quantizers.get(node):
            source = quantizer.source
            self._readers[source] -= 1
            x = self._sources[source] if self._readers[source] else self._sources.pop(source)
            self.activations[quantizer.name] = record_recognized(
                quantizer, x.numpy(), result.numpy()
            )
        return result

    def _compute(self, node: fx.Node) -> Any:
        if node.target in _EXTREMES and not (x := self.env[node.all_input_nodes[0]]).numel():
            # PyTorch refuses an empty tensor, so models skip this step. ONNX takes one.
            return x.new_zeros(())
        if node.target is PLACEHOLDER:
            x, index = self.fetch_args_kwargs_from_env(node)[0]
            if isinstance(quantizer := self.capture.quantizers[index], ActivationQuantizer):
                self.activations[quantizer.name] = recorded = RecordedActivation.of_grid(
                    quantizer.grid, x.numpy()
                )
                levels = torch.from_numpy(quantizer.grid.levels(recorded.codes))
                return torch.empty_like(x).copy_(levels)
            if isinstance(quantizer, Float8Quantizer):
                self.activations[quantizer.name] = recorded = record_float8(quantizer, x.numpy())
                return torch.empty_like(x).copy_(torch.from_numpy(recorded.codes))
            return x
        return super().run_node(node)
