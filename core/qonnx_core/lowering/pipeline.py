"""From a graph with placeholder ops to standard ONNX with a manifest."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.errors import QonnxError
from qonnx_core.formats.manifest import ActivationEntry, Manifest
from qonnx_core.graph.functions import CODES, inline_functions
from qonnx_core.lowering.interface import name_interface, strip_notes
from qonnx_core.lowering.opsets import FIRST_OPSET_WITH_4_BITS
from qonnx_core.lowering.passes.absorb_clamps import AbsorbClamps
from qonnx_core.lowering.passes.attach_functions import AttachFunctions, Bodies
from qonnx_core.lowering.passes.choose_level_forms import ChooseLevelForms
from qonnx_core.lowering.passes.drop_idle_quantizers import DropIdleQuantizers
from qonnx_core.lowering.passes.drop_neutral_steps import DropNeutralSteps
from qonnx_core.lowering.passes.fold_channel_factors import FoldChannelFactors
from qonnx_core.lowering.passes.fuse_operators import FuseOperators
from qonnx_core.lowering.passes.gather_codes import GatherCodes
from qonnx_core.lowering.passes.lower_activations import LowerActivations
from qonnx_core.lowering.passes.lower_block_products import LowerBlockProducts
from qonnx_core.lowering.passes.lower_dynamic import LowerDynamic
from qonnx_core.lowering.passes.lower_encoded_weights import LowerEncodedWeights
from qonnx_core.lowering.passes.lower_float8 import LowerFloat8
from qonnx_core.lowering.passes.lower_integer_products import LowerIntegerProducts
from qonnx_core.lowering.passes.lower_layers import LowerLayers
from qonnx_core.lowering.passes.lower_recurrences import LowerRecurrences
from qonnx_core.lowering.passes.lower_rounding_steps import LowerRoundingSteps
from qonnx_core.lowering.passes.lower_weights import LowerWeights
from qonnx_core.lowering.passes.repeat_quantizers import RepeatQuantizers
from qonnx_core.lowering.passes.set_opset import SetOpset
from qonnx_core.lowering.passes.simplify_pooling import SimplifyPooling
from qonnx_core.lowering.passes.split_channel_scales import SplitChannelScales
from qonnx_core.lowering.placeholders import (
    DOMAIN,
    ActivationPlaceholder,
    FunctionCall,
    placeholders,
)
from qonnx_core.lowering.weight_store import WeightStore
from qonnx_core.lowering.writer import Writer
from qonnx_core.scheme.quantizers import EncodedWeight, Float8Quantizer, WeightQuantizer


@dataclass(frozen=True, kw_only=True)
class LoweringOptions:
    """As `export_quantized` takes them."""

    writer: Writer
    opset: int
    exact: bool = False
    pack_weights: bool | None = None
    inline_functions: bool = False

    @property
    def packs(self) -> bool | None:
        is_free = self.writer.unpacks_at_load and self.opset >= FIRST_OPSET_WITH_4_BITS
        return False if self.pack_weights is None and not is_free else self.pack_weights


@dataclass
class Lowered:
    model: ir.Model
    manifest: Manifest
    activations: list[ActivationPlaceholder]
    weights: list[WeightQuantizer]
    calls: list[FunctionCall]
    # Weights stored as uint8, since int8 could saturate.
    unsigned: list[str]
    dynamic_quantizers: int
    encoded_weights: list[EncodedWeight]
    float8: list[Float8Quantizer]


def lower(
    model: ir.Model,
    inputs: Sequence[str],
    outputs: Sequence[str],
    options: LoweringOptions,
    bodies: Bodies,
) -> Lowered:
    """Edit `model`, and give its inputs and outputs these names."""
    graph, writer, exact = model.graph, options.writer, options.exact
    weights = [weight for _, weight in placeholders(graph, WeightQuantizer)]
    calls = [call for _, call in placeholders(graph, FunctionCall)]
    store, dynamic = WeightStore(writer, options.packs), LowerDynamic()
    has_products = writer.multiplies_in_blocks and not exact
    blocks = LowerBlockProducts(store if has_products else None, options.opset)
    activations, steps = LowerActivations(writer, exact), LowerRoundingSteps()
    encoded_weights = [weight for _, weight in placeholders(graph, EncodedWeight)]
    encoded, float8 = LowerEncodedWeights(writer, options.opset), LowerFloat8(writer, options.opset)
    # Integer kernels round otherwise than the model, in the last bit.
    for_integer_kernels = RepeatQuantizers(), LowerLayers(store), FuseOperators(writer)
    _run(
        model,
        DropNeutralSteps(),
        LowerRecurrences(),
        dynamic,
        blocks,
    )
    writer.prepare(graph, store, exact)
    _run(
        model,
        *(() if exact else [SplitChannelScales()]),
        FoldChannelFactors(exact),
        SimplifyPooling(),
        DropIdleQuantizers(),
        AbsorbClamps(),
        ChooseLevelForms(exact),
        *(() if exact else for_integer_kernels),
        LowerIntegerProducts(store),
        LowerWeights(store, options.opset, exact),
        encoded,
        GatherCodes(writer),
        activations,
        float8,
        steps,
        SetOpset(options.opset),
        AttachFunctions(bodies),
    )
    del model.opset_imports[DOMAIN]
    if not writer.reads_functions:
        inline_functions(model)
    # The target may look at the names, and may replace what has them.
    name_interface(graph, inputs, outputs)
    writer.finish(model)
    _run(model, common.RemoveUnusedNodesPass(), common.RemoveUnusedOpsetsPass())
    name_interface(graph, inputs, outputs)
    _run(model, common.NameFixPass())

    manifest = Manifest(weights=store.entries, exact=exact, target=writer.name)
    manifest.encoded = encoded.entries
    for quantizer, (codes, _, shift) in activations.written:
        grid = quantizer.own_grid or quantizer.grid
        manifest.activations.append(ActivationEntry(quantizer.name, _name_of(codes), grid, shift))
    if options.inline_functions:
        inline_functions(model)
        _run(model, common.RemoveUnusedOpsetsPass())
    in_float8 = [(quantizer.name, y) for quantizer, y in float8.written]
    for name, value in (*dynamic.codes, *blocks.codes, *steps.results, *in_float8):
        manifest.activations.append(ActivationEntry(name, _name_of(value), None))
    strip_notes(model)
    model.producer_name = "qonnx-toolchain"
    model.producer_version = importlib.metadata.version(model.producer_name)
    manifest.write(model)
    quantizers = [quantizer for quantizer, _ in activations.written]
    return Lowered(
        model,
        manifest,
        quantizers,
        weights,
        calls,
        store.slowed,
        len(dynamic.codes) + len(blocks.codes),
        encoded_weights,
        [q for q, _ in float8.written],
    )


def _name_of(codes: ir.Value | ir.Node) -> str:
    """Codes inside a node get this name once it is spelled out."""
    return f"{codes.name}/{CODES}" if isinstance(codes, ir.Node) else str(codes.name)


def _run(model: ir.Model, *passes: ir.passes.PassBase) -> None:
    """onnx_ir's `Sequential` would hide a target's refusal inside an error of its own."""
    for each in passes:
        try:
            each(model)
        except QonnxError:
            raise
        except Exception as error:
            error.add_note(f"In the lowering pass {type(each).__name__}.")
            raise
