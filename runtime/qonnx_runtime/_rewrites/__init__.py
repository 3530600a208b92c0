"""Swap nodes of an optimized graph for our kernels, without changing a bit of any result.

Each rewrite matches the arithmetic itself, never a function's name, so a file whose `PACT` has
another body keeps that body, and a file from another tool is sped up too.
"""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from qonnx_runtime._library import KERNEL_DOMAIN
from qonnx_runtime._rewrites.hard_activations import substitute_hard_activations
from qonnx_runtime._rewrites.pact import substitute_pact
from qonnx_runtime._rewrites.substitute import CALLS
from qonnx_runtime._rewrites.tables import substitute_tables
from qonnx_runtime._rewrites.types import restore_types


def substitute_kernels(model: ir.Model, calls: set[str]) -> dict[str, str]:
    """Edit `model`, and return the kernel of each node of ours.

    A node that replaces part of one of the inlined `calls` takes its name.
    """
    model.graph.meta[CALLS] = calls
    restore_types(model.graph)
    # Tables go first: between two 8-bit tensors they beat any float kernel.
    substitute_tables(model)
    substitute_pact(model.graph)
    substitute_hard_activations(model.graph)
    model.opset_imports[KERNEL_DOMAIN] = 1
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return {str(node.name): node.op_type for node in model.graph if node.domain == KERNEL_DOMAIN}
