"""Where the windows of a convolution or a pooling lie, and in which order an image has its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input
from qonnx_runtime._backends.matching.forms import made_by
from qonnx_runtime._backends.matching.reasons import require

_SAME_PADDING = {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 2}
LARGEST_STEP = 4096
_ODD = "our kernels do not take its padding, strides or dilations"


def read_windows(node: ir.Node, kernel: Sequence[int]) -> dict[str, Any]:
    """As the attributes of our kernels."""
    axes, padding = len(kernel), node.attributes.get_string("auto_pad", "NOTSET")
    steps = {
        name: list(node.attributes.get_ints(name, [default] * count))
        for name, default, count in (
            ("strides", 1, axes),
            ("dilations", 1, axes),
            ("pads", 0, 2 * axes),
        )
    }
    require([len(values) for values in steps.values()] == [axes, axes, 2 * axes], _ODD)
    largest = max(*kernel, *(max(values) for values in steps.values()))
    # With `auto_pad`, onnxruntime has its own ideas about pads, dilations and skipped pixels.
    skips = (np.array(steps["strides"]) > kernel).any()
    is_odd = padding != "NOTSET" and (any(steps["pads"]) or max(steps["dilations"]) > 1 or skips)
    require(min(steps["pads"]) >= 0 and largest <= LARGEST_STEP, _ODD)
    require(padding in _SAME_PADDING and not is_odd, _ODD)
    return {**steps, "same_padding": _SAME_PADDING[padding]}


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def transposed_from(value: ir.Value, order: list[int]) -> ir.Value | None:
    node = made_by(value, "Transpose")
    return (
        first_input(node) if node and list(node.attributes.get_ints("perm", ())) == order else None
    )
