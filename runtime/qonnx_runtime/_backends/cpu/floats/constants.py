"""Compute the small constants that onnxruntime leaves behind a DQ, such as a norm's gain."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import INT8, UINT8, Codes
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import name_of


@fusion(Op("QuantizeLinear DequantizeLinear", Const("x")), explains=False)
def small_constants(found: Match, _: Backend) -> None:
    x, codes = found.array("x"), Codes.of(found.node)
    require(x.size == max(x.shape, default=1) and not found.result.is_graph_output(), "it is large")
    readers = {node.op_type for node in found.result.consumers()}
    require(readers.isdisjoint(("Conv", "FusedConv", "Gemm", "MatMul")), "a layer reads its codes")
    if found.node.op_type == "QuantizeLinear":
        require(np.isfinite(x).all(), "it is not finite")
        y = codes.grid(UINT8, INT8).codes(x)
    else:
        count = 1 if x.ndim != 1 or constant(codes.scale) is None else x.size
        levels = (x.astype(np.int64) - codes.zeros(count)).astype(np.float32) * codes.scales(count)
        y = levels.reshape(x.shape)
    folded: ir.Value = Builder(found.node, name_of(found.node)).constant("folded", y)
    replace(found.result, folded)
