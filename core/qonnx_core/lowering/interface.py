"""Name a graph's inputs and outputs, and drop the translator's notes, which hold local paths."""

from collections.abc import Sequence

import onnx_ir as ir


def name_interface(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Each output needs a value of its own, to carry its name."""
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.node("Identity", [value], name=f"{outputs[index]}.Identity")
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def strip_notes(model: ir.Model) -> None:
    for graph in (model.graph, *model.graph.subgraphs()):
        values = [*graph.inputs, *graph.initializers.values()]
        for part in (graph, *graph, *values, *(v for node in graph for v in node.outputs)):
            part.metadata_props.clear()
            part.doc_string = None
