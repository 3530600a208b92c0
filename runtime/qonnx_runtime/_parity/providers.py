"""The providers of onnxruntime that are a target's own runtime, as CUDA's is."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError
from qonnx_core.targets.runtime import Run, Runtime, RuntimeFailure
from qonnx_runtime._backends.cuda.provider import CUDA
from qonnx_runtime._stock import CPU, open_session, run_by_name

_PROBE = """<ir_version: 9, opset_import: ["" : 19]>
probe (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) <float[1, 1, 1, 1] w = {3}> { y = Conv(x, w) }
"""


@functools.cache
def working_provider(provider: str) -> Runtime | None:
    """None also where the build has it, but the GPU or a library is missing."""
    if provider not in ort.get_available_providers():
        return None
    try:
        ort.preload_dlls()
        run = _load(provider, ir.from_proto(onnx.parser.parse_model(_PROBE)))
        works = run({"x": np.full((1, 1, 1, 1), 2, np.float32)})[0].item() == 6
    except RuntimeFailure:
        return None
    name = f"the {provider} of onnxruntime {ort.__version__}"
    return Runtime(name, functools.partial(_load, provider)) if works else None


def _load(provider: str, model: ir.Model) -> Run:
    # TF32 keeps 11 bits of each operand, which moves codes.
    options = {"use_tf32": 0} if provider == CUDA else {}
    try:
        session = open_session(model, providers=[(provider, options), CPU], log_severity_level=4)
    except QonnxError as error:
        raise RuntimeFailure(str(error)) from error
    if provider not in session.get_providers():
        raise RuntimeFailure("the provider did not start")

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return list(run_by_name(session, feeds).values())
        except QonnxError as error:
            raise RuntimeFailure(str(error)) from error

    return run
