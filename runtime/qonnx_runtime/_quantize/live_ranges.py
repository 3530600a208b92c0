"""Find where an activation function is flat. A file may spell it in any way, so it is run."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant
from qonnx_core.placement.graph import ANY_VALUE
from qonnx_runtime._stock import open_session, run_by_name

_POSITIVE = np.concatenate([np.arange(1, 256) / 16, np.geomspace(16, 2**20, 257)])
_INPUTS = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE]).astype(np.float32)
# A change below this share of the function's span from -4 to 4 counts as none.
_FLAT = 3e-5


def live_range(model: ir.Model, nodes: list[ir.Node]) -> tuple[float, float]:
    """Of the pointwise function of one tensor that `nodes` compute, in this order."""
    made = {value for node in nodes for value in node.outputs}
    reads = dict.fromkeys(v for n in nodes for v in n.inputs if v is not None and v not in made)
    arrays = {value: array for value in reads if (array := constant(value)) is not None}
    inputs = [value for value in reads if value not in arrays]
    if len(inputs) != 1 or any(array.size != 1 for array in arrays.values()):
        return ANY_VALUE
    view = ir.GraphView(
        inputs,
        nodes[-1].outputs[:1],
        nodes=nodes,
        initializers=list(arrays),
        opset_imports={"": model.opset_imports[""]},
        name="function",
    )
    graph = view.clone()
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        value.shape = None
    session = open_session(ir.Model(graph, ir_version=model.ir_version))
    (y,) = (y.ravel() for y in run_by_name(session, {str(inputs[0].name): _INPUTS}).values())
    if not np.isfinite(y).all():
        return ANY_VALUE
    tolerance = _FLAT * np.ptp(y[np.abs(_INPUTS) <= 4])
    return _flat_end(_INPUTS, y, tolerance), _flat_end(_INPUTS[::-1], y[::-1], tolerance)


def _flat_end(x: np.ndarray, y: np.ndarray, tolerance: float) -> float:
    """Where the flat start of `y` ends, less a margin. Infinite unless that is before zero."""
    last = int((np.abs(y - y[0]) > tolerance).argmax()) - 2
    return float(x[last] if last > 0 and x[last] * x[0] > 0 else x[0] * np.inf)
