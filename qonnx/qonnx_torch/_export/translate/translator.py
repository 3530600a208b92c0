"""Translate a captured graph with PyTorch's own ONNX exporter, keeping the placeholder ops."""

import functools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import opset18 as op
from onnxscript import optimizer

from qonnx_core.errors import QonnxError, brief
from qonnx_core.lowering import placeholders
from qonnx_core.scheme.quantizers import ActivationQuantizer
from qonnx_torch._export.capture.axes import Axis, FixedAxis
from qonnx_torch._export.capture.expansion import decomposed, inline
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.program import (
    OPAQUE_REMEDY,
    Capture,
    least_wanted,
    module_of,
    place_of,
    quiet,
)
from qonnx_torch._export.recognize.findings import HAND_MADE, Findings, RecognizedQuantizer
from qonnx_torch._export.translate import attention, quicker_forms, recurrent, size_arithmetic
from qonnx_torch._export.translate.dynamic_forms import dynamic_form
from qonnx_torch._export.translate.functions import OPSET
from qonnx_torch._export.translate.naming import (
    forget_open_shapes,
    name_axes,
    name_constants,
    name_nodes,
)
from qonnx_torch._export.translate.pooling import settle_ceil_modes
from qonnx_torch._export.translate.repeats import merge_repeats, settle_reshapes
from qonnx_torch._layers.dynamic import QUANTIZE_DYNAMICALLY, QUANTIZE_IN_BLOCKS, RECUR
from qonnx_torch._support.torch_internals import OnnxTranslator

aten = torch.ops.aten
_PENDING = "qonnx_pending"
# PyTorch translates to none before this. `set_opset` goes on from there.
_OLDEST_TRANSLATED = 18

# The index of a quantizer, the name of a function, or the placeholder itself.
_Pending = int | str | placeholders.Placeholder


def plan_decompositions(capture: Capture, opset: int) -> None:
    """Work out each operator that ONNX lacks, and log what that assumes about sizes."""
    translator = _translator(opset, _libraries(capture))
    for node in capture.graph.nodes:
        if node.op != "call_function":
            continue
        if (body := dynamic_form(node)) or not translator.knows(node.target):
            with quiet(), capture.log.resumed(place_of(node)):
                capture.parts[node] = decomposed(node, translator.decompositions, body)


def translate(capture: Capture, findings: Findings, axes: Sequence[Axis], opset: int) -> ir.Model:
    """This uses up the captured graph."""
    findings.apply(capture)
    # Other files keep PyTorch's form of attention, which runtimes know and fuse.
    if has_cache := any(axis.is_for_cache for axis in axes):
        attention.attend_in_place(capture.graph)
    _inline_decompositions(capture)
    size_arithmetic.round_sizes_in_float64(capture.graph)
    _make_clamp_bounds_alike(capture)
    capture.program.graph_module.recompile()
    try:
        with quiet(), _no_exporter_logs(), capture.log.resumed():
            model = _translator(opset, _libraries(capture))(capture.program)
    except Exception as error:
        if not all(axis.required for axis in axes):
            # If the axis is not to blame, the next attempt raises the same error.
            raise FixedAxis(least_wanted(axes), _explain(error)) from error
        fewer_axes = " Or leave an axis out of dynamic_shapes." if axes else ""
        raise QonnxError(f"{_explain(error)} {OPAQUE_REMEDY}{fewer_axes}") from error
    model.opset_imports[placeholders.DOMAIN] = 1
    for node in model.graph:
        if (pending := node.meta.get(_PENDING)) is not None:
            placeholders.set_placeholder(node, _placeholder_for(node, pending, capture))
    name_constants(model.graph, capture)
    name_axes(model.graph, axes)
    forget_open_shapes(model.graph)
    settle_ceil_modes(model.graph)
    attention.hide_masked_keys(model.graph)
    # onnxscript's full optimizer would merge BatchNorm into weights, and lose their grid.
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_keeps_ties)
    common.IdentityEliminationPass()(model)
    if has_cache:
        settle_reshapes(model.graph)
        merge_repeats(model.graph)
    common.RemoveUnusedNodesPass()(model)
    name_nodes(model.graph, capture.names)
    return model


def _inline_decompositions(capture: Capture) -> None:
    planned = {node: capture.parts[node] for node in capture.graph.nodes if node in capture.parts}
    is_traced_again = any(parts is None for parts in planned.values())
    for node, parts in planned.items():
        # Another trace has to find each data-dependent size at the node that first had it.
        if parts is not None and not (is_traced_again and node.meta.get("unbacked_bindings")):
            inline(node, parts)


