"""Let the float and the quantized model be compared although they draw noise, or choose lengths.

A voice rounds a duration for each sound, and sums its pitch to a phase, so the smallest error
shifts all that follows. While it is quantized, each such result and each random one is an input of
the model, fed from a run in float. What goes into them is an output, so its error counts too.
"""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qonnx_core.graph.edits import first_input, is_op, values_read
from qonnx_core.graph.randomness import RANDOM, seed_random_nodes
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.sites import sites_at
from qonnx_runtime._stock import open_session, run_by_name

# The first input that says how large a result is. Any later ones do too.
_SIZE_PLACES = {
    **dict.fromkeys(("Range", "ConstantOfShape", "Loop"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Tile"), 1),
    **dict.fromkeys(("Split", "SplitToSequence"), 1),
}


class Pins:
    """It edits `model`. `release` undoes that in any model that was made of it."""

    def __init__(self, model: ir.Model) -> None:
        graph, self._free = model.graph, model.clone()
        self._counts = len(graph.inputs), len(graph.outputs)
        nodes = _to_pin(graph)
        self.names = [str(node.outputs[0].name) for node in nodes]
        for node in nodes:
            pin(node.outputs[0])
        rounded = (first_input(node) for node in nodes if not is_op(node, *RANDOM))
        graph.outputs.extend(x for x in dict.fromkeys(rounded) if not x.is_graph_output())

    def fed(self, batches: Iterable[Feeds]) -> Iterator[Feeds]:
        """Each with the pinned tensors."""
        if not self.names:
            yield from batches
            return
        graph = self._free.graph
        values = ir.convenience.create_value_mapping(graph)
        seed_random_nodes(self._free)
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in self.names)
        RemoveUnusedNodesPass()(self._free)
        session = open_session(self._free)
        for feeds in batches:
            yield feeds | {f"{name}.pinned": y for name, y in run_by_name(session, feeds).items()}

    def release(self, model: ir.Model) -> ir.Model:
        if not self.names:
            return model
        graph, (inputs, outputs) = (model := model.clone()).graph, self._counts
        for given, shape in zip(graph.inputs[inputs:], graph.outputs[outputs:], strict=False):
            given.replace_all_uses_with(first_input(shape.producer()))  # type: ignore[arg-type]
        for side, count in ((graph.inputs, inputs), (graph.outputs, outputs)):
            while len(side) > count:
                side.pop()
        graph.sort()
        RemoveUnusedNodesPass()(model)
        return model


def pin(value: ir.Value) -> None:
    """What reads this result of a node reads a new input instead."""
    node = value.producer()
    assert node is not None
    assert node.graph is not None
    node.graph.inputs.append(given := ir.val(f"{value.name}.pinned", type=value.type))
    for reader, place in list(value.uses()):
        reader.replace_input_with(place, given)
    if value.is_graph_output():
        node.append(
            copy := ir.node(
                "Identity", [given], outputs=[ir.val(f"{given.name}.copy", type=value.type)]
            )
        )
        node.graph.outputs[node.graph.outputs.index(value)] = copy.outputs[0]
    # This keeps the node in the graph, and is the same on every run.
    shape = ir.val(f"{value.name}.shape", ir.DataType.INT64)
    node.append(ir.node("Shape", [value], outputs=[shape], name=shape.name))
    node.graph.outputs.append(shape)


def _to_pin(graph: ir.Graph) -> list[ir.Node]:
    sizes, angles = _leading_to(graph, _SIZE_PLACES), _leading_to(graph, {"Sin": 0, "Cos": 0})
    # The values that quantizing changes.
    changed, nodes = set[ir.Value](), []
    for node in graph:
        is_changed = not changed.isdisjoint(values_read(node))
        result = node.outputs[0]
        is_phase = result in angles and is_op(node, "CumSum")
        is_chosen = is_changed and (is_phase or (result in sizes and _rounds(node)))
        if (is_chosen or is_op(node, *RANDOM)) and result.type and not result.is_graph_output():
            nodes.append(node)
        elif (is_changed or any(sites_at(node))) and not is_op(node, "Shape", "Size"):
            changed.update(node.outputs)
    return nodes


def _leading_to(graph: ir.Graph, places: Mapping[str, int]) -> set[ir.Value | None]:
    """The values whose contents reach those operators' inputs, from these places on."""
    found = set[ir.Value | None]()
    for node in reversed(graph):
        if not found.isdisjoint(node.outputs) and not is_op(node, "Shape", "Size"):
            found.update(values_read(node))
        if not node.domain and node.op_type in places:
            found.update(node.inputs[places[node.op_type] :])
    return found


def _rounds(node: ir.Node) -> bool:
    if not is_op(node, "Cast"):
        return is_op(node, "Ceil", "Floor", "Round")
    return (
        first_input(node).dtype == ir.DataType.FLOAT
        and ir.DataType(node.attributes["to"].as_int()).is_integer()
    )
