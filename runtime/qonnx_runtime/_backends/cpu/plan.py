"""Which rewrites a model gets on the CPU, and in what order."""

import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.formats.loading import ModelSource
from qonnx_core.scheme.saturation import Hazard
from qonnx_runtime._backends.cpu import signed_weights
from qonnx_runtime._backends.cpu.blocks import link_blocks
from qonnx_runtime._backends.cpu.channel_tables import fuse_channel_tables
from qonnx_runtime._backends.cpu.channels import substitute_channel_moves
from qonnx_runtime._backends.cpu.convolutions import substitute_convolutions
from qonnx_runtime._backends.cpu.dequantized import dequantize_once
from qonnx_runtime._backends.cpu.float_depthwise import substitute_float_depthwise
from qonnx_runtime._backends.cpu.float_pixels import keep_channels_last
from qonnx_runtime._backends.cpu.float_steps import fuse_float_steps
from qonnx_runtime._backends.cpu.means import substitute_means
from qonnx_runtime._backends.cpu.resampling import shuffle_codes
from qonnx_runtime._backends.cpu.signed_codes import unsign_pools
from qonnx_runtime._backends.cpu.transformers import substitute_transformer_steps
from qonnx_runtime._backends.cpu.two_bytes import substitute_two_bytes
from qonnx_runtime._backends.library import cpu_support
from qonnx_runtime._backends.rewrites.code_arithmetic import substitute_code_arithmetic
from qonnx_runtime._backends.rewrites.merge import merge_kernels
from qonnx_runtime._backends.rewrites.plan import (
    Rewritten,
    begin,
    finish,
    flatten,
    substitute_pointwise,
)
from qonnx_runtime._stock import optimize


def rewrite_for_cpu(
    model: ir.Model,
    options: ort.SessionOptions,
    any_cpu: bool = False,
    with_kernels: bool = True,
    same_bits: bool = True,
    stored: ModelSource | None = None,
) -> Rewritten:
    """With `any_cpu`, the result holds nothing that is right on this CPU alone.

    `stored` is a file that holds just `model`.
    """
    stored, calls = None if model.functions else stored, flatten(model)
    # onnxruntime fuses and picks layouts first, so our nodes can disturb neither.
    model = optimize(model, options, without=["NchwcTransformer"] * any_cpu, stored=stored)
    begin(model, calls)
    hazards = Hazard.ANY if any_cpu else signed_weights.cpu_hazards()
    signed = 0 if any_cpu else signed_weights.sign_weights(model.graph, hazards)
    corrected = signed_weights.unsign_risky_weights(model.graph, hazards)
    if not with_kernels:
        return Rewritten(model, finish(model), corrected, bool(corrected or signed))
    substitute_pointwise(model)
    if (support := cpu_support()).is_tuned:
        substitute_code_arithmetic(model.graph, must_match=True)
        substitute_two_bytes(model.graph)
        substitute_convolutions(model.graph, support.is_timed)
        fuse_channel_tables(model)
        if support.is_timed:
            unsign_pools(model.graph)
        substitute_means(model.graph)
        if support.is_timed:
            substitute_transformer_steps(model.graph, same_bits, options.intra_op_num_threads)
        merge_kernels(model.graph)
        shuffle_codes(model.graph)
        substitute_channel_moves(model)
        merge_kernels(model.graph)
        fuse_float_steps(model.graph)
        link_blocks(model.graph)
        keep_channels_last(model.graph)
        substitute_float_depthwise(model)
    # A compiled file stays small, and onnxruntime would optimize it again.
    floats = 0 if any_cpu else dequantize_once(model.graph)
    kernels = finish(model)
    return Rewritten(model, kernels, corrected, bool(kernels or corrected or signed or floats))
