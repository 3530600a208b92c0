"""Run copies of pointwise nodes in onnxruntime, to learn exactly what they compute."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.graph.edits import constant
from qonnx_runtime._backends.library import options_with_kernels
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session


class Probe:
    """A scratch graph. All probes of one rewrite share it, since sessions are slow to open."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(opsets), name="p")
        self._constants: dict[ir.Value, ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType) -> ir.Value:
        self._graph.inputs.append(value := ir.val(name, dtype))
        return value

    def constant(self, array: np.ndarray) -> ir.Value:
        value = ir.val(f"constant_{len(self._graph.initializers)}", const_value=ir.Tensor(array))
        self._graph.register_initializer(value)
        return value

    def add(self, node: ir.Node) -> ir.Value:
        self._graph.append(node)
        return node.outputs[0]

    def copy(self, node: ir.Node, operands: Sequence[ir.Value | None]) -> ir.Value:
        """`node` on `operands`. Where one is None it keeps its own, which is a single number."""
        inputs = [new or self._kept(old) for new, old in zip(operands, node.inputs, strict=True)]
        return self.add(ir.Node(node.domain, node.op_type, inputs, node.attributes))

    def open(self, results: Sequence[tuple[ir.Value, ir.DataType | None]]) -> ort.InferenceSession:
        for value, dtype in results:
            assert dtype is not None
            value.type = ir.TensorType(dtype)
            self._graph.outputs.append(value)
        options = options_with_kernels()
        options.graph_optimization_level, options.intra_op_num_threads = NO_OPTIMIZATION, 1
        return open_session(ir.Model(self._graph, ir_version=10), options)

    def _kept(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or (array := constant(value)) is None:
            return None
        if value not in self._constants:
            self._constants[value] = self.constant(array.reshape(()))
        return self._constants[value]
