"""The providers of onnxruntime that are a target's own runtime, as CUDA's is."""

import functools
import importlib

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError, brief
from qonnx_core.targets.runtime import Run, Runtime, RuntimeFailure
from qonnx_runtime._backends.cuda.provider import CUDA
from qonnx_runtime._stock import CPU, Providers, open_session, run_by_name

_PROBE = """<ir_version: 9, opset_import: ["" : 19]>
probe (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) <float[1, 1, 1, 1] w = {3}> { y = Conv(x, w) }
"""


@functools.cache
def working_provider(provider: str, package: str | None = None) -> Runtime | None:
    """None also where the build has it, but the GPU or a library is missing."""
    if package is not None:
        return _npu(provider, package)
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


def _npu(provider: str, package: str) -> Runtime | None:
    """On a machine without one, the package emulates it."""
    try:
        plugin = importlib.import_module(package)
        if not any(device.ep_name == provider for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(provider, plugin.get_library_path())
    except Exception:  # It is missing, or its libraries do not load here.
        return None
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]

    def load(model: ir.Model) -> Run:
        options = ort.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        options.add_provider_for_devices(devices[:1], settings)
        return _runner(_opened(model, options, ()))

    return Runtime(f"{package} {plugin.__version__}", load) if devices else None


def _load(provider: str, model: ir.Model) -> Run:
    # TF32 keeps 11 bits of each operand, which moves codes.
    session = _opened(model, None, [(provider, {"use_tf32": 0} if provider == CUDA else {}), CPU])
    if provider not in session.get_providers():
        raise RuntimeFailure("the provider did not start")
    return _runner(session)


def _opened(
    model: ir.Model, options: ort.SessionOptions | None, providers: Providers
) -> ort.InferenceSession:
    try:
        return open_session(model, options, providers, log_severity_level=4)
    except QonnxError as error:
        raise RuntimeFailure(brief(error.__cause__ or error)) from error


def _runner(session: ort.InferenceSession) -> Run:
    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return list(run_by_name(session, feeds).values())
        except QonnxError as error:
            raise RuntimeFailure(str(error)) from error

    return run
