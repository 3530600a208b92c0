"""Find the casts of activations to FP8, with the scale and the clamp around each."""

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from qonnx_core.scheme.elements import Element
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import Float8Quantizer
from qonnx_torch._export.capture.program import Capture, line_of, module_of
from qonnx_torch._export.capture.rounding import dtype_of, operator_of
from qonnx_torch._export.recognize.symbolic.formulas import shape_of

aten = torch.ops.aten

_TYPES: dict[torch.dtype | None, ir.DataType] = {
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    torch.float8_e4m3fnuz: ir.DataType.FLOAT8E4M3FNUZ,
    torch.float8_e5m2: ir.DataType.FLOAT8E5M2,
    torch.float8_e5m2fnuz: ir.DataType.FLOAT8E5M2FNUZ,
}


def find_float8(capture: Capture, constants: dict[fx.Node, Tensor]) -> None:
    """Put a placeholder in place of each. It gives float32, so no FP8 tensor is left."""
    casts = [
        node
        for node in capture.graph.find_nodes(op="call_function", target=aten._to_copy.default)
        if dtype_of(node) in _TYPES and dtype_of(node.args[0]) == torch.float32
        if node not in constants
    ]
    for cast in casts:
        dtype: Any = dtype_of(cast)
        _widen(cast)
        _replace(capture, cast, dtype, constants)
    if casts:
        capture.graph.eliminate_dead_code()


def _widen(node: fx.Node) -> None:
    """Let `node`, and the views of it, hold float32."""
    node.meta["val"] = node.meta["val"].float()
    for user in list(node.users):
        if dtype_of(user) in _TYPES:
            _widen(user)
        elif operator_of(user) is aten._to_copy and dtype_of(user) == torch.float32:
            user.replace_all_uses_with(node, lambda later: later.op != "output")
            if not user.users:
                node.graph.erase_node(user)


def _replace(
    capture: Capture, cast: fx.Node, dtype: torch.dtype, constants: dict[fx.Node, Tensor]
) -> None:
    def number(operand: Any) -> float:
        """NaN unless it is one constant number."""
        value = constants.get(operand) if isinstance(operand, fx.Node) else operand
        if isinstance(value, Tensor):
            return float(value) if value.numel() == 1 else math.nan
        return value if isinstance(value, int | float) else math.nan

    def keeps_form(node: fx.Node, operand: Any) -> bool:
        return dtype_of(node) == dtype_of(operand) and shape_of(node) == shape_of(operand)

    element = Element.of_type(_TYPES[dtype])
    source: Any = cast.args[0]
    largest, scale = float(element.values[-1]), 1.0
    saturates = bool(torch.tensor(1e9).to(dtype).float().isfinite())
    if operator_of(source) is aten.clamp and keeps_form(source, source.args[0]):
        bounds = [number(bound) for bound in (*source.args[1:], *source.kwargs.values())]
        if bounds == [-largest, largest]:
            source, saturates = source.args[0], True
    # A product with the reciprocal rounds otherwise than Q's division, so it stays.
    divisor = number(source.args[1]) if source.target is aten.div.Tensor else math.nan
    if 0 < divisor < math.inf and keeps_form(source, source.args[0]):
        source, scale = source.args[0], divisor

    end, level_scale = cast, 1.0
    if len(cast.users) == 1 and operator_of(user := next(iter(cast.users))) is aten.mul:
        factor = number(user.args[1] if user.args[0] is cast else user.args[0])
        if 0 < factor < math.inf and keeps_form(user, cast):
            end, level_scale = user, factor

    name = capture.names.unique(module_of(cast) or "quantizer")
    grid = Grid.of_element(element, scale, level_scale)
    capture.replace(
        end, capture.placeholder(source, Float8Quantizer(name, line_of(cast), grid, saturates))
    )
