"""The QONNX dialect, which FINN and hls4ml read: `Quant` and `BipolarQuant` nodes on floats."""

import importlib
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import brief
from qonnx_core.formats.manifest import WeightEntry
from qonnx_core.graph.edits import Builder, is_op, only_consumer, replace
from qonnx_core.lowering.folded_layer import FoldedLayer, fold_layer
from qonnx_core.lowering.ideal_grids import use_ideal_grids
from qonnx_core.lowering.placeholders import ActivationPlaceholder, placeholders
from qonnx_core.lowering.weight_store import WeightStore
from qonnx_core.lowering.writer import WrittenQuantizer
from qonnx_core.scheme.decoding import Decoding
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_core.targets.quant_nodes import DOMAINS, MODES, NAME, Range, infer_shapes
from qonnx_core.targets.runtime import Run, Runtime, RuntimeFailure
from qonnx_core.targets.target import Target

_LAST_BITS = 2.0**-21
_MODES = {rounding: mode for mode, rounding in reversed(MODES.items())}


class Qonnx(Target):
    name = NAME
    # The newest in which hls4ml finds the axes of a reduction.
    default_opset = 17
    remedy = "constant scales"
    needs_fixed_shapes = True
    reads_functions = False
    reads_packed_weights = False

    def require_layer(
        self, weight_bits: int, input_bits: int, is_dynamic: bool, has_fixed_range: bool
    ) -> None:
        if is_dynamic:
            raise self._cannot_have('a dynamic layer. Use the mode "static" or "precise"')

    def decodes(self, weight: Decoding) -> bool:
        return False

    def prepare(self, graph: ir.Graph, store: WeightStore, exact: bool) -> None:
        if not exact:
            use_ideal_grids(graph)
        for node, weight in placeholders(graph, WeightQuantizer):
            reader = only_consumer(node.outputs[0])
            layer = None if exact or reader is None else fold_layer(reader)
            layer = layer if layer and layer.quantized_weight is weight else None
            levels, values = _write_weight(Builder(node, weight.name), weight, layer)
            replace(node.outputs[0], levels)
            one, zero, tensor = np.array([1]), np.array([0]), str(values.name)
            entry = WeightEntry(weight.name, tensor, weight.grid, one, zero, 0, False, False)
            store.entries.append(entry)

    def write_quantizer(
        self,
        builder: Builder,
        x: ir.Value,
        placeholder: ActivationPlaceholder,
        entry: Grid,
        exit: Grid,
    ) -> WrittenQuantizer:
        if placeholder.is_repeat:
            return WrittenQuantizer(x, x)
        levels = _write_activation(builder, x, placeholder, entry, exit)
        return WrittenQuantizer(levels, levels)

    def finish(self, model: ir.Model) -> None:
        """The package's executor needs the shape of each tensor, and takes no omitted input."""
        model.opset_imports[DOMAINS[0]] = 1
        for node in model.graph:
            if is_op(node, "Clip") and len(node.inputs) > 1 and node.inputs[1] is None:
                lowest = np.array(np.finfo(np.float32).min)
                node.replace_input_with(1, Builder(node, str(node.name)).constant("low", lowest))
        infer_shapes(model)

    def installed_runtime(self) -> Runtime | None:
        try:
            importlib.import_module("qonnx.core.onnx_exec")
        except ImportError:
            return None
        return Runtime(f"the executor of qonnx {version('qonnx')}", _load)

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        if is_op(node, "DynamicQuantizeLinear", "QuantizeLinear", "DequantizeLinear"):
            yield f"it is a {node.op_type}, and no Quant node"


def _is_bipolar(grid: Grid) -> bool:
    zero = grid.zero_codes
    return grid.max_code == 1 and zero is not None and bool((zero == 0.5).all())


def _write_weight(
    builder: Builder, weight: WeightQuantizer, layer: FoldedLayer | None
) -> tuple[ir.Value, ir.Value]:
    """Its levels, and the constant that they are rounded from. A layer gets whole numbers."""
    grid, shape = weight.grid, weight.codes.shape
    is_bipolar = _is_bipolar(grid) and bool((grid.level_scale > 0).all())
    scale, values = grid.spread(grid.level_scale, shape) / (1 + is_bipolar), weight.values
    if layer is not None:
        _scale_after_sums(layer, scale.ravel(), len(shape))
        scale, values = np.ones(()), values / scale
    x = builder.constant("values", values.astype(np.float32))
    if is_bipolar:
        return _quant(builder, weight.name, "BipolarQuant", x, scale), x
    if (zero := grid.code_offset) is None and (zero := grid.zero_codes) is None:
        zero = -grid.level_offset / grid.level_scale - grid.qmin
    return _int_quant(builder, weight.name, x, scale, grid.spread(zero, shape), grid.max_code), x


