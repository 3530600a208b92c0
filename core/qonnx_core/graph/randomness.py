"""Make a graph that draws noise repeatable, so that two sessions on it can be compared."""

import onnx_ir as ir

from qonnx_core.graph.edits import every_node, is_op

RANDOM = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
)


def seed_random_nodes(model: ir.Model) -> bool:
    """Return whether there are any. The first run of every session then draws the same numbers."""
    nodes = [node for node in every_node(model) if is_op(node, *RANDOM)]
    for number, node in enumerate(nodes, 1):
        if "seed" not in node.attributes:
            node.attributes.add(ir.AttrFloat32("seed", float(number)))
    return bool(nodes)
