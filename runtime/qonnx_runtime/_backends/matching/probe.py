"""Run nodes in onnxruntime, to learn exactly what this build computes on this CPU."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from qonnx_core.graph.edits import constant
from qonnx_core.graph.traits import MICROSOFT
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.inference.tensors import infer_tensors, restore_interface
from qonnx_runtime._backends.library import KERNEL_DOMAIN, kernel_names, options_with_kernels
from qonnx_runtime._backends.matching.patterns import Step
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session

_HEADER = f'<ir_version: 10, opset_import: ["" : 21, "{MICROSOFT}" : 1, "{KERNEL_DOMAIN}" : 1]>'


def keeps_bits(
    step: Step,
    text: str,
    calls: Iterable[Mapping[str, np.ndarray]],
    constants: Mapping[str, np.ndarray] | None = None,
    threads: int = 1,
) -> bool:
    """Whether the graph `text` gives the same results after `step`."""
    stock, ours = before_and_after(step, text, constants, threads)
    return all(all(map(np.array_equal, stock.run(None, x), ours.run(None, x))) for x in calls)


def before_and_after(
    step: Step, text: str, constants: Mapping[str, np.ndarray] | None = None, threads: int = 1
) -> tuple[ort.InferenceSession, ort.InferenceSession]:
    """Sessions for the graph `text`, whose last inputs the `constants` stand for."""
    model = ir.from_proto(onnx.parser.parse_model(_HEADER + text))
    for name, array in reversed([*(constants or {}).items()]):
        (value := model.graph.inputs.pop()).const_value = ir.tensor(array, name=name)
        model.graph.register_initializer(value)
    stock = _open(model, threads)
    infer_tensors(model.graph)
    step(model.graph, Backend(kernel_names()))
    restore_interface(model.graph)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    assert any(node.domain == KERNEL_DOMAIN for node in model.graph)
    return stock, _open(model, threads)


def _open(model: ir.Model, threads: int = 1) -> ort.InferenceSession:
    settings = {"graph_optimization_level": NO_OPTIMIZATION, "intra_op_num_threads": threads}
    return open_session(model, options_with_kernels(), **settings)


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
        """`node` on `operands`. Where one is None it keeps its own, which is a constant."""
        inputs = [new or self._kept(old) for new, old in zip(operands, node.inputs, strict=True)]
        return self.add(ir.Node(node.domain, node.op_type, inputs, node.attributes))

    def open(self, results: Sequence[tuple[ir.Value, ir.DataType | None]]) -> ort.InferenceSession:
        for value, dtype in results:
            assert dtype is not None
            value.type = ir.TensorType(dtype)
            self._graph.outputs.append(value)
        return _open(ir.Model(self._graph, ir_version=10))

    def _kept(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or (array := constant(value)) is None:
            return None
        if value not in self._constants:
            self._constants[value] = self.constant(array.squeeze())
        return self._constants[value]