def _scale_after_sums(layer: FoldedLayer, scale: np.ndarray, rank: int) -> None:
    """hls4ml takes no weight with a scale for each channel, and the cost report counts a scaled
    BipolarQuant as floats. So the scale follows the layer, with its bias and any BatchNorm."""
    node, zeros = layer.node, np.zeros(len(layer.bias), np.float32)
    builder, bias = Builder(node, str(node.name)), layer.bias.astype(np.float32)
    gain = (zeros + scale * (1 if layer.gain is None else layer.gain)).astype(np.float32)
    # Those tools expect a Gemm to have a bias, and a number for each channel in a BatchNorm.
    y = builder.op(node.op_type, *node.inputs[:2], *[zeros] * is_op(node, "Gemm"))
    y.producer().attributes.update(node.attributes)  # type: ignore[union-attr]
    if rank > 2:
        y = builder.op("BatchNormalization", y, gain, bias, zeros, zeros + 1, epsilon=0.0)
    else:
        y = builder.op("Mul", y, _compact(gain))
        y = builder.op("Add", y, bias) if bias.any() else y
    replace(layer.result, y)


def _write_activation(
    builder: Builder, x: ir.Value, placeholder: ActivationPlaceholder, entry: Grid, exit: Grid
) -> ir.Value:
    rank, name = len(x.shape or ()), placeholder.name
    scale, offset = (entry.along_axis(a, rank) for a in (entry.scale, entry.offset))
    step, shift = (exit.along_axis(a, rank) for a in (exit.level_scale, exit.level_offset))

    def apply(op_type: str, x: ir.Value, numbers: Any, neutral: float | None = None) -> ir.Value:
        is_idle = neutral is not None and np.all(numbers == neutral)
        return x if is_idle else builder.op(op_type, x, _compact(numbers))

    low, high = placeholder.code_range or (0, entry.max_code)
    is_floor = entry.rounding is Rounding.FLOOR
    if _is_bipolar(exit) and is_floor and (low, high) == (0, 1) and (scale > 0).all():
        x = apply("Sub", x, offset + (entry.qmin + 1) * scale, 0)
        return _quant(builder, name, "BipolarQuant", x, step / 2)

    # Quant has one scale and one zero point for both ways, so any difference stands around it.
    zero = exit.zero_point
    if zero is not None and np.allclose(offset, -(entry.qmin + zero) * scale, _LAST_BITS, 0):
        offset, shift = 0 * offset, 0 * shift
    else:
        zero = -entry.qmin
        shift = shift + (exit.qmin + zero) * step
    x = apply("Sub", x, offset, 0)
    codes = Range.holding(entry.max_code, zero, entry.rounding)
    # FINN takes an unsigned Quant only after a Relu.
    if low == zero and not codes.is_signed:
        x = builder.op("Relu", x)
    elif low > 0:
        x = apply("Max", x, (low - zero + 0.25) * scale)
    if high < codes.most - codes.least:
        x = apply("Min", x, (high - zero + 0.25) * scale)
    y = _int_quant(builder, name, x, scale, np.array(zero), entry.max_code, entry.rounding)
    y = y if np.allclose(step, scale, _LAST_BITS, 0) else apply("Mul", y, step / scale)
    return apply("Add", y, shift, 0)


def _int_quant(
    builder: Builder,
    name: str,
    x: ir.Value,
    scale: np.ndarray,
    zero: np.ndarray,
    max_code: int,
    rounding: Rounding = Rounding.HALF_EVEN,
) -> ir.Value:
    """Its lowest integer stands for the code 0, and `zero` is the code whose level is 0."""
    codes = Range.holding(max_code, _compact(zero), rounding)
    flags = {"signed": int(codes.is_signed), "narrow": int(codes.is_narrow)}
    numbers = scale, zero + codes.least, codes.bits
    return _quant(builder, name, "Quant", x, *numbers, rounding_mode=_MODES[rounding], **flags)


def _quant(
    builder: Builder, name: str, op_type: str, x: ir.Value, *numbers: Any, **attributes: Any
) -> ir.Value:
    """It has its quantizer's name, by which parity finds it."""
    roles = zip(("scale", "zero_point", "bits"), numbers, strict=False)
    inputs = [x, *(builder.constant(role, _compact(array)) for role, array in roles)]
    y = builder.node("levels", op_type, inputs, DOMAINS[0], **attributes)
    y.producer().name = name  # type: ignore[union-attr]
    return y


def _compact(numbers: Any) -> np.ndarray:
    array = np.asarray(numbers, np.float32)
    return np.array(array.flat[0]) if (array == array.flat[0]).all() else array


def _load(model: ir.Model) -> Run:
    wrapper, cleanup, executor = (
        importlib.import_module(f"qonnx.{name}")
        for name in ("core.modelwrapper", "util.cleanup", "core.onnx_exec")
    )

    def call(function: Any, *arguments: Any) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return function(*arguments)
        except Exception as error:
            raise RuntimeFailure(brief(error)) from error

    cleaned = call(cleanup.cleanup_model, call(wrapper.ModelWrapper, ir.to_proto(model)))
    names = [value.name for value in model.graph.inputs if not value.is_initializer()]

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        # Cleaning renames them.
        given = {x.name: feeds[str(n)] for x, n in zip(cleaned.graph.input, names, strict=True)}
        return list(call(executor.execute_onnx, cleaned, given).values())

    return run
