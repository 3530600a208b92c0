"""Judge any QDQ file against itself: as onnxruntime runs it, and node by node as it is written."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_runtime._files.loading import ModelSource, inline_functions, load_model
from qonnx_runtime._graph import first_input
from qonnx_runtime._grid import Grid, Rounding
from qonnx_runtime._inputs import bind, describe_inputs
from qonnx_runtime._ort import run_tapped
from qonnx_runtime._parity.engine import judge_all
from qonnx_runtime._parity.links import Link, Links
from qonnx_runtime._parity.matching import find_quantizers
from qonnx_runtime._parity.record import Record, Tap
from qonnx_runtime._parity.report import ParityReport
from qonnx_runtime._parity.runners import Runners


def judge_against_itself(
    source: ModelSource, inputs: Sequence[np.ndarray], device: str = "cpu"
) -> ParityReport:
    model = load_model(source)
    feeds = bind(describe_inputs(model), inputs, {})
    inline_functions(model)
    quantizers = find_quantizers(model.graph)
    sides = [value for q in quantizers for value in (first_input(q.node), q.node.outputs[0])]
    arrays = run_tapped(model, feeds, sides)
    taps, shifts = {}, {}
    for quantizer in quantizers:
        x, codes = arrays[first_input(quantizer.node)], arrays[quantizer.node.outputs[0]]
        if x.dtype != np.float32 or codes.dtype.kind not in "iu" or quantizer.scale < 0:
            continue
        limits, name = np.iinfo(codes.dtype), str(quantizer.node.outputs[0].name)
        scale, zero = np.array(quantizer.scale, np.float32), np.zeros((), np.float32)
        qmin, qmax = limits.min - quantizer.zero_point, limits.max - quantizer.zero_point
        grid = Grid(scale, zero, Rounding.HALF_EVEN, qmin, qmax, scale, zero)
        taps[name], shifts[name] = Tap.of_grid(grid, x), int(limits.min)

    def link(model: ir.Model, record: Record) -> Links:
        values = ir.convenience.create_value_mapping(model.graph)
        return Links({name: Link(values[name], shift=shifts[name], is_wider=True) for name in taps})

    outputs = [arrays[value] for value in model.graph.outputs]
    return judge_all(
        source, [Record(list(feeds.values()), taps, {}, outputs)], Runners(device), link
    )
