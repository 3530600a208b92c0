"""Run an ONNX graph node by node, with the integer kernels that onnxruntime fuses from it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from qonnx_core.formats.loading import load_model
from qonnx_core.graph.edits import constant, first_input, is_op, only_consumer, producer, scalar
from qonnx_core.graph.functions import inline_functions
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_runtime.internal import kernels_of
from qonnx_torch._deployed.integer_kernels import TO_CODES, Operand, layer_to_floats
from qonnx_torch._deployed.operators import EXACT, OPERATORS, is_float8

# What it computes, the values that it reads, and those that it gives.
Step = tuple[Callable[..., Any], list[ir.Value | None], list[ir.Value]]

_TO_FLOATS = ("QGemm", "MatMulIntegerToFloat")
# onnxruntime tabulates these from the very arithmetic that the graph has.
_AS_WRITTEN = ("QLinearConcat", "QLinearLeakyRelu")


class Graph(nn.Module):
    def __init__(self, exported: ir.Model) -> None:
        super().__init__()
        model = as_standard(load_model(exported))
        inline_functions(model)
        self._graph, self._opsets = model.graph, dict(model.opset_imports)
        self._kernels = kernels_of(model)
        self.inexact: set[str] = set()
        self._buffer_names: dict[ir.Value, str] = {}
        self._steps: list[Step] = []
        needed: set[ir.Value | None] = set(self._graph.outputs)
        for node in reversed(self._graph):
            if needed.intersection(node.outputs) and not is_op(node, "Constant"):
                self._steps.insert(0, step := self._step(node))
                needed.update(step[1])
        for value in needed:
            if value is not None and (array := constant(value)) is not None:
                name = self._buffer_names[value] = f"constant{len(self._buffer_names)}"
                is_narrow = value.dtype == ir.DataType.UINT4
                is_odd = value.dtype == ir.DataType.BFLOAT16 or is_float8(value)
                array = array.astype(
                    np.uint8 if is_narrow else np.float32 if is_odd else array.dtype
                )
                self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[ir.Value | None, Any] = {
            v: getattr(self, n) for v, n in self._buffer_names.items()
        }
        values.update([(None, None), *zip(self._graph.inputs, inputs, strict=True)])
        readers = Counter(value for _, reads, _ in self._steps for value in reads)
        readers.update([None, *self._graph.outputs])
        for function, reads, gives in self._steps:
            results = function(*(values[value] for value in reads))
            values.update(
                zip(gives, results if isinstance(results, list) else [results], strict=False)
            )
            for value in reads:
                readers[value] -= 1
                if not readers[value]:
                    del values[value]
        return [values[value] for value in self._graph.outputs]

    def _step(self, node: ir.Node) -> Step:
        heart = first_input(node).producer() if is_op(node, "QuantizeLinear") else None
        if heart is not None and only_consumer(heart.outputs[0]) is node:
            kernel = self._kernels.get(heart, "")
            if kernel in TO_CODES and (operands := _dequantized(heart)):
                # Its kernel swaps the operands where the first is broadcast, and rounds otherwise.
                if kernel == "QLinearAdd" and len({str(v.shape) for v in heart.inputs if v}) > 1:
                    self.inexact.add("QLinearAdd with broadcasting")
                reads = [None, *node.inputs[1:], *operands]
                return _on_operands(TO_CODES[kernel], heart), reads, list(node.outputs)
        kernel = self._kernels.get(node, node.op_type)
        if kernel in _TO_FLOATS and (operands := _dequantized(node)):
            return _on_operands(layer_to_floats, node), operands, list(node.outputs)
        is_nearest = (
            is_op(node, "Resize") and node.attributes.get_string("mode", "nearest") == "nearest"
        )
        is_fused = kernel.startswith("QLinear") and kernel not in _AS_WRITTEN
        if is_fused or not (node.op_type in EXACT or is_nearest):
            self.inexact.add(kernel if is_fused else node.op_type)
        elif kernel.startswith(("Fused", "Bias", "Skip", "Quick")) or "Gelu" in kernel:
            self.inexact.add(kernel)
        if (
            node.op_type in OPERATORS
            and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        ):
            return (
                lambda *x: OPERATORS[node.op_type](node, *x),
                list(node.inputs),
                list(node.outputs),
            )
        return self._by_the_specification(node)

    def _by_the_specification(self, node: ir.Node) -> Step:
        """The rest, mostly arithmetic on shapes, goes through ONNX's own evaluator in NumPy."""
        inner = (
            ir.traversal.RecursiveGraphIterator(node.attributes["body"].as_graph())
            if is_op(node, "Scan")
            else ()
        )
        reads = [
            v for n in (node, *inner) for v in n.inputs if v is not None and v.graph is node.graph
        ]
        reads = list(dict.fromkeys(reads))
        declare = onnx.helper.make_empty_tensor_value_info
        takes, gives = ([declare(str(v.name)) for v in side] for side in (reads, node.outputs))
        graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "node", takes, gives)
        evaluator = ReferenceEvaluator(graph, opsets=self._opsets)

        def run(*inputs: Tensor) -> list[Tensor]:
            feeds = {str(v.name): x.cpu().numpy() for v, x in zip(reads, inputs, strict=True)}
            results = evaluator.run(None, feeds)
            return [torch.from_numpy(np.array(y)).to(inputs[0].device) for y in results]

        return run, list(reads), list(node.outputs)


def _dequantized(node: ir.Node) -> list[ir.Value | None]:
    """The three inputs of each DQ before `node`, or nothing if one of its inputs has none."""
    makers = [producer(_without_zeros(value), "DequantizeLinear") for value in node.inputs]
    return [v for maker in makers if maker for v in maker.inputs] if all(makers) else []


def _without_zeros(value: ir.Value | None) -> ir.Value | None:
    """onnxruntime drops the Add of a PACT whose offset is 0."""
    add = producer(value, "Add")
    return first_input(add) if add is not None and scalar(add.inputs[1]) == 0 else value


def _on_operands(kernel: Callable[..., Tensor], node: ir.Node) -> Callable[..., Tensor]:
    return lambda *flat: kernel(node, *(Operand(*flat[i : i + 3]) for i in range(0, len(flat), 3)))
