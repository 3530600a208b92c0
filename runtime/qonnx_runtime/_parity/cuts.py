"""Cut a graph at its tensors of codes, so that each layer can be fed values of our choosing."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import constant, first_input, operand, producer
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
        self._tensors = {name: str(value.name) for name, value in tensors.items()}
        graph.outputs.extend(value for value in tensors.values() if not value.is_graph_output())
        self._free_running = run_once(model, inputs)
        for value in tensors.values():
            fed = ir.val(f"{value.name}/fed", self._dtype(value))
            # With sizes that the file leaves open, onnxruntime would fuse other nodes.
            fed.shape = value.shape or ir.Shape(self._free_running[str(value.name)].shape)
            for node, index in value.uses():
                node.replace_input_with(index, fed)
            graph.inputs.append(fed)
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
