"""What CUDA supports, and the order of its steps."""

import os

import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import first_input, is_op, replace
from qonnx_core.graph.layers import find_layers
from qonnx_core.text import listed
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cuda import float_layers, layout, qdq
from qonnx_runtime._backends.cuda.block_products import block_products
from qonnx_runtime._backends.cuda.provider import with_graphs
from qonnx_runtime._backends.cuda.self_check import differing_kernels
from qonnx_runtime._backends.cuda.words import spell_out_words
from qonnx_runtime._backends.fusions.arithmetic import arithmetic
from qonnx_runtime._backends.fusions.channel_tables import channel_tables
from qonnx_runtime._backends.fusions.convolutions import convolutions, input_layouts
from qonnx_runtime._backends.fusions.dynamic_codes import dynamic_codes
from qonnx_runtime._backends.fusions.dynamic_layers import dynamic_convolutions, dynamic_products
from qonnx_runtime._backends.fusions.float_steps import float_steps
from qonnx_runtime._backends.fusions.means import means
from qonnx_runtime._backends.fusions.merges import merge_kernels
from qonnx_runtime._backends.fusions.pools import pools
from qonnx_runtime._backends.fusions.products import products
from qonnx_runtime._backends.fusions.quantizers import quantizers
from qonnx_runtime._backends.fusions.residuals import residuals
from qonnx_runtime._backends.fusions.two_bytes import two_bytes
from qonnx_runtime._backends.fusions.volumes import volumes
from qonnx_runtime._backends.library import kernel_names
from qonnx_runtime._backends.matching.forms import matches
from qonnx_runtime._backends.matching.patterns import in_order
from qonnx_runtime._backends.rewriting import Rewritten, begin, finish, flatten, pointwise
from qonnx_runtime._stock import Providers, optimize

_LEVELS = ort.GraphOptimizationLevel
_PLAN_VARIABLE = "QONNX_CUDA_PLAN"

# Sums of codes go first, so that a table has their rounding, as on the CPU.
_in_float = in_order(arithmetic, pointwise, dynamic_codes)
_in_integers = in_order(
    in_order(qdq.unsign_activations, qdq.drop_idle_clamps),
    # Before other steps take its two products one by one.
    two_bytes,
    in_order(dynamic_convolutions, layout.read_pixels, dynamic_products),
    in_order(convolutions, volumes, products, block_products),
    in_order(pools, means, qdq.quantize_before_moves),
    _in_float,
    # The steps after a layer are in sight once its Transpose has sunk past them.
    in_order(layout.sink_transposes, channel_tables, merge_kernels, float_steps),
    # No step above can read our Q.
    quantizers,
    # A layer's choice of layout waits until the Transposes around it are settled.
    in_order(layout.sink_transposes, input_layouts, layout.flat_transposes),
    # A sum can join a convolution once no table stands between them.
    in_order(merge_kernels, residuals),
)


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
        providers=with_graphs(providers, False),
        graph_optimization_level=min(_LEVELS.ORT_ENABLE_BASIC, level, key=int),
    )
    _remove_copies(model)
    begin(model, calls)
    backend = Backend(kernel_names(on_every_device=True), opset=model.opset_imports.get("", 0))
    (_in_integers if in_integers else _in_float)(model.graph, backend)
    left_in_float = _layers_left_in_float(model.graph) if in_integers else []
    float_layers.compute_sums_in_float(model.graph)
    float_layers.fold_weights(model)
    spell_out_words(model.graph, backend)
    return Rewritten(model, finish(model, backend), [], True, left_in_float)


def _layers_left_in_float(graph: ir.Graph) -> list[str]:
    """Those with codes on both sides. Call it before their weights are folded."""
    return [
        layer.name
        for layer in find_layers(graph)
        if (layer.source and layer.weight) or matches(layer.node, "ConvInteger", "MatMulInteger")
    ]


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


def require_right_kernels(model: ir.Model, providers: Providers, plan: str) -> None:
    if not (wrong := differing_kernels(model, with_graphs(providers, False))):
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
