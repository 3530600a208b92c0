"""Cut a graph at its tensors of codes, so that each layer can be fed values of our choosing."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op, operand, producer
from qonnx_core.graph.layers import layer_before
from qonnx_runtime._parity.runners import Arrays, Runner, Runners


class CutGraph:
    """`model` with each of `tensors` as an output, and as a new input to whatever read it.

    Cutting at codes leaves each Q and DQ beside its layer, so the same layers fuse.
    """

    def __init__(
        self, model: ir.Model, tensors: Mapping[str, ir.Value], example: Arrays, runners: Runners
    ) -> None:
        self._model = model = model.clone()
        graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
        tensors = {name: values[str(value.name)] for name, value in tensors.items()}
        self._outputs = [str(value.name) for value in graph.outputs]
        readers = {name: list(value.uses()) for name, value in tensors.items()}
        scans = {node.attributes["body"].as_graph(): node for node in graph if is_op(node, "Scan")}
        owners = {name: scans.get(value.graph) for name, value in tensors.items()}  # type: ignore[arg-type]
        tensors = {name: _every_step(owners[name], value) for name, value in tensors.items()}
        self._tensors = {name: str(value.name) for name, value in tensors.items()}
        graph.outputs.extend(value for value in tensors.values() if not value.is_graph_output())
        self._runners, self._exposed = runners, runners.judged(model.clone())
        self._last: tuple[Arrays, Arrays] | None = None
        free = self.free_running_codes(example)
        self._dtypes = {name: codes.dtype for name, codes in free.items()}
        is_fixed = all(
            value.shape is not None and value.shape.is_static() for value in graph.inputs
        )
        for name, value in tensors.items():
            fed = ir.val(f"{value.name}/fed", ir.DataType.from_numpy(self._dtypes[name]))
            # With other sizes known than in the file, onnxruntime would fuse other nodes.
            shape = free[name].shape
            fed.shape = value.shape or ir.Shape(shape if is_fixed else [None] * len(shape))
            graph.inputs.append(fed)
            fed = _one_step(owners[name], fed)
            for node, index in readers[name]:
                node.replace_input_with(index, fed)
        self.optimized = runners.judged(model)

    def free_running_codes(self, inputs: Arrays) -> Arrays:
        if self._last is None or self._last[0] is not inputs:
            results = self._exposed(inputs)
            self._last = inputs, {name: results[tensor] for name, tensor in self._tensors.items()}
        return self._last[1]

    @cached_property
    def unoptimized(self) -> Runner:
        return self._runners.as_written(self._model)

    @cached_property
    def on_our_kernels(self) -> Runner:
        return self._runners.ours(self._model)

    def run(self, runner: Runner, inputs: Arrays, codes: Arrays) -> tuple[Arrays, list[np.ndarray]]:
        """The codes and the outputs that the file computes, each from the given codes before it."""
        feeds = {
            f"{tensor}/fed": np.asarray(codes[name], self._dtypes[name])
            for name, tensor in self._tensors.items()
        }
        results = runner({**inputs, **feeds})
        computed = {name: results[tensor] for name, tensor in self._tensors.items()}
        return computed, [results[name] for name in self._outputs]


def _every_step(scan: ir.Node | None, value: ir.Value) -> ir.Value:
    """For a value in the body of `scan`, a new output that stacks it."""
    if scan is None:
        return value
    scan.attributes["body"].as_graph().outputs.append(value)
    scan.resize_outputs(len(scan.outputs) + 1)
    stacked = scan.outputs[-1]
    stacked.name, stacked.type = f"{value.name}/steps", value.type
    return stacked


def _one_step(scan: ir.Node | None, stacked: ir.Value) -> ir.Value:
    """The reverse: a new input of the body, which goes through `stacked`."""
    if scan is None:
        return stacked
    scan.resize_inputs(len(scan.inputs) + 1)
    scan.replace_input_with(len(scan.inputs) - 1, stacked)
    count = scan.attributes["num_scan_inputs"].as_int()
    scan.attributes.add(ir.AttrInt64("num_scan_inputs", count + 1))
    step = ir.val(f"{stacked.name}/step", stacked.dtype)
    scan.attributes["body"].as_graph().inputs.append(step)
    return step


def bias_slack(codes: ir.Value, scale: np.ndarray) -> float:
    """By how many steps of `scale` an int32 bias in the layer before `codes` can be off."""
    layer = layer_before(codes)
    if layer is None or layer.target is None or (bias := operand(layer.node, 2)) is None:
        return 0.0
    # onnxruntime rounds a float bias by itself.
    stored = producer(bias, "DequantizeLinear")
    accumulator_scale = layer.accumulator_scale if stored is None else constant(stored.inputs[1])
    return (
        0.0
        if accumulator_scale is None
        else float(np.abs(accumulator_scale).max() / (2 * scale.min()))
    )
