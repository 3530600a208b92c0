"""Which rewrites a model gets on CUDA, and in what order."""

import os

import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import first_input, is_op, replace
from qonnx_core.text import listed
from qonnx_runtime._backends.cuda import float_layers, integer_layers, layout, qdq
from qonnx_runtime._backends.cuda.pooling import substitute_pooling
from qonnx_runtime._backends.cuda.self_check import differing_kernels
from qonnx_runtime._backends.rewrites.code_arithmetic import substitute_code_arithmetic
from qonnx_runtime._backends.rewrites.convolutions import substitute_convolution_to_floats
from qonnx_runtime._backends.rewrites.matching import matches
from qonnx_runtime._backends.rewrites.merge import merge_kernels
from qonnx_runtime._backends.rewrites.plan import (
    Rewritten,
    begin,
    finish,
    flatten,
    substitute_pointwise,
)
from qonnx_runtime._stock import Providers, optimize

_LEVELS = ort.GraphOptimizationLevel
_PLAN_VARIABLE = "QONNX_CUDA_PLAN"


def chosen_plan(given: str | None) -> str:
    plan = (os.environ.get(_PLAN_VARIABLE) or "integer") if given is None else given
    if plan not in ("integer", "float"):
        name = _PLAN_VARIABLE if given is None else "cuda_plan"
        raise QonnxError(f"Expected {name} to be 'integer' or 'float', not {plan!r}.")
    return plan


def rewrite_for_cuda(
    model: ir.Model, options: ort.SessionOptions, providers: Providers, plan: str = "integer"
) -> Rewritten:
    """Run the result unoptimized: onnxruntime would round the folded weights once more."""
    calls, level = flatten(model), options.graph_optimization_level
    # Below that level a session on the CPU fuses nothing, and runs the layers in float too.
    in_integers = plan == "integer" and int(level) >= int(_LEVELS.ORT_ENABLE_EXTENDED)
    # The basic level is the same for every provider. It takes the session's own providers all the
    # same, since the CPU's would turn float16 into float32 and refuse what only CUDA has.
    model = optimize(
        model,
        options,
        without=[] if in_integers else ["WeightBiasQuantization"],
        providers=providers,
        graph_optimization_level=min(_LEVELS.ORT_ENABLE_BASIC, level, key=int),
    )
    _remove_copies(model)
    begin(model, calls)
    graph, left_in_float = model.graph, []
    if in_integers:
        qdq.unsign_activations(graph)
        qdq.drop_idle_clamps(graph)
        integer_layers.substitute_layers(graph)
        substitute_pooling(graph)
        qdq.quantize_before_moves(graph)
    float_layers.fuse_code_arithmetic(model)
    substitute_pointwise(model)
    substitute_code_arithmetic(model.graph, must_match=False)
    if in_integers:
        _connect_integer_layers(graph)
        left_in_float = integer_layers.layers_left_in_float(graph)
    float_layers.compute_sums_in_float(graph)
    float_layers.fold_weights(model)
    return Rewritten(model, finish(model), [], is_changed=True, left_in_float=left_in_float)


def _remove_copies(model: ir.Model) -> None:
    """Those between the host and the GPU. The final session places its own."""
    for node in model.graph.all_nodes():
        if is_op(node, "MemcpyFromHost", "MemcpyToHost"):
            x, copy = first_input(node), node.outputs[0]
            if copy.is_graph_output():
                node.op_type = "Identity"
            else:
                copy.type, copy.shape = x.type or copy.type, x.shape
                replace(copy, x)


def _connect_integer_layers(graph: ir.Graph) -> None:
    qdq.substitute_quantizers(graph)
    qdq.drop_identity_tables(graph)
    layout.sink_transposes(graph)
    # These read either layout, so they wait until that is settled.
    for node in graph:
        if matches(node, "ConvInteger"):
            substitute_convolution_to_floats(node)
    layout.drop_remaining_transposes(graph)
    merge_kernels(graph)
    integer_layers.fuse_residuals(graph)


def require_right_kernels(model: ir.Model, providers: Providers, plan: str) -> None:
    if not (wrong := differing_kernels(model, providers)):
        return
    remedy = (
        f"Pass cuda_plan='float' or set {_PLAN_VARIABLE}=float, to run the layers in float"
        if plan == "integer"
        else "Use device='cpu', or a plain onnxruntime session"
    )
    raise QonnxError(
        f"On this GPU our kernels differ from the CPU's in {listed(wrong)}, so the session was not "
        f"opened. {remedy}. Please report it, with what nvidia-smi says."
    )
