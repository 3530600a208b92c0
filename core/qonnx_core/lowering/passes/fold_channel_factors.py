"""Move a factor for each channel from before a quantizer or a layer into the weights that made it.

Equalization leaves such factors. They move back until they meet a convolution or their own
inverse. Where one cannot be moved all the way, as beside a hard swish, its Mul stays.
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
# Of a few products and reciprocals in float32.
_ROUNDING_ERROR = 2.0**-21


class FoldChannelFactors(LoweringPass):
    """That changes last bits, so with `exact` only powers of two move."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact

    def requires(self, model: ir.Model) -> None:
        # It changes which quantizer feeds which.
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        mover = _Mover()
        for node in list(graph):
            if not self._exact and node.graph is not None and is_op(node, "Mul"):
                _join_factors(node)
        for node in list(graph):
            if node.graph is None or (factors := _factors_of(node)) is None:
                continue
            is_wanted = all(map(_takes_codes, node.outputs[0].consumers()))
            is_wanted &= not self._exact or bool((np.frexp(factors)[0] == 0.5).all())
            if is_wanted and _can_absorb(first_input(node), factors):
                scaled = mover.scaled(first_input(node), factors)
                if not node.outputs[0].is_graph_output():
                    replace(node.outputs[0], scaled)


def _join_factors(product: ir.Node) -> None:
    """(a * u) * (b * v) becomes (a * b) * (u * v), as where a gate has factors of its own."""
    makers = [value.producer() if value else None for value in product.inputs]
    u, v = map(_factors_of, makers)
    result = product.outputs[0]
    if u is None or v is None or u.shape != v.shape or result.shape is None:
        return
    operands = [first_input(maker) for maker in makers if maker]
    if any(len(each.shape or ()) != len(result.shape) for each in operands):
        return
    builder = Builder(product, str(product.name))
    joined = builder.node("Mul", "Mul", operands)
    if not _cancel(u, v):
        joined.type, joined.shape = result.type, result.shape
        factors = (u * v).reshape(-1, *[1] * (len(result.shape) - 2))
        joined = builder.node("scaled", "Mul", [joined, builder.constant("factors", factors)])
    replace(result, joined)


def _cancel(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a * b, 1, rtol=_ROUNDING_ERROR, atol=0)


def _takes_codes(node: ir.Node) -> bool:
    is_quantizer = get_placeholder(node, ActivationPlaceholder) is not None
    return is_quantizer or is_op(node, *FLOAT_LAYERS)


def _factors_of(node: ir.Node | None) -> np.ndarray | None:
    """If it multiplies each channel by a positive number."""
    if node is None or not is_op(node, "Mul") or (array := constant(node.inputs[1])) is None:
        return None
    shape = first_input(node).shape
    if shape is None or len(shape) < 2 or array.dtype != np.float32:
        return None
    is_by_channel = array.shape == (shape[1], *[1] * (len(shape) - 2))
    return array.ravel() if is_by_channel and (array > 0).all() else None


def _operands(node: ir.Node) -> list[ir.Value]:
    count = 2 if is_op(node, "Add", "Sub") else 1
    return [value for value in node.inputs[:count] if value is not None]


def _can_absorb(value: ir.Value, factors: np.ndarray, is_shared: bool = False) -> bool:
    """`is_shared` says that another node reads something on the way, as it is without them."""
    is_shared |= len(value.consumers()) > 1 or value.is_graph_output()
    if (node := value.producer()) is None or value.shape is None or len(value.shape) < 2:
        return False
    if value.shape[1] != len(factors):
        return False
    if (own := _factors_of(node)) is not None:
        return _cancel(own, factors)
    if is_op(node, "Mul"):
        return _gated(node, factors, is_shared) is not None
    if is_op(node, "BatchNormalization") and not is_shared:
        return len(node.outputs) == 1 and all(constant(v) is not None for v in node.inputs[1:3])
    if is_op(node, *_COMMUTING) and _keeps_channels(node):
        return all(_can_absorb(operand, factors, is_shared) for operand in _operands(node))
    return is_op(node, "Conv", "ConvTranspose") and not is_shared


def _gated(product: ir.Node, factors: np.ndarray, is_shared: bool = False) -> int | None:
    """Which operand can take the factors. One is enough."""
    rank = len(product.outputs[0].shape or ())
    for place, value in enumerate(product.inputs):
        if (
            value is not None
            and len(value.shape or ()) == rank
            and _can_absorb(value, factors, is_shared)
        ):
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
