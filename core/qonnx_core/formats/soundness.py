"""Refuse a model that would hang the loader, or give meaningless numbers without a word."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError, UnsoundModel
from qonnx_core.formats.external_data import pieces
from qonnx_core.formats.manifest import Manifest, digest
from qonnx_core.graph.edits import constant, every_node, operand, producer
from qonnx_core.graph.traits import Trait, has_trait

DEEPEST_CALL, MOST_INLINED_NODES = 32, 500_000
# The places of the scales.
_SCALES = {
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), (1, 4, 6)),
    "QGemm": (1, 4, 7),
}
_ON_WEIGHTS = ("Add", "Cast", "Clip", "Mul", "QuantizeLinear")
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization")


def check_text(model: ir.Model) -> None:
    """Protobuf gives bytes where a name is no valid UTF-8."""
    for node in every_node(model):
        values = (value for value in (*node.inputs, *node.outputs) if value is not None)
        texts = (node.name, node.op_type, node.domain, *(value.name for value in values))
        if any(isinstance(text, bytes) for text in texts):
            raise ValueError("a name is not text")


def check_sources(model: ir.Model) -> None:
    reads = (value for node in every_node(model) for value in node.inputs)
    for value in (*reads, *model.graph.outputs):
        if value and not (value.producer() or value.is_initializer() or value.is_graph_input()):
            raise ValueError(f"nothing gives the tensor '{value.name}'")


def check_functions(model: ir.Model) -> None:
    measured: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(body: ir.Graph | ir.Function, depth: int) -> tuple[int, int]:
        """How many nodes its calls become, and how deep they go."""
        count = deepest = 0
        for node in body.all_nodes():
            if (key := node.op_identifier()) not in model.functions:
                count += depth > 0
                continue
            if key not in measured and depth < DEEPEST_CALL:
                measured[key] = measure(model.functions[key], depth + 1)
            nodes, levels = measured.get(key, (0, DEEPEST_CALL))
            count, deepest = count + 1 + nodes, max(deepest, 1 + levels)
            if depth + deepest > DEEPEST_CALL or count > MOST_INLINED_NODES:
                raise QonnxError(
                    f"The model's function '{node.op_type}' calls itself, nests over "
                    f"{DEEPEST_CALL} deep, or unfolds into over {MOST_INLINED_NODES:,} nodes. "
                    "Export it again with its functions inlined."
                )
        return count, deepest

    measure(model.graph, 0)


def check_numbers(model: ir.Model) -> None:
    """For a model whose functions are inlined."""
    for node in model.graph.all_nodes():
        for scale, is_of_weights in _scales(node):
            array = constant(scale)
            if array is None or not array.size or array.dtype.kind != "f":
                continue
            # Some tools give single channels of a weight a negative scale, or 0 if they are pruned.
            is_positive = (array > 0).any() if is_of_weights else (array > 0).all()
            if not np.isfinite(array).all() or not (is_positive or _is_as_exported(model, scale)):
                raise UnsoundModel(
                    f"The scale '{scale.name}' is zero, negative or not finite, so the results "
                    "would mean nothing. Calibrate on real data, and export the model again."
                )
        for value in _weights(node):
            if _holds_nan(value):
                raise UnsoundModel(
                    f"The weight '{value.name}' holds NaN. Export the model again, from a "
                    "checkpoint from before training diverged."
                )


def _weights(node: ir.Node) -> list[ir.Value]:
    inputs = [value for value in node.inputs if value is not None]
    if node.op_type == "Gather" and inputs:
        # An embedding has rows. In a flat lookup table, NaN can stand for a missing entry.
        table = _tensor(inputs[0])
        return inputs[:1] if table is not None and len(table.shape) > 1 else []
    return inputs if node.op_type in (*_WITH_WEIGHTS, "QuantizeLinear") else []


def _scales(node: ir.Node) -> Iterator[tuple[ir.Value, bool]]:
    for place in _SCALES.get(node.op_type, ()):
        if (scale := operand(node, place)) is not None:
            yield scale, place < 6 and _is_stored(node.inputs[place - 1])


def _is_stored(value: ir.Value | None) -> bool:
    """Whether it is a weight: an initializer or a Constant, or that after a few plain steps."""
    while value is not None and not value.is_initializer() and (maker := value.producer()):
        if maker.op_type not in _ON_WEIGHTS and not has_trait(maker, Trait.REARRANGES):
            return maker.op_type == "Constant"
        value = operand(maker, 0)
    return value is not None and value.is_initializer()


def _is_as_exported(model: ir.Model, value: ir.Value) -> bool:
    """A negative BatchNorm factor, or a falling quantizer, can give a negative scale."""
    manifest, tensor = Manifest.read(model), value.const_value
    return (
        manifest is not None
        and tensor is not None
        and manifest.digests.get(str(value.name)) == digest(tensor)
    )


def _tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """That of an initializer, or of a Constant node."""
    node = producer(value, "Constant")
    return value.const_value if node is None else node.attributes.get_tensor("value")


def _holds_nan(value: ir.Value) -> bool:
    tensor = _tensor(value)
    if tensor is None or tensor.dtype not in (
        ir.DataType.FLOAT,
        ir.DataType.FLOAT16,
        ir.DataType.DOUBLE,
    ):
        return False
    return any(np.isnan(piece.view(tensor.dtype.numpy())).any() for piece in pieces(tensor))
