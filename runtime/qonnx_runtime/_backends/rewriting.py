"""The steps that the plans for all devices share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from qonnx_core.formats.soundness import check_numbers
from qonnx_core.graph.functions import inline_functions
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.hard_activations import hard_sigmoid, hard_swish
from qonnx_runtime._backends.fusions.merges import merge_kernels
from qonnx_runtime._backends.fusions.pact import pact
from qonnx_runtime._backends.fusions.tables import tables
from qonnx_runtime._backends.inference.tensors import infer_tensors, restore_interface
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.matching.forms import is_used
from qonnx_runtime._backends.matching.patterns import in_order
from qonnx_runtime._backends.matching.substitute import CALLS

# Tables go first: between two 8-bit tensors they beat any other kernel.
pointwise = in_order(tables, pact, hard_sigmoid, hard_swish)


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    # For each node of ours, its kernel.
    kernels: dict[str, str]
    # The layers that could saturate as they were written.
    corrected: list[str]
    is_changed: bool
    # On CUDA, the quantized layers for which there is no integer kernel.
    left_in_float: Sequence[str] = ()
    # Why onnxruntime runs each quantized node that is not ours.
    missed: Mapping[str, str] = field(default_factory=dict)


def flatten(model: ir.Model) -> set[str]:
    """It adds no shapes, or onnxruntime would fuse what it does not in a plain session."""
    calls = inline_functions(model)
    check_numbers(model)
    return calls


def begin(model: ir.Model, calls: set[str]) -> None:
    # A node that replaces part of one of the inlined calls takes its name.
    model.graph.meta[CALLS] = calls
    model.opset_imports[KERNEL_DOMAIN] = 1
    infer_tensors(model.graph)


def finish(model: ir.Model, backend: Backend) -> dict[str, str]:
    merge_kernels(model.graph, backend)
    restore_interface(model.graph)
    RemoveUnusedNodesPass()(model)
    for body in model.graph.subgraphs():
        for name in [name for name, value in body.initializers.items() if not is_used(value)]:
            del body.initializers[name]
    NameFixPass()(model)
    return kernels_in(model)


def kernels_in(model: ir.Model) -> dict[str, str]:
    nodes = model.graph.all_nodes()
    return {str(node.name): node.op_type for node in nodes if node.domain == KERNEL_DOMAIN}
