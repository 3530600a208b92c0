"""Run a float ONNX model for the core's algorithms."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.calibration.runner import Calls, Observer, Runner
from qonnx_core.calibration.sqnr import Outputs, thinned
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import PlannedLayer
from qonnx_core.placement.planner import Placement
from qonnx_runtime._quantize.batches import Batches, Feeds
from qonnx_runtime._quantize.insertion import insert_quantizers, rounded_input, smoothed_weight
from qonnx_runtime._quantize.mean_errors import mean_errors
from qonnx_runtime._quantize.ranking import Ranking
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.simulation import Simulation
from qonnx_runtime._quantize.spectra import as_heard
from qonnx_runtime._quantize.stepping import Stepper
from qonnx_runtime._quantize.writing import QuantizedFile
from qonnx_runtime._session.session import Session
from qonnx_runtime._stock import open_session, run_by_name

# GPTQ takes no further batch once the tensors between two layers may need this much.
_STEPPING_BYTES = 2**30
# A few tensors are alive at once, each in float and quantized, at four bytes a value.
_BYTES_PER_LARGEST_VALUE = 3 * 2 * 4
_RANKED_SAMPLES = 4


class FileRunner(Runner):
    data: Batches

    def __init__(
        self,
        original: ir.Model,
        source: FloatGraph,
        placement: Placement,
        data: Batches,
        ranking: Ranking,
    ) -> None:
        self._ranking = ranking
        self._original = source.model if source.pins.names else original
        self._source, self._placement = source, placement
        self.plan, self.data, self.file = placement.plan, data, QuantizedFile(source, placement)
        self._keys = {layer: str(key) for key, layer in placement.layers.items()}

    @cached_property
    def model(self) -> Session:
        return Session(self.file.released) if self._source.pins.names else self._session

    @cached_property
    def _session(self) -> Session:
        return Session(self.file.model)

    @cached_property
    def _in_float(self) -> ort.InferenceSession:
        return open_session(self._original)

    def observe(self, observer: Observer, batches: Iterable[tuple[int, Feeds]]) -> None:
        placement, sites, wanted = self._placement, self._source.sites, observer.wanted
        results = {str(key): each for key, each in placement.outputs.items() if each in wanted}
        layers = {
            key: layer
            for layer, key in self._keys.items()
            if layer in wanted or placement.inputs.get(key) in wanted
        }
        names = [*results, *(str(sites[key].x.name) for key in layers)]
        for tensors in self._float_tensors(names, batches):
            for name, activation in results.items():
                if tensors[name].size:
                    observer.activation(activation, tensors[name])
            for key, layer in layers.items():
                site = sites[key]
                if not (x := tensors[str(site.x.name)]).size:
                    continue
                given = site.given(x, site.weight)
                if (own := placement.inputs.get(key)) is not None and own in wanted:
                    observer.activation(own, given.x)
                if layer in wanted:
                    observer.layer(layer, given)

    def _float_tensors(
        self, names: list[str], batches: Iterable[tuple[int, Feeds]]
    ) -> Iterator[Feeds]:
        model = self._source.model.clone()
        values, outputs = ir.convenience.create_value_mapping(model.graph), model.graph.outputs
        own = [str(value.name) for value in outputs]
        outputs.extend(values[name] for name in dict.fromkeys(names) if name not in own)
        session = open_session(model)
        for batch in batches:
            tensors = _run_checked(session, batch, own)
            yield {name: _finite(tensors[name]) for name in names}

    def store(self) -> None:
        """Each graph is built from the plan as it stands, so there is nothing to copy."""

    def outputs(
        self, batches: Iterable[tuple[int, Feeds]], in_float: bool = False
    ) -> list[Outputs]:
        """Of the files themselves, whose integer kernels differ slightly from any simulation."""
        names = [str(value.name) for value in self._original.graph.outputs]
        if in_float:
            runs = (_run_checked(self._in_float, batch, names) for batch in batches)
        else:
            runs = (dict(zip(names, self._session.run(feeds), strict=True)) for _, feeds in batches)
        return [_to_compare(as_heard(run) if self._source.is_voice else run) for run in runs]

    def measure_noise(self, least_share: float) -> dict[str, float]:
        ((_, batch),) = self.few_samples(_RANKED_SAMPLES, 1)
        return self._ranking.noise_by_scope(self._source, self._placement, batch, least_share)

    def mean_errors(
        self, batches: Iterable[tuple[int, Feeds]]
    ) -> Iterator[dict[PlannedLayer, np.ndarray]]:
        return mean_errors(self._source, self._placement, (feeds for _, feeds in batches))

    def in_sequence(
        self, layers: Collection[PlannedLayer]
    ) -> Iterator[tuple[PlannedLayer, int, Calls]]:
        def quantize(part: ir.Model) -> None:
            insert_quantizers(part, self._source, self._placement)
            Simulation(part)

        model, batches = self._source.model, self._for_stepping()
        steppers = Stepper(model, batches, quantize), Stepper(model, batches, lambda _: None)
        ordered = [layer for layer in self._keys if layer in layers]
        for layer in self.data.shown(ordered, "Rounding weights"):
            for stepper in steppers:
                stepper.run_up_to(self._source.sites[self._keys[layer]].node)
            yield layer, len(batches), self._calls(layer, *steppers)

    def _for_stepping(self) -> list[Feeds]:
        sample = [feeds for _, feeds in self.data.spread_sample]
        largest = max(math.prod(node.shape) for node in self._source.nodes)
        sizes = np.cumsum([sum(x.size for x in feeds.values()) for feeds in sample])
        needed = _BYTES_PER_LARGEST_VALUE * largest * sizes / sizes[0]
        return sample[: max(int((needed <= _STEPPING_BYTES).sum()), 1)]

    def _calls(
        self, layer: PlannedLayer, quantized: Stepper, exact: Stepper
    ) -> Iterator[tuple[LayerInput, LayerInput]]:
        site = self._source.sites[key := self._keys[layer]]
        weight, own = smoothed_weight(site, layer), self._placement.inputs.get(key)
        for sides in zip(quantized.tensors, exact.tensors, strict=True):
            x, y = (self._smoothed(layer, _finite(side[str(site.x.name)])) for side in sides)
            if not x.size or x.shape != y.shape:
                continue
            x = rounded_input(layer, own, x)
            yield site.given(x, weight), site.given(y, weight)

    def _smoothed(self, layer: PlannedLayer, x: np.ndarray) -> np.ndarray:
        site = self._source.sites[self._keys[layer]]
        return x if layer.smoothing is None else x * site.along_channels(layer.smoothing)


def _run_checked(
    session: ort.InferenceSession, batch: tuple[int, Feeds], outputs: list[str]
) -> Feeds:
    try:
        tensors = run_by_name(session, batch[1])
    except QonnxError as error:
        raise QonnxError(f"On batch {batch[0]}, {error}") from error
    # Padding may hold NaN, as long as that never reaches an output.
    for name in outputs:
        if _is_float(y := tensors[name]) and not (y < np.inf).all():
            raise QonnxError(
                f"On batch {batch[0]}, the output '{name}' has NaN or infinity in float. "
                "Check that batch, and how it was normalized."
            )
    return tensors


def _to_compare(outputs: Feeds) -> Outputs:
    """The floats or, without any, the labels."""
    floats = {name: y.astype(np.float32) for name, y in outputs.items() if _is_float(y)}
    arrays = floats or {name: y for name, y in outputs.items() if isinstance(y, np.ndarray)}
    return {name: thinned(y) for name, y in arrays.items() if y.dtype.kind in "fiub"}


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _finite(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        # A sum is the quicker test. If it overflows, nothing changes.
        is_finite = np.isfinite(x.ravel() @ x.ravel())
    return x if is_finite else np.nan_to_num(x, posinf=0, neginf=0)
