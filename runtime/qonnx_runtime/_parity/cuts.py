"""Cut a graph at its tensors of codes, so that each layer can be fed values of our choosing."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from qonnx_core.graph.edits import constant, is_op, operand, producer
from qonnx_core.graph.layers import layer_before
from qonnx_core.parity.jitter import add_jitter
from qonnx_core.parity.rankings import Ranking
from qonnx_runtime._parity.runners import Arrays, Runner, Runners
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session, run_by_name, run_once, thrifty

# The sizes of their results depend on the values.
_SEARCHES = ("NonZero", "NonMaxSuppression", "Compress", "Unique")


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
        self.output_names = [str(value.name) for value in graph.outputs]
        readers = {name: list(value.uses()) for name, value in tensors.items()}
        rankings = {name: Ranking.behind(v) for name, v in tensors.items() if v.graph is graph}
        self._ranked = {
            name: [str(x.name) for x in each.operands] for name, each in rankings.items() if each
        }
        scans = {node.attributes["body"].as_graph(): node for node in graph if is_op(node, "Scan")}
        owners = {name: scans.get(value.graph) for name, value in tensors.items()}  # type: ignore[arg-type]
        tensors = {name: _every_step(owners[name], value) for name, value in tensors.items()}
        self._tensors = {name: str(value.name) for name, value in tensors.items()}
        graph.outputs.extend(value for value in tensors.values() if not value.is_graph_output())
        self._runners, self._exposed = runners, runners.judged(model.clone())
        self._last: tuple[Arrays, Arrays] | None = None
        free = self.free_running_codes(example)
        self._dtypes = {name: codes.dtype for name, codes in free.items()}
        is_fixed = not any(is_op(node, *_SEARCHES) for node in graph) and all(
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
            if (ranking := rankings.get(name)) and ranking.is_unsorted:
                _values_in_the_order_of(ranking, fed)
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
        feeds = self._feeds(inputs, codes)
        results = runner(feeds)
        computed = {name: results[tensor] for name, tensor in self._tensors.items()}
        # An output that is itself a tensor of codes is judged as such, and not a second time.
        return computed, [feeds.get(f"{name}/fed", results[name]) for name in self.output_names]

    def name_of(self, name: str) -> str:
        """That of the output which holds these codes."""
        return self._tensors[name]

    def operands_of(self, name: str, inputs: Arrays, codes: Arrays) -> list[np.ndarray]:
        """Those of the ranking that gives the indices `name`. A loop's body does not show them."""
        if name not in self._ranked:
            return []
        model, feeds = self._part(self._ranked[name]), self._feeds(inputs, codes)
        results = run_once(model, feeds, graph_optimization_level=NO_OPTIMIZATION)
        return [results[each] for each in self._ranked[name]]

    def with_jitter(
        self, outputs: Sequence[str], inputs: Arrays, codes: Arrays
    ) -> Callable[[], Arrays]:
        """Each call computes `outputs` with other rounding errors."""
        model, feeds = self._part(outputs), self._feeds(inputs, codes)
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        add_jitter(model.graph)
        session = open_session(model, thrifty(), graph_optimization_level=NO_OPTIMIZATION)
        return lambda: run_by_name(session, feeds)

    def _part(self, outputs: Sequence[str]) -> ir.Model:
        model = self._model.clone()
        values = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in outputs)
        RemoveUnusedNodesPass()(model)
        return model

    def _feeds(self, inputs: Arrays, codes: Arrays) -> Arrays:
        return inputs | {
            f"{tensor}/fed": np.asarray(codes[name], self._dtypes[name])
            for name, tensor in self._tensors.items()
        }


def _values_in_the_order_of(ranking: Ranking, indices: ir.Value) -> None:
    """An unsorted TopK is free to give its values in another order than PyTorch."""
    own = ranking.node.outputs[0]
    gather = ir.node("GatherElements", [ranking.operands[0], indices], {"axis": ranking.axis})
    ranking.node.append(gather)
    values = gather.outputs[0]
    values.name, values.type, own.name = own.name, own.type, f"{own.name}/own_order"
    own.replace_all_uses_with(values, replace_graph_outputs=True)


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
    if accumulator_scale is None:
        return 0.0
    return float(np.abs(accumulator_scale).max() / (2 * scale.min()))
