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
from qonnx_runtime._backends.rewrites.missed import missed_nodes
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
        _substitute_layers(model, support.is_timed, same_bits, options.intra_op_num_threads)
    # A compiled file stays small, and onnxruntime would optimize it again.
    floats = 0 if any_cpu else dequantize_once(model.graph)
    kernels = finish(model)
    untried = f"our kernels for {support.instruction_set} are not known to be faster"
    missed = missed_nodes(model.graph, "" if support.is_timed else untried)
    is_changed = bool(kernels or corrected or signed or floats)
    return Rewritten(model, kernels, corrected, is_changed, missed=missed)


def _substitute_layers(model: ir.Model, is_timed: bool, same_bits: bool, threads: int) -> None:
    graph = model.graph
    substitute_code_arithmetic(graph, must_match=True)
    # Before other rewrites take its two products one by one.
    substitute_two_bytes(graph)
    substitute_convolutions(graph, is_timed)
    # It starts from our convolutions, while their tables are still the identity.
    fuse_channel_tables(model)
    if is_timed:
        unsign_pools(graph)
    substitute_means(graph)
    if is_timed:
        substitute_transformer_steps(graph, same_bits, threads)
    # A table that is part of its kernel no longer stands between two moves of channels.
    merge_kernels(graph)
    shuffle_codes(graph)
    substitute_channel_moves(model)
    merge_kernels(graph)
    # Only layers that give codes can be linked, and no rewrite above can read a block.
    fuse_float_steps(graph)
    link_blocks(graph)
    # What is left in float keeps the channels last, which our depthwise kernel needs.
    keep_channels_last(graph)
    substitute_float_depthwise(model)
