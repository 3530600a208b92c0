"""An onnxruntime session that hands the nodes where we win to our kernels."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.loading import ModelSource, load_model, require_source
from qonnx_core.graph.interface import TensorInfo, describe, describe_inputs
from qonnx_core.text import listed
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from qonnx_runtime._backends.cuda import provider
from qonnx_runtime._backends.cuda.plan import rewrite_for_cuda
from qonnx_runtime._backends.library import instruction_set, library_path
from qonnx_runtime._backends.rewrites.plan import Rewritten
from qonnx_runtime._session.binding import bind_outputs, run_bound
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._stock import CPU, NO_OPTIMIZATION, Providers, open_session

# onnxruntime lists this provider first in its CPU build, but gives it no ordinary node.
_IDLE_PROVIDER = "AzureExecutionProvider"
_OPTIONS_WITH_LIBRARY: weakref.WeakSet[ort.SessionOptions] = weakref.WeakSet()


class Session:
    """Runs an ONNX model with the same bits as a plain onnxruntime session, faster.

    Args:
        model: The path of an ONNX file, its bytes, or an `onnx.ModelProto`.
        device: "cpu", or "cuda" or "cuda:N" for onnxruntime's CUDA provider.
        threads: Threads for one operator. By default onnxruntime chooses.
        session_options: As for `onnxruntime.InferenceSession`.
        providers: As for `onnxruntime.InferenceSession`. Our kernels take part only when the
            provider of `device` comes first.

    Attributes:
        inputs: Name, dtype and shape of each input, in the order that `run` takes them.
        outputs: The same for each output.
        kernels: For each node that runs on one of our kernels, that kernel's name.
        instruction_set: What those kernels use on the CPU, such as "avx2" or "neon".
        nodes_on_cpu: On CUDA, the operator of each node that onnxruntime left on the CPU.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        device: str = "cpu",
        threads: int | None = None,
        session_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
    ) -> None:
        self._gpu = provider.gpu_of(device)
        if threads is not None and (type(threads) is not int or threads < 0):
            raise QonnxError(f"Expected threads to be a count, or 0 for all, not {threads!r}.")
        options = _with_library(session_options)
        providers = [providers] if isinstance(providers, str) else providers
        providers = (
            providers or [CPU]
            if self._gpu is None
            else provider.cuda_providers(self._gpu, providers)
        )
        settings: dict[str, Any] = {} if threads is None else {"intra_op_num_threads": threads}

        graph = load_model(model)
        self.inputs: tuple[TensorInfo, ...] = describe_inputs(graph)
        self.outputs: tuple[TensorInfo, ...] = tuple(map(describe, graph.graph.outputs))
        self._output_names = [info.name for info in self.outputs]
        self.instruction_set: str = instruction_set()
        # onnxruntime keeps a memory plan for every size that it has ever seen.
        if not all(
            value.shape is not None and value.shape.is_static() for value in graph.graph.inputs
        ):
            settings["enable_mem_pattern"] = False

        rewritten = Rewritten(graph, kernels={}, corrected=[], is_changed=False)
        if self._gpu is not None:
            rewritten = rewrite_for_cuda(require_source(graph), options)
            options.add_session_config_entry(provider.RECORD_PLACEMENT, "1")
        elif _first_provider(providers) == CPU:
            rewritten = rewrite_for_cpu(graph, options)
        if rewritten.is_changed:
            graph, settings["graph_optimization_level"] = rewritten.model, NO_OPTIMIZATION
        self._session = open_session(graph, options, providers, **settings)
        self.kernels: dict[str, str] = rewritten.kernels
        self.nodes_on_cpu = {} if self._gpu is None else provider.nodes_on_cpu(self._session)
        self._corrected = rewritten.corrected
        if self._corrected:
            warnings.warn(
                f"Plain onnxruntime can saturate in {listed(self._corrected)} on this CPU, which "
                "has no VNNI. Session gives the right results, so the two can differ. To mend the "
                "file, store those weights as uint8, or give them or their inputs 7 bits.",
                stacklevel=2,
            )
        if slow := provider.data_nodes(graph.graph, self.nodes_on_cpu):
            warnings.warn(
                f"onnxruntime runs {listed(slow)} on the CPU, and copies their data there and "
                "back. See Session.nodes_on_cpu.",
                stacklevel=2,
            )

    def run(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """Take the inputs by position, by name or as one dict, and return every output.

        If an input is a tensor on the GPU, the outputs stay there, as `onnxruntime.OrtValue`.
        """
        feeds = self._feeds(args, kwargs)
        try:
            if self._gpu is not None and any(isinstance(x, ort.OrtValue) for x in feeds.values()):
                return run_bound(self._session, feeds, dict.fromkeys(self._output_names), self._gpu)
            return self._session.run(self._output_names, feeds)
        except Exception as error:
            raise self._failure(feeds, error) from error

    def run_into(self, outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> None:
        """As `run`, but write into `outputs`: arrays or tensors of the results' own sizes."""
        feeds = self._feeds(args, kwargs)
        bound = bind_outputs(self.outputs, outputs, feeds)
        try:
            run_bound(self._session, feeds, bound, self._gpu)
        except Exception as error:
            raise self._failure(feeds | bound, error) from error

    def end_profiling(self) -> str:
        """Stop the profile that `session_options.enable_profiling` began, and return its path."""
        return self._session.end_profiling()

    def _feeds(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) == 1 and isinstance(args[0], dict):
            return self._feeds((), dict(**args[0], **kwargs))
        return bind(self.inputs, args, kwargs)

    def _failure(self, tensors: dict[str, Any], error: Exception) -> QonnxError:
        given = "; ".join(
            f"{name}: {list(x.shape() if isinstance(x, ort.OrtValue) else np.shape(x))}"
            for name, x in tensors.items()
        )
        expected = (info for info in (*self.inputs, *self.outputs) if info.name in tensors)
        return QonnxError(
            f"The model failed on tensors of shape {given}. Expected "
            f"{'; '.join(map(str, expected))}, with axes of one name equal in size and "
            f"indices in range. onnxruntime said: {brief(error)}"
        )


def _with_library(given: ort.SessionOptions | None) -> ort.SessionOptions:
    if not isinstance(given, ort.SessionOptions | None):
        raise QonnxError(
            "Expected session_options to be an onnxruntime.SessionOptions, "
            f"not a {type(given).__name__}."
        )
    options = given or ort.SessionOptions()
    if options not in _OPTIONS_WITH_LIBRARY:
        options.register_custom_ops_library(library_path())
        _OPTIONS_WITH_LIBRARY.add(options)
    return options


def _first_provider(providers: Providers) -> str:
    names = [each if isinstance(each, str) else each[0] for each in providers]
    available = ort.get_available_providers()
    # onnxruntime itself would only warn, and run on the CPU.
    if missing := [name for name in names if name not in available]:
        raise QonnxError(
            f"This onnxruntime has no {missing[0]}. Expected one of {', '.join(available)}; "
            "for another, install the onnxruntime build that has it."
        )
    return next((name for name in names if name != _IDLE_PROVIDER), CPU)
