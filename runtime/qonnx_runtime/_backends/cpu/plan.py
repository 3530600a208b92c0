"""What the CPU supports, and the order of its steps."""

import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.formats.loading import ModelSource
from qonnx_core.scheme.saturation import Hazard
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu import signed_weights
from qonnx_runtime._backends.cpu.channels.moves import channel_moves
from qonnx_runtime._backends.cpu.channels.resampling import shuffle_codes
from qonnx_runtime._backends.cpu.floats import plain_forms
from qonnx_runtime._backends.cpu.floats.carried_grids import repeat_grids
from qonnx_runtime._backends.cpu.floats.constants import computed_weights, small_constants
from qonnx_runtime._backends.cpu.floats.formulas import formulas
from qonnx_runtime._backends.cpu.floats.layouts import keep_channels_last
from qonnx_runtime._backends.cpu.floats.reductions import group_norms, reductions
from qonnx_runtime._backends.cpu.images.blocks import blocks
from qonnx_runtime._backends.cpu.images.channel_ranges import channel_ranges
from qonnx_runtime._backends.cpu.images.float_depthwise import float_depthwise
from qonnx_runtime._backends.cpu.images.paddings import paddings
from qonnx_runtime._backends.cpu.race import outrun_layers
from qonnx_runtime._backends.cpu.rows.attention import attention, nan_to_zero, split_scores
from qonnx_runtime._backends.cpu.rows.block_products import block_products
from qonnx_runtime._backends.cpu.rows.dequantized import dequantize_once
from qonnx_runtime._backends.cpu.rows.grouped_products import grouped_products
from qonnx_runtime._backends.cpu.rows.integer_products import (
    integer_products,
    split_dynamic_products,
)
from qonnx_runtime._backends.cpu.rows.layouts import shorten_layouts
from qonnx_runtime._backends.cpu.rows.low_bit_products import low_bit_products
from qonnx_runtime._backends.cpu.rows.normalization import normalizations, split_skips
from qonnx_runtime._backends.cpu.rows.recurrences import recurrences
from qonnx_runtime._backends.cpu.rows.rotary import rotary
from qonnx_runtime._backends.cpu.rows.row_quantizer import scaled_codes
from qonnx_runtime._backends.cpu.rows.shifted_windows import shifted_windows
from qonnx_runtime._backends.cpu.rows.split_results import split_results
from qonnx_runtime._backends.fusions.arithmetic import arithmetic
from qonnx_runtime._backends.fusions.channel_tables import channel_tables
from qonnx_runtime._backends.fusions.convolutions import convolutions, input_layouts
from qonnx_runtime._backends.fusions.dynamic_codes import dynamic_codes
from qonnx_runtime._backends.fusions.dynamic_layers import dynamic_convolutions
from qonnx_runtime._backends.fusions.float_steps import float_steps
from qonnx_runtime._backends.fusions.means import means
from qonnx_runtime._backends.fusions.merges import merge_kernels
from qonnx_runtime._backends.fusions.pools import pools
from qonnx_runtime._backends.fusions.quantizers import stem_quantizers
from qonnx_runtime._backends.fusions.two_bytes import two_bytes
from qonnx_runtime._backends.fusions.volumes import volumes
from qonnx_runtime._backends.library import cpu_support, kernel_names
from qonnx_runtime._backends.matching.patterns import in_order, with_other_bits
from qonnx_runtime._backends.matching.reasons import missed_nodes
from qonnx_runtime._backends.rewriting import Rewritten, begin, finish, flatten, pointwise
from qonnx_runtime._stock import optimize

# On Arm, instructions were only counted, and only those of integer layers.
_UNMEASURED_ON_ARM = {
    "Attention",
    "BlockLinear",
    "DynamicCodes",
    "Formula",
    "GroupedLinear",
    "GroupMoments",
    "IntegerAttention",
    "NanToZero",
    "Normalize",
    "Recurrence",
    "ReduceAxes",
    "Rotary",
    "ScaledCodes",
}

_rows = in_order(
    # These bring transformers to the forms that the next ones read.
    in_order(shorten_layouts, split_dynamic_products, split_skips, split_scores),
    # A product takes the steps after it, so a norm or a quantizer gets only what is left.
    in_order(attention, block_products, low_bit_products, integer_products, grouped_products),
    in_order(normalizations, rotary, scaled_codes, nan_to_zero, with_other_bits(recurrences)),
    in_order(split_results, shifted_windows),
)
# For a loop or a branch, where layers round their inputs as they run.
_in_bodies = in_order(convolutions, dynamic_convolutions, _rows)
_layers = in_order(
    # These come first, since they leave forms that the next steps read.
    with_other_bits(small_constants, plain_forms.before_layers, channel_ranges),
    plain_forms.softmaxes,
    arithmetic,
    # Before other steps take its two products one by one.
    two_bytes,
    convolutions,
    dynamic_convolutions,
    volumes,
    paddings,
    input_layouts,
    # It starts from our convolutions, while their tables are still the identity.
    channel_tables,
    pools,
    means,
    _rows,
    # A table that is part of its kernel no longer stands between two moves of channels.
    in_order(merge_kernels, shuffle_codes, channel_moves, merge_kernels),
    with_other_bits(plain_forms.after_layers, group_norms),
    in_order(float_steps, input_layouts),
    # What is left in float keeps the channels last, which our depthwise kernel needs.
    in_order(keep_channels_last, float_depthwise, with_other_bits(reductions)),
    # No step above can read our Q, or a block.
    in_order(stem_quantizers, merge_kernels, blocks),
    # It takes whatever pointwise nodes no other kernel has.
    in_order(with_other_bits(dynamic_codes), formulas),
)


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
    if with_kernels and not same_bits and repeat_grids(model.graph):
        stored = None
    # onnxruntime fuses and picks layouts first, so our nodes can disturb neither.
    model = optimize(model, options, without=["NchwcTransformer"] * any_cpu, stored=stored)
    begin(model, calls)
    hazards = Hazard.ANY if any_cpu else signed_weights.cpu_hazards()
    signed = 0 if any_cpu else signed_weights.sign_weights(model.graph, hazards)
    corrected = signed_weights.unsign_risky_weights(model.graph, hazards)
    if not with_kernels:
        kernels = finish(model, Backend(frozenset()))
        return Rewritten(model, kernels, corrected, bool(corrected or signed))
    support = cpu_support()
    backend = Backend(
        kernel_names() - (_UNMEASURED_ON_ARM if support.is_arm else set()),
        same_bits,
        options.intra_op_num_threads,
        model.opset_imports.get("", 0),
        takes_signed_codes=not support.is_arm,
        takes_wide_weights=not support.is_arm,
        takes_depthwise_volumes=False,
        outrun=frozenset() if any_cpu else outrun_layers(support),
    )
    if not same_bits:
        computed_weights(model)
    pointwise(model.graph, backend)
    if support.is_tuned:
        bodies = list(model.graph.subgraphs())
        _layers(model.graph, backend)
        for body in bodies:
            _in_bodies(body, backend)
    # A compiled file stays small, and onnxruntime would optimize it again.
    floats = 0 if any_cpu else dequantize_once(model.graph)
    kernels = finish(model, backend)
    untried = f"our kernels for {support.instruction_set} are not known to be faster"
    missed = missed_nodes(model.graph, "" if support.is_tuned else untried)
    is_changed = bool(kernels or corrected or signed or floats)
    return Rewritten(model, kernels, corrected, is_changed, missed=missed)
