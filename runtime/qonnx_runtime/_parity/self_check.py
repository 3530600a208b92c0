"""Judge any QDQ file against itself: as onnxruntime runs it, and node by node as it is written."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.loading import ModelSource, load_model
from qonnx_core.formats.record import Record, RecordedActivation
from qonnx_core.graph.edits import first_input
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.graph.randomness import seed_random_nodes
from qonnx_core.parity.report import ParityReport
from qonnx_core.scheme.grid import Grid
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_runtime._parity.engine import ON_THE_CPU, judge_all
from qonnx_runtime._parity.links import Link, Links
from qonnx_runtime._parity.matching import find_quantizers
from qonnx_runtime._parity.runners import Runners
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._stock import run_exposing


def judge_against_itself(
    source: ModelSource, inputs: Sequence[np.ndarray], runners: Runners = ON_THE_CPU
) -> ParityReport:
    seed_random_nodes(source := load_model(source))
    model = as_standard(source.clone())
    feeds = bind(describe_inputs(model), inputs, {})
    inline_functions(model)
    quantizers = find_quantizers(model.graph)
    sides = [value for q in quantizers for value in (first_input(q.node), q.node.outputs[0])]
    arrays = run_exposing(model, feeds, sides)
    activations, shifts = {}, {}
    for quantizer in quantizers:
        x, codes = arrays[first_input(quantizer.node)], arrays[quantizer.node.outputs[0]]
        if x.dtype != np.float32 or codes.dtype.kind not in "iu" or quantizer.scale < 0:
            continue
        limits, name = np.iinfo(codes.dtype), str(quantizer.node.outputs[0].name)
        qmin, qmax = limits.min - quantizer.zero_point, limits.max - quantizer.zero_point
        grid = Grid.of_scale(quantizer.scale, qmin, qmax)
        activations[name], shifts[name] = RecordedActivation.of_grid(grid, x), int(limits.min)

    def link(model: ir.Model, record: Record) -> Links:
        values = ir.convenience.create_value_mapping(model.graph)
        return Links(
            {name: Link(values[name], shift=shifts[name], is_wider=True) for name in activations}
        )

    outputs = [arrays[value] for value in model.graph.outputs]
    return judge_all(
        source, [Record(list(feeds.values()), activations, {}, outputs)], runners, link
    )
