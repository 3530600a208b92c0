"""What running on onnxruntime's CUDA provider takes, and what that provider did with a graph."""

import re
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.errors import QonnxError, brief
from qonnx_runtime._backends.library import cuda_obstacle
from qonnx_runtime._stock import CPU, Providers

CUDA = "CUDAExecutionProvider"
RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"
_GRAPHS = "enable_cuda_graph"
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def gpu_of(device: object) -> int | None:
    """The index of the GPU that `device` names, or None for the CPU."""
    if (match := re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))) is None:
        raise QonnxError(f"Expected device to be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    return None if match[0] == "cpu" else int(match[1] or 0)


def gpu_among(providers: Providers | None) -> int | None:
    """The index of the GPU, if the CUDA provider comes first."""
    if not providers:
        return None
    name, options = (first, {}) if isinstance(first := providers[0], str) else first
    return int(options.get("device_id", 0)) if name == CUDA else None


def cuda_providers(gpu: int, given: Providers | None) -> Providers:
    """Refuse with every reason why that GPU cannot be used."""
    first = CUDA if not given else given[0]
    name, options = (first, {}) if isinstance(first, str) else first
    if name != CUDA or int(options.get("device_id", gpu)) != gpu:
        raise QonnxError(f"Expected providers to start with {CUDA} on GPU {gpu}. Leave them out.")
    obstacles = [cuda_obstacle(gpu)]
    if CUDA not in ort.get_available_providers():
        obstacles.append(
            "This onnxruntime is the CPU build: run `pip uninstall onnxruntime`, and then "
            "`pip install --force-reinstall onnxruntime-gpu[cuda,cudnn]`."
        )
    if any(obstacles):
        raise QonnxError(" ".join(["Cannot run on CUDA.", *filter(None, obstacles)]))
    ort.preload_dlls()
    # TF32 keeps 11 bits of each operand, which moves codes.
    chosen: dict[str, Any] = {"use_tf32": 0, **options, "device_id": gpu}
    return [(CUDA, chosen), CPU]


def with_graphs(providers: Providers, is_on: bool) -> Providers:
    """With the option by which the provider records a run as a CUDA graph, or without it."""
    first, *rest = providers
    return [
        first if isinstance(first, str) else (first[0], {**first[1], _GRAPHS: int(is_on)}),
        *rest,
    ]


def has_graphs(providers: Providers) -> bool:
    first = providers[0]
    return not isinstance(first, str) and str(first[1].get(_GRAPHS)).lower() in ("1", "true")


def require_device(device: str) -> None:
    if (gpu := gpu_of(device)) is not None:
        cuda_providers(gpu, None)


def failure_of_the_gpu(error: Exception) -> QonnxError | None:
    """For an error of a run that the inputs are not to blame for."""
    text = str(error)
    if re.search(r"cudnn.*(unavailable|not.*(load|found|available))|libcudnn", text, re.I | re.S):
        return QonnxError(
            "onnxruntime needs cuDNN for a float layer of this model, and could not load it. Run "
            f"`pip install 'onnxruntime-gpu[cuda,cudnn]'`. It said: {brief(error)}"
        )
    if re.search(r"stream is capturing|during capture|StreamCapture", text):
        return QonnxError(
            "A node of this model waits for the GPU, which a CUDA graph cannot do. Leave out "
            f"cuda_graph. {brief(error)}"
        )
    if re.search(r"out of memory|Failed to allocate memory|ALLOC_FAILED", text):
        return QonnxError(
            f"The GPU is out of memory. Use a smaller batch, or free some. {brief(error)}"
        )
    if re.search(r"CUDA failure|a CUDA kernel did not start|CUDA could not", text):
        return QonnxError(f"The GPU failed. See what nvidia-smi says. {brief(error)}")
    return None


def nodes_on_cpu(session: ort.InferenceSession) -> dict[str, str]:
    """The operator of each node that onnxruntime did not put on the GPU."""
    if CUDA not in session.get_providers():
        raise QonnxError(
            "onnxruntime could not start its CUDA provider, and would run on the CPU. Its log says "
            "why; usually a library is missing: run `pip install onnxruntime-gpu[cuda,cudnn]`."
        )
    return {
        node.name: node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != CUDA
        for node in part.get_nodes()
    }


def data_nodes(graph: ir.Graph, names: dict[str, str]) -> list[str]:
    """Those of `names` that compute more than sizes, which stay on the CPU by choice."""
    return [
        str(node.name)
        for node in graph.all_nodes()
        if node.name in names and node.outputs[0].dtype not in _SIZE_TYPES
    ]
