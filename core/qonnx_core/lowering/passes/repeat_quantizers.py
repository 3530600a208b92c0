"""Turn values that are on a grid back into codes where that lets a kernel run in integers.

A layer fuses only with a DQ right before it, and a MaxPool or Reshape may stand between. The
repeat cannot change a code, since the values it sees are within a few ulp of its levels.
"""

from dataclasses import replace

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op
from qonnx_core.graph.traits import Trait, carried_inputs, has_trait
from qonnx_core.lowering.folded_layer import fold_layer
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    LevelForm,
    activation_after,
    activation_before,
    get_placeholder,
    set_placeholder,
)
from qonnx_core.scheme.grid import Grid


class RepeatQuantizers(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        self.require_level_forms(model)

    def apply(self, graph: ir.Graph) -> None:
        on_grid: dict[ir.Value, Grid] = {}
        for node in list(graph):
            placeholder = get_placeholder(node, ActivationPlaceholder)
            if placeholder is not None and (grid := _with_zero(placeholder.grid)) is not None:
                on_grid[node.outputs[0]] = grid
            if (inputs := carried_inputs(node)) and (grid := _shared_grid(inputs, on_grid)):
                # onnxruntime pads in float, but whatever follows can then take codes.
                is_move = has_trait(node, Trait.RUNS_ON_CODES) or is_op(node, "Pad")
                on_codes = is_move and all(map(_is_dequantized, inputs))
                for result in node.outputs if is_op(node, "Split") else node.outputs[:1]:
                    on_grid[result] = grid
                    users = list(result.uses())
                    is_quantized = is_op(node, "Concat", "Pad") and activation_after(result)
                    if on_codes and not result.is_graph_output() and not is_quantized:
                        repeated = _repeat(result, grid, f"{result.name}.codes")
                        on_grid[repeated] = grid
                        for user, index in users:
                            user.replace_input_with(index, repeated)
            elif (layer := fold_layer(node)) and layer.quantized_weight:
                x = first_input(node)
                if x in on_grid and not _is_dequantized(x):
                    node.replace_input_with(0, _repeat(x, on_grid[x], f"{node.name}.input"))


def _is_dequantized(value: ir.Value) -> bool:
    before = activation_before(value)
    return before is not None and before.has_zero_point


def _shared_grid(values: list[ir.Value], on_grid: dict[ir.Value, Grid]) -> Grid | None:
    if not all(value in on_grid for value in values):
        return None
    grids = [on_grid[value] for value in values]
    qmin, qmax = min(grid.qmin for grid in grids), max(grid.qmax for grid in grids)
    if qmax - qmin > 255 or any(grid.scale != grids[0].scale for grid in grids):
        return None
    return replace(grids[0], qmin=qmin, qmax=qmax)


def _with_zero(grid: Grid) -> Grid | None:
    """A grid that suits integer kernels, and has all the levels of this one."""
    if grid.axis is not None or (zero_code := grid.zero_codes) is None:
        return None
    # Levels such as -1 and 1 are the odd integers, at half the scale.
    factor = 2 if zero_code % 1 else 1
    qmin, qmax = min(int(-zero_code * factor), 0), max(int((grid.max_code - zero_code) * factor), 0)
    return Grid.of_scale(grid.level_scale / factor, qmin, qmax) if qmax - qmin <= 255 else None


def _repeat(x: ir.Value, grid: Grid, name: str) -> ir.Value:
    node = ir.node("", [x])
    # No value is out of range, so no Clip is needed.
    set_placeholder(
        node,
        ActivationPlaceholder(
            name, grid, is_repeat=True, code_range=(0, 255), level_form=LevelForm.ZERO_POINT
        ),
    )
    result = node.outputs[0]
    result.name, result.type, result.shape = f"{name}.output", x.type, x.shape
    maker = x.producer()
    assert maker is not None
    maker.append(node)
    return result
