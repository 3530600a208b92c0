"""Try a kernel that repeats the order of onnxruntime's float sums. Each build may differ."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx.parser
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qonnx_core.graph.traits import MICROSOFT
from qonnx_runtime._backends.library import KERNEL_DOMAIN, options_with_kernels
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session

_HEADER = f'<ir_version: 10, opset_import: ["" : 21, "{MICROSOFT}" : 1, "{KERNEL_DOMAIN}" : 1]>'


def keeps_bits(
    rewrite: Callable[[ir.Graph], None],
    text: str,
    constants: Mapping[str, np.ndarray],
    inputs: Iterable[np.ndarray],
    threads: int = 1,
) -> bool:
    """`text` is a graph whose inputs are "x" and `constants`."""
    model = ir.from_proto(onnx.parser.parse_model(_HEADER + text))
    while len(model.graph.inputs) > 1:
        value = model.graph.inputs.pop()
        value.const_value = ir.tensor(constants[str(value.name)])
        model.graph.register_initializer(value)
    settings = {"graph_optimization_level": NO_OPTIMIZATION, "intra_op_num_threads": threads}
    stock = open_session(model, options_with_kernels(), **settings)
    rewrite(model.graph)
    RemoveUnusedNodesPass()(model)
    assert any(node.domain == KERNEL_DOMAIN for node in model.graph)
    ours = open_session(model, options_with_kernels(), **settings)
    return all(np.array_equal(*(s.run(None, {"x": x}) for s in (stock, ours))) for x in inputs)
