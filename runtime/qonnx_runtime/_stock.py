"""Open stock onnxruntime sessions, and look at the graph that they really run."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats import external_data
from qonnx_core.formats.external_data import weight_bytes
from qonnx_core.formats.saving import data_path, write_with_data
from qonnx_core.formats.scratch import read_scratch, scratch_file

CPU = "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, dict[str, Any]]]
NO_OPTIMIZATION = ort.GraphOptimizationLevel.ORT_DISABLE_ALL

_ERRORS_ONLY = 3
_OPTIMIZED_DATA = "session.optimized_model_external_initializers_file_name"
_OPTIONS_LOCK = threading.RLock()


@contextmanager
def _overridden(options: ort.SessionOptions, settings: Mapping[str, Any]) -> Iterator[None]:
    # SessionOptions cannot be copied, and may be the user's: put back what we change.
    with _OPTIONS_LOCK:
        saved = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in saved.items():
                setattr(options, name, value)


def open_session(
    model: ir.Model,
    options: ort.SessionOptions | None = None,
    providers: Providers = (CPU,),
    without: Sequence[str] = (),
    **settings: Any,
) -> ort.InferenceSession:
    """A session on `model`. `settings` override attributes of `options` for it alone.

    `without` names optimizers to leave out.
    """
    options = options or ort.SessionOptions()
    if weight_bytes(model) <= external_data.LARGE:
        return _open(model, options, providers, without, settings)
    with scratch_file() as path:
        write_with_data(model, path)
        return _open(path, options, providers, without, settings)


def _open(
    source: ir.Model | Path,
    options: ort.SessionOptions,
    providers: Providers,
    without: Sequence[str],
    settings: Mapping[str, Any],
) -> ort.InferenceSession:
    try:
        data = source if isinstance(source, Path) else ir.to_proto(source).SerializeToString()
        with _overridden(options, settings):
            return ort.InferenceSession(
                data,
                options,
                list(providers),
                enable_fallback=False,
                disabled_optimizers=set(without),
            )
    except Exception as error:
        raise QonnxError(
            f"onnxruntime {ort.__version__} cannot load the model ({brief(error)}). Expected "
            "valid ONNX, with operators that this version has: export it again, or "
            "upgrade onnxruntime."
        ) from error


def run_once(
    model: ir.Model, feeds: Mapping[str, np.ndarray], **settings: Any
) -> dict[str, np.ndarray]:
    """Every output of `model`, by name, from a session with default options."""
    return run_by_name(open_session(model, **settings), feeds)


def run_exposing(
    model: ir.Model,
    feeds: Mapping[str, np.ndarray],
    exposed: Sequence[ir.Value],
    optimized: bool = False,
) -> dict[ir.Value, np.ndarray]:
    """The outputs and `taps`, by default with each node run as it is written."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend(value for value in dict.fromkeys(exposed) if not value.is_graph_output())
    try:
        settings = {} if optimized else {"graph_optimization_level": NO_OPTIMIZATION}
        results = run_once(model, feeds, **settings)
        return {value: results[str(value.name)] for value in outputs}
    finally:
        while len(outputs) > count:
            outputs.pop()


def run_by_name(
    session: ort.InferenceSession, feeds: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    try:
        return dict(zip(names, session.run(names, dict(feeds)), strict=True))
    except Exception as error:
        raise QonnxError(f"onnxruntime cannot run the model ({brief(error)}).") from error


def optimize(
    model: ir.Model, options: ort.SessionOptions | None = None, **settings: Any
) -> ir.Model:
    """The graph that onnxruntime makes of `model` for this CPU, fused and laid out."""
    options = options or ort.SessionOptions()
    with scratch_file() as path:
        if weight_bytes(model) > external_data.LARGE:
            options.add_session_config_entry(_OPTIMIZED_DATA, data_path(path).name)
        open_session(
            model,
            options,
            optimized_model_filepath=str(path),
            enable_profiling=False,
            # It would warn that the saved graph suits this CPU alone, which is the point.
            log_severity_level=_ERRORS_ONLY,
            **settings,
        )
        return read_scratch(path)


def kernels_of(model: ir.Model) -> dict[ir.Node, str]:
    """For each node that onnxruntime keeps or fuses, the operator that it becomes on this CPU."""
    nodes = list(model.graph.all_nodes())
    names = [node.name for node in nodes]
    try:
        # A fused node takes the name of the one at its heart.
        for index, node in enumerate(nodes):
            node.name = f"<{index}>"
        optimized = optimize(model)
    finally:
        for node, name in zip(nodes, names, strict=True):
            node.name = name
    kernels: dict[ir.Node, str] = {}
    for node in optimized.graph.all_nodes():
        for index in re.findall(r"<(\d+)>", node.name or "")[:1]:
            original = nodes[int(index)]
            if original not in kernels or node.op_type.startswith(("Q", "MatMul")):
                kernels[original] = node.op_type
    return kernels
