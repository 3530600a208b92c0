"""Run a graph a few nodes at a time, so that each layer can be changed when it is reached."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import values_read
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._stock import open_session, run_by_name


class Stepper:
    """`tensors` has, for each batch, what the nodes that are still to run will read."""

    def __init__(
        self, model: ir.Model, batches: Sequence[Feeds], edit: Callable[[ir.Model], None]
    ) -> None:
        """`edit` gets each run of nodes, as a model of its own, just before it is run."""
        self._model, self._edit, self._nodes = model, edit, list(model.graph)
        self._position = 0
        self._last_reads = {v: i for i, node in enumerate(self._nodes) for v in values_read(node)}
        self._needed_until = {value.name: i for value, i in self._last_reads.items()}
        self.tensors = [dict(feeds) for feeds in batches]

    def run_up_to(self, node: ir.Node) -> None:
        end = self._nodes.index(node, self._position)
        nodes, self._position = self._nodes[self._position : end], end
        made = dict.fromkeys(value for each in nodes for value in each.outputs)
        if outputs := [value for value in made if self._last_reads.get(value, -1) >= end]:
            reads = [
                v for v in dict.fromkeys(v for n in nodes for v in values_read(n)) if v not in made
            ]
            self._run(nodes, reads, outputs)
        for tensors in self.tensors:
            for name in [name for name in tensors if self._needed_until.get(name, -1) < end]:
                del tensors[name]

    def _run(self, nodes: list[ir.Node], reads: list[ir.Value], outputs: list[ir.Value]) -> None:
        view = ir.GraphView(
            [value for value in reads if not value.is_initializer()],
            outputs,
            nodes=nodes,
            initializers=[value for value in reads if value.is_initializer()],
            opset_imports=dict(self._model.opset_imports),
            name="steps",
        )
        part = ir.Model(view.clone(), ir_version=self._model.ir_version)
        for value in part.graph.inputs:
            if isinstance(array := self.tensors[0][str(value.name)], np.ndarray):
                value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        self._edit(part)
        session, names = open_session(part), [str(value.name) for value in part.graph.inputs]
        for tensors in self.tensors:
            tensors.update(run_by_name(session, {name: tensors[name] for name in names}))
