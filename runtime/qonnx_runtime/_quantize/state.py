"""Run a streaming model, or a decoder with a cache, step by step as it is calibrated."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.interface import TensorInfo, describe_inputs
from qonnx_core.text import listed
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._stock import open_session, run_by_name


class State:
    def __init__(self, model: ir.Model, links: Mapping[str, str]) -> None:
        """`links` goes from outputs to the inputs that they feed. A * stands for any text."""
        if not isinstance(links, Mapping) or not all(
            type(x) is str for x in (*links, *links.values())
        ):
            raise QonnxError("Expected state to be a dict from outputs' names to inputs' names.")
        self._model, inputs = model, {info.name: info for info in describe_inputs(model)}
        outputs = [str(value.name) for value in model.graph.outputs]
        self._fed: dict[str, TensorInfo] = {}
        for source, target in links.items():
            pairs = _expanded(source, target, outputs)
            if not pairs or not {*pairs.values()} <= inputs.keys():
                raise QonnxError(
                    f"The state {source!r} -> {target!r} does not go from an output to an input. "
                    f"The outputs are {listed(outputs)}, and the inputs {listed(list(inputs))}."
                )
            self._fed |= {output: inputs[name] for output, name in pairs.items()}
        # What each step has to bring.
        self.other_inputs = [info for info in inputs.values() if info not in self._fed.values()]

    def steps(self, sequences: Iterable[Iterable[Feeds]]) -> Iterator[Feeds]:
        """Each with the state that the float model has left."""
        session = open_session(self._model)
        for index, sequence in enumerate(sequences):
            state: Feeds = {}
            for feeds in sequence:
                rows = next((len(x) for x in feeds.values() if x.ndim), 1)
                state = state or {info.name: _empty(info, rows) for info in self._fed.values()}
                yield (feeds := feeds | state)
                try:
                    results = run_by_name(session, feeds)
                except QonnxError as error:
                    raise QonnxError(f"In sequence {index}, {error}") from error
                state = {info.name: results[output] for output, info in self._fed.items()}


def _expanded(source: str, target: str, outputs: Sequence[str]) -> dict[str, str]:
    start, star, end = source.partition("*")
    return {
        name: target.replace("*", name[len(start) : len(name) - len(end)])
        for name in outputs
        if (name.startswith(start) and name.endswith(end) if star else name == source)
    }


def _empty(info: TensorInfo, rows: int) -> np.ndarray:
    """Zeros. One open axis is the batch, and any others are lengths that start at 0."""
    if info.shape is None:
        raise QonnxError(f"The state '{info.name}' needs a declared shape, to start from zeros.")
    is_open = [not isinstance(size, int) for size in info.shape]
    named = [axis for axis, size in enumerate(info.shape) if "batch" in str(size).lower()]
    # After a fixed first axis, as in [1, heads, length, width], an open third one is a length.
    batch = (
        named[0] if named else next((axis for axis in (0, 1) if is_open[axis:][:1] == [True]), -1)
    )
    sizes = [rows * (axis == batch) if is_open[axis] else n for axis, n in enumerate(info.shape)]
    return np.zeros(sizes, info.dtype)  # type: ignore[arg-type]
