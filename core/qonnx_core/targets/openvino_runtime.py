"""Run a file in OpenVINO's CPU plugin, if that is installed."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.saving import write_with_data
from qonnx_core.formats.scratch import scratch_file
from qonnx_core.targets.runtime import Run, Runtime, RuntimeFailure

# Without them it may compute in bfloat16, and rounds the inputs of weight-only layers.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_NO_TELEMETRY = "OPENVINO_TELEMETRY_OPTOUT"
# The parts of its errors that only trace its own source.
_TRACE = re.compile(
    r"(Exception from|Check '.*' failed at) \S+|FrontEnd API failed.*|Model wasn't fully.*|Summary:"
)


def installed() -> Runtime | None:
    # Importing it reports to Intel. The user's own choice holds again afterwards.
    chosen, os.environ[_NO_TELEMETRY] = os.environ.get(_NO_TELEMETRY), "1"
    try:
        openvino = importlib.import_module("openvino")
        version = openvino.get_version().partition("-")[0]
    except (ImportError, AttributeError):  # Any folder of that name can be imported.
        return None
    finally:
        del os.environ[_NO_TELEMETRY]
        os.environ.update({} if chosen is None else {_NO_TELEMETRY: chosen})
    return Runtime(f"OpenVINO {version}", partial(_load, openvino))


def _load(openvino: ModuleType, model: ir.Model) -> Run:
    with scratch_file() as path, _failures():
        write_with_data(model, path)
        core = openvino.Core()
        compiled = core.compile_model(core.read_model(path), "CPU", SETTINGS)

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        # It drops an input that nothing reads.
        given = {port: feeds[name] for port in compiled.inputs for name in port.names & {*feeds}}
        with _failures():
            results = compiled(given)
        return [results[port] for port in compiled.outputs]

    return run


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | OSError):
            raise
        raise RuntimeFailure(_cause(str(error))) from error


def _cause(message: str) -> str:
    """It lists each node that failed, also those that only lack the type of one before them."""
    parts = [" ".join(part.split()) for part in _TRACE.sub("", message).split("\n-- ")]
    causes = [part for part in parts if part and "static" not in part]
    return (causes or [" ".join(parts)])[0][:300]
