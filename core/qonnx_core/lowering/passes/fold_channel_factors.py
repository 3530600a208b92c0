"""Move a factor for each channel from before a quantizer or a layer into the weights that made it.

Equalization leaves such factors. They are powers of two, so no bit changes. Where one cannot be
moved all the way, its Mul stays.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, is_op, replace
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import ActivationPlaceholder, get_placeholder

# A positive factor for each channel can pass these, if they leave the channels where they are.
_COMMUTING = (
    *("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize"),
    *("Identity", "Flatten", "Reshape", "Squeeze", "Add", "Sub"),
)


class FoldChannelFactors(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        # It changes which quantizer feeds which.
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        mover = _Mover()
        for node in list(graph):
            if node.graph is None or (factors := _factors_of(node)) is None:
                continue
            is_wanted = all(map(_takes_codes, node.outputs[0].consumers()))
            if is_wanted and _can_absorb(first_input(node), factors):
                scaled = mover.scaled(first_input(node), factors)
                if not node.outputs[0].is_graph_output():
                    replace(node.outputs[0], scaled)


def _takes_codes(node: ir.Node) -> bool:
    is_quantizer = get_placeholder(node, ActivationPlaceholder) is not None
    return is_quantizer or is_op(node, *FLOAT_LAYERS)


def _factors_of(node: ir.Node | None) -> np.ndarray | None:
    """If it multiplies each channel by a power of two, and not all by the same."""
    if node is None or not is_op(node, "Mul") or (array := constant(node.inputs[1])) is None:
        return None
    shape = first_input(node).shape
    if shape is None or len(shape) < 2 or array.dtype != np.float32:
        return None
    is_by_channel = array.shape == (shape[1], *[1] * (len(shape) - 2))
    return array.ravel() if is_by_channel and (np.frexp(array)[0] == 0.5).all() else None


def _operands(node: ir.Node) -> list[ir.Value]:
    count = 2 if is_op(node, "Add", "Sub") else 1
    return [value for value in node.inputs[:count] if value is not None]


def _can_absorb(value: ir.Value, factors: np.ndarray) -> bool:
    if (node := value.producer()) is None or value.shape is None or len(value.shape) < 2:
        return False
    if value.shape[1] != len(factors):
        return False
    if (own := _factors_of(node)) is not None:
        return bool((own * factors == 1).all())
    if is_op(node, "Mul"):
        return _gated(node, factors) is not None
    if is_op(node, "BatchNormalization"):
        return len(node.outputs) == 1 and all(constant(v) is not None for v in node.inputs[1:3])
    if is_op(node, *_COMMUTING) and _keeps_channels(node):
        return all(_can_absorb(operand, factors) for operand in _operands(node))
    return is_op(node, "Conv", "ConvTranspose")


def _gated(product: ir.Node, factors: np.ndarray) -> int | None:
    """Which operand can take the factors. One is enough."""
    rank = len(product.outputs[0].shape or ())
    for place, value in enumerate(product.inputs):
        if value is not None and len(value.shape or ()) == rank and _can_absorb(value, factors):
            return place
    return None


def _keeps_channels(node: ir.Node) -> bool:
    """Given that its operands have as many as its result."""
    shapes = [value.shape for value in (*_operands(node), node.outputs[0])]
    if any(shape is None for shape in shapes) or any(v.uses() for v in node.outputs[1:]):
        return False
    before, after = shapes[0], shapes[-1]
    assert before is not None
    assert after is not None
    if is_op(node, "ReduceMean", "Squeeze"):
        axes = constant(node.inputs[1]) if node.inputs[1:] else node.attributes.get_ints("axes")
        return axes is not None and all(axis % len(before) > 1 for axis in axes)
    if is_op(node, "Flatten", "Reshape"):
        sizes = [[n for n in shape[2:] if n != 1] for shape in (before, after)]
        return sizes[0] == sizes[1]
    return all(len(shape or ()) == len(after) for shape in shapes)


class _Mover:
    """Builds scaled copies of nodes, so that whatever else reads the originals is not touched."""

    def __init__(self) -> None:
        self._copies: dict[tuple[ir.Value, bytes], ir.Value] = {}

    def scaled(self, value: ir.Value, factors: np.ndarray) -> ir.Value:
        if (key := (value, factors.tobytes())) not in self._copies:
            self._copies[key] = self._build(value, factors)
        return self._copies[key]

    def _build(self, value: ir.Value, factors: np.ndarray) -> ir.Value:
        node = value.producer()
        assert node is not None
        if _factors_of(node) is not None:
            return first_input(node)
        builder, inputs = Builder(node, str(node.name)), list(node.inputs)
        op_type, attributes = node.op_type, list(node.attributes.values())
        if is_op(node, "Conv", "ConvTranspose"):
            # As a BatchNorm, which lowering folds into the weight's scale.
            roles = {"gain": factors, "shift": 0 * factors, "mean": 0 * factors}
            roles["variance"] = np.ones_like(factors)
            inputs = [value, *(builder.constant(role, array) for role, array in roles.items())]
            op_type, attributes = "BatchNormalization", [ir.AttrFloat32("epsilon", 0.0)]
        elif is_op(node, "BatchNormalization"):
            for index, role in ((1, "gain"), (2, "shift")):
                inputs[index] = builder.constant(role, factors * constant(inputs[index]))
        elif is_op(node, "Mul"):
            place = _gated(node, factors)
            assert place is not None
            inputs[place] = self.scaled(node.inputs[place], factors)  # type: ignore[arg-type]
        else:
            operands = [self.scaled(operand, factors) for operand in _operands(node)]
            inputs[: len(operands)] = operands
        copy = ir.Node("", op_type, inputs, attributes, name=f"{node.name}.equalized")
        result = copy.outputs[0]
        result.name, result.type, result.shape = copy.name, value.type, value.shape
        node.append(copy)
        return result
