"""Cut a graph at its tensors of codes, so that each layer can be fed values of our choosing."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import constant, first_input, is_op, operand, producer
from qonnx_runtime._ort import open_session, run_by_name, run_once

Arrays = dict[str, np.ndarray]


class CutGraph:
    """`model` with each of `tensors` as an output, and as a new input to whatever read it.

    It edits `model`. Cutting at codes leaves each Q and DQ beside its layer, so the same layers
    fuse.
    """

    def __init__(
        self, model: ir.Model, tensors: Mapping[str, ir.Value], inputs: Mapping[str, np.ndarray]
    ) -> None:
        graph = model.graph
        self._inputs = dict(inputs)
        self._outputs = [str(value.name) for value in graph.outputs]
        readers = {name: list(value.uses()) for name, value in tensors.items()}
        scans = {node.attributes["body"].as_graph(): node for node in graph if is_op(node, "Scan")}
        owners = {name: scans.get(value.graph) for name, value in tensors.items()}  # type: ignore[arg-type]
        tensors = {name: _every_step(owners[name], value) for name, value in tensors.items()}
        self._tensors = {name: str(value.name) for name, value in tensors.items()}
        graph.outputs.extend(value for value in tensors.values() if not value.is_graph_output())
        self._free_running = run_once(model, inputs)
        for name, value in tensors.items():
            fed = ir.val(f"{value.name}/fed", self._dtype(value))
            # With sizes that the file leaves open, onnxruntime would fuse other nodes.
            fed.shape = value.shape or ir.Shape(self._free_running[str(value.name)].shape)
            graph.inputs.append(fed)
            fed = _one_step(owners[name], fed)
            for node, index in readers[name]:
                node.replace_input_with(index, fed)
        self._session = open_session(model)

    def _dtype(self, value: ir.Value) -> ir.DataType:
        return ir.DataType.from_numpy(self._free_running[str(value.name)].dtype)

    def free_running_codes(self) -> Arrays:
        return {name: self._free_running[tensor] for name, tensor in self._tensors.items()}

    def run(self, codes: Mapping[str, np.ndarray]) -> tuple[Arrays, list[np.ndarray]]:
        """The codes and the outputs that the file computes, each from the given codes before it."""
        feeds = {
            f"{tensor}/fed": np.asarray(codes[name], self._free_running[tensor].dtype)
            for name, tensor in self._tensors.items()
        }
        results = run_by_name(self._session, {**self._inputs, **feeds})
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
    value = codes
    while (node := producer(value, "Clip", "QuantizeLinear", "Relu")) is not None:
        value = first_input(node)
    if (layer := producer(value, "Conv", "Gemm")) is None:
        return 0.0
    if (bias := producer(operand(layer, 2), "DequantizeLinear")) is None:
        return 0.0
    if (bias_scale := constant(bias.inputs[1])) is None:
        return 0.0
    return float(np.abs(bias_scale).max() / (2 * scale.min()))
