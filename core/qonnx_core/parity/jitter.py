"""Make a graph's rounding errors random and larger, to see how far they can move each result.

This is Monte Carlo arithmetic. It finds the values that no tolerance suits: where large terms
cancel, or a tiny variance is divided by, the result is float noise in any runtime.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, is_op, operand
from qonnx_core.graph.traits import Trait, has_trait

# As a share of each operand. For float32 that is 32 last bits, which covers a long sum's errors.
_JITTER = {ir.DataType.FLOAT: 2.0**-18, ir.DataType.DOUBLE: 2.0**-18, ir.DataType.FLOAT16: 2.0**-9}
# These make no rounding error, and jitter would only move their operands over a threshold.
_EXACT = (
    *("Abs", "Clip", "Concat", "Max", "Min", "Neg", "Pad", "Relu", "Where", "Shape", "Size"),
    *("Ceil", "Floor", "Round", "Sign", "Mod", "QuantizeLinear", "DequantizeLinear", "Range"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN", "NonZero"),
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Unique", "If", "Loop", "Scan"),
)
# onnxruntime approximates these to a fixed number of places, however small the result is.
_APPROXIMATED = (
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Mish", "Elu", "Selu", "Celu", "HardSigmoid"),
    *("Sin", "Cos", "Log", "LogSoftmax", "LSTM", "GRU", "RNN"),
)
_APPROXIMATION = 2.0**-22
# These compute angles or positions, so each result errs by a share of the largest.
_TRANSFORMS, _TRANSFORM_ERROR = ("DFT", "STFT", "Resize", "GridSample"), 2.0**-15
_UNDER_HALF_A_STEP = 0.49


class CodeError(NamedTuple):
    steps: float = 0
    # If codes share their errors, which no later sum then averages out, the shape of those.
    shape: tuple[int, ...] | None = None


def add_jitter(graph: ir.Graph) -> None:
    """Each run then gives other results. Its values need their types, from shape inference."""
    data = _data_values(graph)
    for index, node in enumerate(list(graph.all_nodes())):
        if _is_exact(node):
            continue
        for place, x in enumerate(node.inputs):
            # Positional encodings come from sizes, and their large angles magnify each error.
            if x is not None and x.dtype in _JITTER and (x in data or is_op(node, "Sin", "Cos")):
                builder = Builder(node, f"jitter_{index}_{place}")
                factors = _noise_like(builder, x, 1, _JITTER[x.dtype], 64 * index + place)
                node.replace_input_with(place, builder.node("Mul", "Mul", [x, factors]))
        for place, y in enumerate(
            node.outputs if is_op(node, *_APPROXIMATED, *_TRANSFORMS) else ()
        ):
            if y.dtype in _JITTER:
                _add_error(node, y, f"error_{index}_{place}", 64 * index + 63 - place)


def add_dither(graph: ir.Graph, code_error: Callable[[ir.Node], CodeError]) -> None:
    """Each quantizer then rounds up or down at random, and errs by up to `code_error` more.

    Without that, a value that is on a level stays there.
    """
    data = _data_values(graph)
    for index, node in enumerate(list(graph.all_nodes())):
        if not is_op(node, "QuantizeLinear", "Round", "Floor"):
            continue
        x, step = first_input(node), operand(node, 1)
        has_one_step = step is None or not step.shape or all(size == 1 for size in step.shape)
        if x in data and x.dtype in _JITTER and has_one_step:
            builder = Builder(node, f"dither_{index}")
            steps, shape = code_error(node)
            noise = _noise_like(builder, x, 0, _UNDER_HALF_A_STEP + (0 if shape else steps), index)
            if shape:
                like = builder.constant("shared", np.zeros(shape, np.float32))
                shared = _noise_like(
                    Builder(node, f"shared_{index}"), like, 0, steps, index + 2**20
                )
                noise = builder.node("sum", "Add", [noise, shared])
            noise = noise if step is None else builder.node("Mul", "Mul", [noise, step])
            node.replace_input_with(0, builder.node("Add", "Add", [x, noise]))


def spread_of_one_step(values: np.ndarray) -> np.ndarray:
    """How far the jitter of a single operator moves them, for where it cannot be measured."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape)
    size = np.nan_to_num(np.abs(values.astype(np.float64)), nan=0, posinf=0)
    return _JITTER[ir.DataType.FLOAT] * size + _APPROXIMATION


def _is_exact(node: ir.Node) -> bool:
    if is_op(node, "Cast"):
        sides = {node.inputs[0] and node.inputs[0].dtype, node.outputs[0].dtype}
        return sides != {ir.DataType.FLOAT16, ir.DataType.FLOAT}
    return is_op(node, *_EXACT) or has_trait(node, Trait.SELECTS)


def _data_values(graph: ir.Graph) -> set[ir.Value]:
    """Those that depend on the inputs' values, and not on their sizes alone."""
    data = {x for body in (graph, *graph.subgraphs()) for x in body.inputs}
    for node in graph.all_nodes():
        if not is_op(node, "Shape", "Size") and data.intersection(node.inputs):
            data.update(node.outputs)
    return data


def _noise_like(builder: Builder, x: ir.Value, centre: float, size: float, seed: int) -> ir.Value:
    bounds: dict[str, Any] = {"low": float(centre - size), "high": float(centre + size)}
    noise = builder.node("noise", "RandomUniformLike", [x], dtype=1, seed=seed + 1.0, **bounds)
    return builder.node("Cast", "Cast", [noise], to=x.dtype)


def _add_error(node: ir.Node, y: ir.Value, name: str, seed: int) -> None:
    node.append(add := ir.node("Add", [None, None], name=name))
    result = add.outputs[0]
    result.name, result.type, result.shape, y.name = y.name, y.type, y.shape, f"{name}.exact"
    y.replace_all_uses_with(result, replace_graph_outputs=True)
    add.replace_input_with(0, y)
    builder, is_transform = Builder(add, name), is_op(node, *_TRANSFORMS)
    error = _noise_like(builder, y, 0, _TRANSFORM_ERROR if is_transform else _APPROXIMATION, seed)
    if is_transform:
        largest = builder.node(
            "largest", "ReduceMax", [builder.node("Abs", "Abs", [y])], keepdims=0
        )
        error = builder.node("Mul", "Mul", [error, largest])
    add.replace_input_with(1, error)
