"""An onnxruntime session that hands the nodes where we win to our kernels."""

import warnings
import weakref
from typing import Any

import numpy as np
import onnxruntime as ort

from qonnx_runtime._errors import QonnxError, brief
from qonnx_runtime._inputs import TensorInfo, bind, describe, describe_inputs
from qonnx_runtime._library import instruction_set, library_path
from qonnx_runtime._loading import ModelSource, load_model
from qonnx_runtime._ort import CPU, NO_OPTIMIZATION, Providers, open_session
from qonnx_runtime._rewrites.plans import rewrite_for_cpu
from qonnx_runtime._tables import listed

# onnxruntime lists this provider first in its CPU build, but gives it no ordinary node.
_IDLE_PROVIDER = "AzureExecutionProvider"
_OPTIONS_WITH_LIBRARY: weakref.WeakSet[ort.SessionOptions] = weakref.WeakSet()


class Session:
    """Runs an ONNX model with the same bits as a plain onnxruntime session, faster.

    Args:
        model: The path of an ONNX file, its bytes, or an `onnx.ModelProto`.
        device: "cpu".
        threads: Threads for one operator. By default onnxruntime chooses.
        session_options: As for `onnxruntime.InferenceSession`.
        providers: As for `onnxruntime.InferenceSession`. Our kernels take part only when the
            CPU provider comes first.

    Attributes:
        inputs: Name, dtype and shape of each input, in the order that `run` takes them.
        outputs: The same for each output.
        kernels: For each node that runs on one of our kernels, that kernel's name.
        instruction_set: What those kernels use: "avx512vbmi", "avx512", "avx2" or "portable".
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
        if device != "cpu":
            raise QonnxError(f"Expected device='cpu', the only one with kernels, not {device!r}.")
        if threads is not None and (type(threads) is not int or threads < 0):
            raise QonnxError(f"Expected threads to be a count, or 0 for all, not {threads!r}.")
        if not isinstance(session_options, ort.SessionOptions | None):
            raise QonnxError(
                "Expected session_options to be an onnxruntime.SessionOptions, "
                f"not a {type(session_options).__name__}."
            )
        options = session_options or ort.SessionOptions()
        providers = [providers] if isinstance(providers, str) else providers or [CPU]
        settings: dict[str, Any] = {} if threads is None else {"intra_op_num_threads": threads}

        graph = load_model(model)
        self.inputs: tuple[TensorInfo, ...] = describe_inputs(graph)
        self.outputs: tuple[TensorInfo, ...] = tuple(map(describe, graph.graph.outputs))
        self._output_names = [info.name for info in self.outputs]
        self.instruction_set: str = instruction_set()
        self.kernels: dict[str, str] = {}
        self._corrected: list[str] = []
        if options not in _OPTIONS_WITH_LIBRARY:
            options.register_custom_ops_library(library_path())
            _OPTIONS_WITH_LIBRARY.add(options)

        if _first_provider(providers) == CPU:
            rewritten = rewrite_for_cpu(graph, options)
            self.kernels, self._corrected = rewritten.kernels, rewritten.corrected
            if rewritten.is_changed:
                graph, settings["graph_optimization_level"] = rewritten.model, NO_OPTIMIZATION
        if self._corrected:
            warnings.warn(
                f"Plain onnxruntime can saturate in {listed(self._corrected)} on this CPU, which "
                "has no VNNI. Session gives the right results, so the two can differ. To mend the "
                "file, store those weights as uint8, or give them or their inputs 7 bits.",
                stacklevel=2,
            )
        self._session = open_session(graph, options, providers, **settings)

    def run(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """Take the inputs by position, by name or as one dict, and return every output."""
        if len(args) == 1 and isinstance(args[0], dict):
            return self.run(**args[0], **kwargs)
        feeds = bind(self.inputs, args, kwargs)
        try:
            return self._session.run(self._output_names, feeds)
        except Exception as error:
            given = "; ".join(f"{name}: {list(np.shape(x))}" for name, x in feeds.items())
            raise QonnxError(
                f"The model failed on inputs of shape {given}. Expected "
                f"{'; '.join(map(str, self.inputs))}, with axes of one name equal in size and "
                f"indices in range. onnxruntime said: {brief(error)}"
            ) from error

    def end_profiling(self) -> str:
        """Stop the profile that `session_options.enable_profiling` began, and return its path."""
        return self._session.end_profiling()


def _first_provider(providers: Providers) -> str:
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    available = ort.get_available_providers()
    # onnxruntime itself would only warn, and run on the CPU.
    if missing := [name for name in names if name not in available]:
        raise QonnxError(
            f"This onnxruntime has no {missing[0]}. Expected one of {', '.join(available)}; "
            "for another, install the onnxruntime build that has it."
        )
    return next((name for name in names if name != _IDLE_PROVIDER), CPU)
