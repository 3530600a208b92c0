"""A pooling over the two axes of an image of codes."""

from typing import Any, NamedTuple

import onnx_ir as ir

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import INT8, UINT8, CodeGrid
from qonnx_runtime._backends.layers.operators import Operator, forms_of, read_operator
from qonnx_runtime._backends.layers.windows import read_windows
from qonnx_runtime._backends.matching.reasons import present, require

POOLS = forms_of("MaxPool", "AveragePool", "GlobalAveragePool")


class Pool(NamedTuple):
    operator: Operator
    kernel: str
    attributes: dict[str, Any]
    # Of the input and of the result.
    grids: list[CodeGrid]


def read_pool(node: ir.Node, backend: Backend) -> Pool:
    operator = read_operator(node, backend)
    sides = operator.operands[0], present(operator.rounded, "its result is not quantized")
    # A sum of windows gets the zero point before it is rounded, so 128 more could move a tie.
    keeps_type = operator.kind == "AveragePool" and backend.same_bits
    types = (UINT8, INT8) if backend.takes_signed_codes and not keeps_type else (UINT8,)
    x, y = grids = [side.grid(*types) for side in sides]
    attributes: dict[str, Any] = {}
    if operator.kind == "GlobalAveragePool":
        require(len(sizes_of(sides[0].value) or ()) == 4, "its input is no image of two axes")
    else:
        attributes = _windows(node, operator.kind == "AveragePool")
    if operator.kind != "MaxPool":
        attributes |= x.attributes("x_") | y.attributes("y_")
    return Pool(operator, f"Integer{operator.kind}", attributes, grids)


def _windows(node: ir.Node, averages: bool) -> dict[str, Any]:
    get = node.attributes
    kernel, rounds_up = list(get.get_ints("kernel_shape", ())), get.get_int("ceil_mode", 0)
    require(len(kernel) == 2, "it does not slide over two axes")
    require(not rounds_up or get.get_string("auto_pad", "NOTSET") == "NOTSET", "it has auto_pad")
    windows = read_windows(node, kernel)
    windows |= {"kernel_shape": kernel, "ceil_mode": rounds_up}
    if not averages:
        return windows
    # onnxruntime's kernel for codes has no dilations, and would count taps beyond the padding.
    counts_padding = get.get_int("count_include_pad", 0)
    require(max(windows["dilations"]) == 1, "it has dilations")
    require(not (counts_padding and rounds_up), "it has both ceil_mode and count_include_pad")
    return windows | {"count_include_pad": counts_padding}
