"""Which rewrites a model gets on CUDA, and in what order."""

import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import ShapeInferencePass

from qonnx_runtime._backends.cuda import float_layers
from qonnx_runtime._backends.rewrites.code_arithmetic import substitute_code_arithmetic
from qonnx_runtime._backends.rewrites.plan import (
    Rewritten,
    begin,
    finish,
    flatten,
    substitute_pointwise,
)
from qonnx_runtime._stock import optimize


def rewrite_for_cuda(model: ir.Model, options: ort.SessionOptions) -> Rewritten:
    """Run the result unoptimized: onnxruntime would round the folded weights once more."""
    calls = flatten(model)
    # The basic level is the same for every provider.
    basic = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    level = min(basic, options.graph_optimization_level, key=int)
    # That one would round a float bias, for integer kernels that the provider lacks.
    without = ["WeightBiasQuantization"]
    model = optimize(model, options, without=without, graph_optimization_level=level)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    begin(model, calls)
    float_layers.fuse_code_arithmetic(model)
    substitute_pointwise(model)
    substitute_code_arithmetic(model, must_match=False)
    float_layers.compute_sums_in_float(model.graph)
    float_layers.fold_weights(model)
    return Rewritten(model, finish(model), corrected=[], is_changed=True)