def _keeps_ties(node: ir.Node) -> bool | None:
    """The Transpose of a weight that is also read as it is would store it a second time."""
    x = node.inputs[0] if node.op_type == "Transpose" else None
    is_tied = (
        x is not None and x.is_initializer() and {n.op_type for n in x.consumers()} != {"Transpose"}
    )
    return False if is_tied else None


def _placeholder_for(
    node: ir.Node, pending: _Pending, capture: Capture
) -> placeholders.Placeholder:
    if not isinstance(pending, int | str):
        return pending
    if isinstance(pending, str):
        source = node.meta["node"]
        name = capture.names.unique(module_of(source) or pending.lower())
        return placeholders.FunctionCall(name, pending, source.meta.get(HAND_MADE))
    quantizer = capture.quantizers[pending]
    if isinstance(quantizer, ActivationQuantizer):
        own = quantizer.arithmetic if isinstance(quantizer, RecognizedQuantizer) else None
        return placeholders.ActivationPlaceholder(
            quantizer.name, quantizer.grid, quantizer.line, quantizer.is_pact, own
        )
    return quantizer


def _libraries(capture: Capture) -> frozenset[str]:
    spaces = {getattr(node.target, "namespace", "aten") for node in capture.graph.nodes}
    return frozenset(spaces - {"aten", "prims", PLACEHOLDER.namespace})


@functools.cache
def _translator(opset: int, libraries: frozenset[str]) -> OnnxTranslator:
    """It knows only operators that exist when it is built, so another library needs another."""

    def pending_op(x: Any, pending: _Pending, *others: Any) -> Any:
        y = op.Sum(x, *others)
        y.producer().meta[_PENDING] = pending
        return y

    def placeholder(x: Any, index: int) -> Any:
        return pending_op(x, index)

    def hardsigmoid(self: Any) -> Any:
        is_float32 = self.dtype == ir.DataType.FLOAT
        return pending_op(self, "HardSigmoid") if is_float32 else op.HardSigmoid(self, alpha=1 / 6)

    def hardswish(self: Any) -> Any:
        is_float32 = self.dtype == ir.DataType.FLOAT
        return pending_op(self, "HardSwish") if is_float32 else op.HardSwish(self)

    def quantize_dynamically(x: Any, ranged: Any, max_code: int, name: str) -> Any:
        return pending_op(x, placeholders.Dynamic(name, max_code), ranged)

    def quantize_in_blocks(x: Any, width: int, block: int, name: str) -> Any:
        return pending_op(x, placeholders.BlockInput(name, width, block))

    def recur(
        from_x: Any, state: Any, weight: Any, bias: Any, cell: str, max_code: int, name: str
    ) -> Any:
        return pending_op(
            from_x, placeholders.Recurrence(name, cell, max_code), state, weight, bias
        )

    def integer_product(self: Any, mat2: Any) -> Any:
        return op.MatMulInteger(self, mat2)

    ours: dict[Any, Callable[..., Any]] = {
        PLACEHOLDER: placeholder,
        QUANTIZE_DYNAMICALLY: quantize_dynamically,
        QUANTIZE_IN_BLOCKS: quantize_in_blocks,
        RECUR: recur,
        **attention.TRANSLATIONS,
        **quicker_forms.TRANSLATIONS,
        **recurrent.TRANSLATIONS,
        **size_arithmetic.TRANSLATIONS,
        aten._int_mm.default: integer_product,
        aten.hardsigmoid.default: hardsigmoid,
        aten.hardswish.default: hardswish,
    }
    return OnnxTranslator(min(max(opset, _OLDEST_TRANSLATED), OPSET), ours)


def _make_clamp_bounds_alike(capture: Capture) -> None:
    """The exporter rejects `clamp(x, 0, 3.05)`."""
    for node in capture.graph.find_nodes(op="call_function", target=aten.clamp.default):
        if node.meta["val"].is_floating_point():
            node.args = tuple(float(a) if isinstance(a, int) else a for a in node.args)
            node.kwargs = {k: float(a) if isinstance(a, int) else a for k, a in node.kwargs.items()}


@contextmanager
def _no_exporter_logs() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _explain(error: BaseException) -> str:
    where = "the model"
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if (
                isinstance(node := frame.f_locals.get("node"), torch.fx.Node)
                and node.op != "output"
            ):
                where = f"{node.target} {place_of(node)}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    if "Unsupported attribute type" in str(error) and "SymbolicTensor" in str(error):
        return (
            f"{where} has an argument, such as groups, that follows a size. ONNX needs a constant."
        )
    return f"PyTorch cannot translate {where} to ONNX ({brief(error)})."
