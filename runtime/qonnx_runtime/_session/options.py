"""Read the caller's `SessionOptions` without changing them. Other threads may be using them."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from qonnx_core.errors import QonnxError
from qonnx_core.text import listed
from qonnx_runtime._stock import NO_OPTIMIZATION, config_entry, run_once

_CONTEXT_DATA = "ep.context_model_external_initializers_file_name"
_SMALLEST_MODEL = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["" : 21]> g (float x) => (float y) { y = Identity(x) }'
).SerializeToString()


def private_options(given: ort.SessionOptions | None) -> ort.SessionOptions:
    """A copy that saves no optimized model. It lacks their providers and custom operators."""
    if given is None:
        return ort.SessionOptions()
    # Only a session can copy options. This one is never initialized, so it saves no model.
    session = native.InferenceSession(given, _SMALLEST_MODEL, False, False)
    if profile := session.end_profiling():
        Path(profile).unlink(missing_ok=True)
    options = session.session_options
    options.optimized_model_filepath = ""
    return options


def require_rewritable(model: ir.Model, options: ort.SessionOptions) -> None:
    """Refuse options under which a rewritten graph would mean something else, or be saved."""
    if config_entry(options, "ep.context_enable") == "1" or config_entry(options, _CONTEXT_DATA):
        raise QonnxError("session_options ask for an EP context file.")
    if names := _replaced_initializers(model, options):
        raise QonnxError(f"session_options replace {listed(names)}.")


def _replaced_initializers(model: ir.Model, options: ort.SessionOptions) -> list[str]:
    """The constants of `model` for which `options.add_initializer` has given other values.

    onnxruntime has no getter for those, so it runs a graph in which all these names are empty.
    """
    names = {name for graph in model.graphs() for name in graph.initializers}
    # onnxruntime makes an initializer of each Constant node.
    names |= {str(n.outputs[0].name) for n in model.graph.all_nodes() if n.op_type == "Constant"}
    if not names:
        return []
    empty = [ir.val(name, const_value=ir.tensor(np.zeros(0, np.float32))) for name in sorted(names)]
    nodes = [ir.node("Shape", [value]) for value in empty]
    for index, node in enumerate(nodes):
        node.outputs[0].name = f"qonnx.shape_{index}"
    outputs = [node.outputs[0] for node in nodes]
    probe = ir.Graph([], outputs, nodes=nodes, initializers=empty, opset_imports={"": 21}, name="p")
    shapes = run_once(
        ir.Model(probe, ir_version=10),
        {},
        options=options,
        graph_optimization_level=NO_OPTIMIZATION,
        enable_profiling=False,
    )
    pairs = zip(sorted(names), shapes.values(), strict=True)
    return [name for name, shape in pairs if list(shape) != [0]]
