"""Run a float ONNX model for the core's algorithms."""

import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from qonnx_core.algorithms.calibration import Data, Observer, Quantizer, Runner
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.sqnr import Outputs
from qonnx_core.errors import QonnxError
from qonnx_core.placement.grids import activation_grid, rounded
from qonnx_core.placement.plan import PlannedLayer
from qonnx_core.placement.planner import Placement
from qonnx_runtime._quantize.batches import Batches, Feeds
from qonnx_runtime._quantize.insertion import insert_quantizers, smoothed_weight
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.simulation import Simulation
from qonnx_runtime._quantize.stepping import Stepper
from qonnx_runtime._stock import open_session, run_by_name

# GPTQ takes no further batch once the tensors between two layers may need this much.
_STEPPING_BYTES = 2**30
# A few tensors are alive at once, each in float and quantized, at four bytes a value.
_BYTES_PER_LARGEST_VALUE = 3 * 2 * 4


class FileRunner(Runner):
    def __init__(self, source: FloatGraph, placement: Placement, batches: Batches) -> None:
        self._source, self._placement, self._batches = source, placement, batches
        self.plan, self.holds_out = placement.plan, batches.holds_out
        self._keys = {layer: str(key) for key, layer in placement.layers.items()}

    def with_placeholders(self, active: Collection[Quantizer]) -> ir.Model:
        model = self._source.model.clone()
        insert_quantizers(model, self._source, self._placement, active)
        return model

    def observe(self, observer: Observer, data: Data, label: str) -> None:
        placement, sites, wanted = self._placement, self._source.sites, observer.wanted
        results = {str(key): each for key, each in placement.outputs.items() if each in wanted}
        layers = {
            key: layer
            for layer, key in self._keys.items()
            if layer in wanted or placement.inputs.get(key) in wanted
        }
        if not (results or layers):
            return
        names = [*results, *(str(sites[key].x.name) for key in layers)]
        for tensors in self._float_tensors(names, self._batches.chosen(data, label)):
            for name, activation in results.items():
                x, factors = tensors[name], activation.factors
                observer.activation(activation, x if factors is None else x * factors)
            for key, layer in layers.items():
                site = sites[key]
                if not (x := tensors[str(site.x.name)]).size:
                    continue
                if (own := placement.inputs.get(key)) is not None and own in wanted:
                    observer.activation(own, self._smoothed(layer, x))
                if layer in wanted:
                    observer.layer(layer, site.given(x, site.weight))

    def _float_tensors(
        self, names: list[str], batches: Iterable[tuple[int, Feeds]]
    ) -> Iterator[Feeds]:
        model = self._source.model.clone()
        values, outputs = ir.convenience.create_value_mapping(model.graph), model.graph.outputs
        own = [str(value.name) for value in outputs]
        outputs.extend(values[name] for name in dict.fromkeys(names) if name not in own)
        session = open_session(model, enable_cpu_mem_arena=False)
        for index, feeds in batches:
            try:
                tensors = run_by_name(session, feeds)
            except QonnxError as error:
                raise QonnxError(f"On batch {index}, {error}") from error
            # Padding may hold NaN, as long as that never reaches an output.
            for name in own:
                if _is_float(y := tensors[name]) and not (y < np.inf).all():
                    raise QonnxError(
                        f"On batch {index}, the output '{name}' has NaN or infinity in float. "
                        "Check that batch, and how it was normalized."
                    )
            yield {name: _finite(tensors[name]) for name in names}

    def store(self) -> None:
        """Each graph is built from the plan as it stands, so there is nothing to copy."""

    def outputs(self, active: Collection[Quantizer], whole_sample: bool = False) -> list[Outputs]:
        session = open_session(Simulation(self.with_placeholders(active)).model)
        batches = self._batches.sample if whole_sample else self._batches.for_measuring
        return [float_outputs(run_by_name(session, feeds)) for _, feeds in batches]

    def in_sequence(
        self, layers: Collection[PlannedLayer]
    ) -> Iterator[tuple[PlannedLayer, int, Iterable[tuple[LayerInput, LayerInput]]]]:
        def quantize(part: ir.Model) -> None:
            insert_quantizers(part, self._source, self._placement, self.plan.quantizers)
            Simulation(part)

        model, batches = self._source.model, self._for_stepping()
        steppers = Stepper(model, batches, quantize), Stepper(model, batches, lambda _: None)
        ordered = [layer for layer in self._keys if layer in layers]
        for layer in self._batches.shown(ordered, "Rounding weights"):
            for stepper in steppers:
                stepper.run_up_to(self._source.sites[self._keys[layer]].node)
            yield layer, len(batches), self._calls(layer, *steppers)

    def _for_stepping(self) -> list[Feeds]:
        sample = [feeds for _, feeds in self._batches.for_fitting]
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
            if layer.dynamic_code:
                x = rounded(activation_grid(np.array([x.min(), x.max()]), layer.dynamic_code), x)
            elif own is not None:
                x = rounded(own.grid(own.bounds, own.max_code), x)
            yield site.given(x, weight), site.given(y, weight)

    def _smoothed(self, layer: PlannedLayer, x: np.ndarray) -> np.ndarray:
        site = self._source.sites[self._keys[layer]]
        return x if layer.smoothing is None else x * site.along_channels(layer.smoothing)


def float_outputs(outputs: Feeds) -> Outputs:
    return {name: y.astype(np.float32) for name, y in outputs.items() if _is_float(y)}


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _finite(x: np.ndarray) -> np.ndarray:
    return x if np.isfinite(x).all() else np.nan_to_num(x, posinf=0, neginf=0)
