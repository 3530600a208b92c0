"""Save a rewritten graph, which needs nothing of ours but the kernel library."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from qonnx_core.formats import manifest
from qonnx_core.formats.loading import COMPILED, COMPILED_VERSION, require_source
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from qonnx_runtime._backends.library import options_with_kernels
from qonnx_runtime._backends.rewriting import Rewritten


def compile_model(model: ir.Model, same_bits: bool = True) -> Rewritten:
    """This uses up `model`."""
    require_source(model)
    rewritten = rewrite_for_cpu(model, options_with_kernels(), any_cpu=True, same_bits=same_bits)
    RemoveUnusedOpsetsPass()(rewritten.model)
    # It will be optimized again, and with our symbols onnxruntime could fuse more than at first.
    for value in (y for node in rewritten.model.graph for y in node.outputs):
        if value.shape is not None and not (value.shape.is_static() or value.is_graph_output()):
            value.shape = None
    # It names tensors that are gone.
    rewritten.model.metadata_props.pop(manifest.KEY, None)
    rewritten.model.metadata_props[COMPILED] = str(COMPILED_VERSION)
    return rewritten
