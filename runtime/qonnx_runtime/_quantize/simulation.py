"""Compute a graph's placeholder ops in float, as fake quantization does in a framework."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.formats.record import FLOAT_NOISE, Record, RecordedActivation, WeightCodes
from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_core.lowering.block_rounding import steps_behind
from qonnx_core.lowering.passes.lower_block_products import LowerBlockProducts
from qonnx_core.lowering.passes.lower_dynamic import LowerDynamic
from qonnx_core.lowering.placeholders import DOMAIN, ActivationPlaceholder, placeholders
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_runtime._stock import run_exposing


class Simulation:
    """It edits `model`, which onnxruntime can then run."""

    def __init__(self, model: ir.Model) -> None:
        self.model, graph = model, model.graph
        self._weights = [quantizer for _, quantizer in placeholders(graph, WeightQuantizer)]
        self._dynamic = LowerDynamic()
        self._dynamic(model)
        self._blocks = LowerBlockProducts(None, model.opset_imports[""])
        self._blocks(model)
        for node, weight in placeholders(graph, WeightQuantizer):
            replace(node.outputs[0], Builder(node, weight.name).constant("levels", weight.values))
        # By name, each activation's grid and the Div that reads its input.
        self._activations: dict[str, tuple[Grid, ir.Node]] = {}
        for node, activation in placeholders(graph, ActivationPlaceholder):
            self._write(node, activation)
        del model.opset_imports[DOMAIN]
        common.RemoveUnusedNodesPass()(model)
        common.NameFixPass()(model)

    def _write(self, node: ir.Node, activation: ActivationPlaceholder) -> None:
        builder, grid = Builder(node, activation.name), activation.grid
        scale = builder.constant("scale", grid.scale)
        bounds = [builder.constant("bound", np.float32(code)) for code in (grid.qmin, grid.qmax)]
        steps = builder.node("Div", "Div", [first_input(node), scale])
        whole = builder.node("Clip", "Clip", [builder.node("Round", "Round", [steps]), *bounds])
        name = node.outputs[0].name
        replace(node.outputs[0], levels := builder.node("Mul", "Mul", [whole, scale]))
        levels.name = name
        self._activations[activation.name] = grid, steps.producer()  # type: ignore[assignment]

    def record(self, feeds: Mapping[str, np.ndarray]) -> Record:
        """What each quantizer does on one batch, for parity to judge the lowered file by."""
        inputs = {n: first_input(div) for n, (_, div) in self._activations.items() if div.graph}
        dynamic = {name: x for name, codes in self._dynamic.codes if (x := codes.producer())}
        exposed = [v for node in dynamic.values() for v in (first_input(node), *node.outputs[:2])]
        in_blocks = {
            name: steps_behind(codes)
            for name, codes in self._blocks.codes
            if isinstance(codes, ir.Value) and codes.graph
        }
        arrays = run_exposing(self.model, feeds, [*inputs.values(), *exposed, *in_blocks.values()])
        activations = {
            name: RecordedActivation.of_grid(self._activations[name][0], arrays[x])
            for name, x in inputs.items()
        }
        activations |= {n: RecordedActivation.of_blocks(arrays[x]) for n, x in in_blocks.items()}
        for name, node in dynamic.items():
            codes, *scale = (arrays[value] for value in node.outputs[:2])
            steps = arrays[first_input(node)] / (scale[0] if scale else 1)
            margins = np.abs(steps % 1 - 0.5).astype(np.float16)
            activations[name] = RecordedActivation(codes, margins, FLOAT_NOISE * 255)
        weights = {each.name: WeightCodes.of(each.grid, each.codes) for each in self._weights}
        outputs = [arrays[value] for value in self.model.graph.outputs]
        return Record(list(feeds.values()), activations, weights, outputs)
