"""Which rewrites a model gets, and in what order."""

from dataclasses import dataclass

import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, ShapeInferencePass

from qonnx_runtime._files.loading import inline_functions
from qonnx_runtime._files.soundness import check_numbers
from qonnx_runtime._library import KERNEL_DOMAIN, instruction_set
from qonnx_runtime._ort import optimize
from qonnx_runtime._rewrites import for_cuda, signed_weights
from qonnx_runtime._rewrites.code_arithmetic import substitute_code_arithmetic
from qonnx_runtime._rewrites.convolutions import substitute_convolutions
from qonnx_runtime._rewrites.hard_activations import substitute_hard_activations
from qonnx_runtime._rewrites.means import substitute_means
from qonnx_runtime._rewrites.merge import merge_kernels
from qonnx_runtime._rewrites.pact import substitute_pact
from qonnx_runtime._rewrites.substitute import CALLS
from qonnx_runtime._rewrites.tables import substitute_tables
from qonnx_runtime._rewrites.transformers import substitute_transformer_steps
from qonnx_runtime._rewrites.types import restore_types

# Plain C++ loses to onnxruntime's assembly, and NEON has never been timed against it.
_UNTUNED = ("portable", "neon")
_WITHOUT_VNNI = ("avx2", "avx512")


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    # For each node of ours, its kernel.
    kernels: dict[str, str]
    # The layers that could saturate as they were written.
    corrected: list[str]
    is_changed: bool


def rewrite_for_cpu(
    model: ir.Model, options: ort.SessionOptions, any_cpu: bool = False
) -> Rewritten:
    """With `any_cpu`, the result holds nothing that is right on this CPU alone."""
    calls = _flatten(model)
    # onnxruntime fuses and picks layouts first, so our nodes can disturb neither.
    model = optimize(model, options, without=["NchwcTransformer"] * any_cpu)
    _begin(model, calls)
    corrected, signed = [], 0
    if any_cpu or signed_weights.cpu_saturates():
        corrected = signed_weights.unsign_risky_weights(model.graph)
    else:
        signed = signed_weights.sign_weights(model.graph)
    _substitute_pointwise(model)
    if (name := instruction_set()) not in _UNTUNED:
        substitute_code_arithmetic(model, must_match=True)
        substitute_convolutions(model.graph, has_vnni=name not in _WITHOUT_VNNI)
        substitute_means(model.graph)
        substitute_transformer_steps(model.graph)
    kernels = _finish(model)
    return Rewritten(model, kernels, corrected, bool(kernels or corrected or signed))


def rewrite_for_cuda(model: ir.Model, options: ort.SessionOptions) -> Rewritten:
    """Run the result unoptimized: onnxruntime would round the folded weights once more."""
    calls = _flatten(model)
    # The basic level is the same for every provider.
    basic = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    level = min(basic, options.graph_optimization_level, key=int)
    # That one would round a float bias, for integer kernels that the provider lacks.
    without = ["WeightBiasQuantization"]
    model = optimize(model, options, without=without, graph_optimization_level=level)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    _begin(model, calls)
    for_cuda.fuse_code_arithmetic(model)
    _substitute_pointwise(model)
    substitute_code_arithmetic(model, must_match=False)
    for_cuda.compute_sums_in_float(model.graph)
    for_cuda.fold_weights(model)
    return Rewritten(model, _finish(model), corrected=[], is_changed=True)


def _flatten(model: ir.Model) -> set[str]:
    calls = inline_functions(model)
    check_numbers(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return calls


def _begin(model: ir.Model, calls: set[str]) -> None:
    # A node that replaces part of one of the inlined calls takes its name.
    model.graph.meta[CALLS] = calls
    model.opset_imports[KERNEL_DOMAIN] = 1
    restore_types(model.graph)


def _substitute_pointwise(model: ir.Model) -> None:
    # Tables go first: between two 8-bit tensors they beat any other kernel.
    substitute_tables(model)
    substitute_pact(model.graph)
    substitute_hard_activations(model.graph)


def _finish(model: ir.Model) -> dict[str, str]:
    merge_kernels(model.graph)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    nodes = model.graph.all_nodes()
    return {str(node.name): node.op_type for node in nodes if node.domain == KERNEL_DOMAIN}
