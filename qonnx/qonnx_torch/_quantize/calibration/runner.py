"""Run a PyTorch model for the core's algorithms."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.calibration.runner import Calls, Observer, Runner
from qonnx_core.calibration.sqnr import Outputs, thinned
from qonnx_core.errors import QonnxError, brief
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer
from qonnx_torch._quantize.calibration.batches import Batch, Batches
from qonnx_torch._quantize.calibration.passes import (
    MeanPass,
    ObservedPass,
    PartialPass,
    layer_input,
)
from qonnx_torch._quantize.calibration.ranking import noise_by_scope
from qonnx_torch._quantize.calibration.reconstruction import Blocks
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan, to_numpy
from qonnx_torch._quantize.calibration.tape import Recorder, Replay, Tape
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import Quantizers
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.running import in_eval_mode

# GPTQ takes no further batch once their tensors need this much, or once it has this many calls.
_REPLAY_BYTES, _MOST_TAPES = 1.5 * 2**30, 256
# A part of a concatenation with less than this share of its range has lost four bits.
_CRUSHED = 1 / 16
_RANKED_SAMPLES = 16


class ModelRunner(Runner):
    model: nn.Module
    data: Batches

    def __init__(self, model: nn.Module, stored: StoredPlan, data: Batches) -> None:
        self.model, self.stored, self.plan, self.data = model, stored, stored.plan, data
        self._part_spans: dict[PlannedActivation, dict[int, float]] = {}
        self._calls: dict[PlannedLayer, LayerCall] = {}
        # The layers whose fitted weights the model has.
        self._stored: set[PlannedLayer] = set()

    def observe(self, observer: Observer, batches: Iterable[Batch]) -> None:
        handler = ObservedPass(self.stored, observer)
        for batch in batches:
            self._run_checked(batch, handler)
        self._part_spans = handler.part_spans | self._part_spans
        self._calls |= handler.calls

    def store(self) -> None:
        self.stored.store()
        fitted = [layer for layer in self.plan.layers if layer.fitted and layer not in self._stored]
        self._stored.update(fitted)
        if not self._calls.keys() >= {*fitted}:
            self.observe(Observer(()), [self.data.first])
        for layer in filter(self._calls.__contains__, fitted):
            call, factors = self._calls[layer], state.get_factors(*self.stored.places[layer])
            self.stored.store_fitted(layer, call.scaled_weight(factors).detach(), call.axis)

    def outputs(self, batches: Iterable[Batch], in_float: bool = False) -> list[Outputs]:
        if in_float:
            runs = (self._run_checked(x, ObservedPass(self.stored, Observer(()))) for x in batches)
        else:
            runs = (self.run(x, PartialPass(self.stored, self.plan.quantizers)) for x in batches)
        return [{name: _kept(y) for name, y in outputs.items()} for outputs in runs]

    def _run_checked(self, batch: Batch, handler: ObservedPass) -> dict[str, Tensor]:
        handler.not_finite = None
        outputs = self.run(batch, handler)
        floats = [y for y in outputs.values() if y.is_floating_point()]
        # Padding may hold NaN, as long as that never reaches an output.
        if handler.not_finite and not (floats and all((y < torch.inf).all() for y in floats)):
            raise QonnxError(f"On batch {batch[0]}, {handler.not_finite}")
        return outputs

    def mean_errors(self, batches: Iterable[Batch]) -> Iterator[dict[PlannedLayer, np.ndarray]]:
        for batch in batches:
            self.run(batch, exact := MeanPass(self.stored))
            self.run(batch, ours := MeanPass(self.stored, exact))
            found = ours.means.items()
            yield {layer: to_numpy(torch.stack(own).mean(0)).ravel() for layer, own in found if own}

    def measure_noise(self, least_share: float) -> dict[str, float]:
        batches = self.data.shown(self.few_samples(_RANKED_SAMPLES, 4), "Ranking layers")
        return noise_by_scope(self.stored, batches, self.run)

    def run(
        self, batch: Batch, handler: PartialPass, with_gradients: bool = False
    ) -> dict[str, Tensor]:
        """A model that draws noise draws the same in each run on one batch."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(batch[0])
            return self.data.run(self.model, batch, handler, with_gradients) or handler.outputs

    def in_sequence(
        self, layers: Collection[PlannedLayer]
    ) -> Iterator[tuple[PlannedLayer, int, Calls]]:
        is_learned = any(layer.rounding == "learned" for layer in layers)
        tapes = self._record(self.data.spread_sample, 1 + is_learned)
        replays, counts = [Replay(tape) for tape in tapes], [tape.layer_counts() for tape in tapes]
        order = [layer for layer in {k: 0 for each in counts for k in each} if layer in layers]
        blocks = None
        if is_learned:
            blocks = Blocks(self.stored, tapes, self._record(self.data.held_out, 1), order)
        for layer in self.data.shown(order, "Rounding weights"):
            replays = blocks.replays_for(layer) if blocks else replays
            # A layer that is called again has to be passed to get there, so that takes a new run.
            runs = (
                Replay(tape) if count[layer] > 1 else replay
                for tape, replay, count in zip(tapes, replays, counts, strict=True)
            )
            weights: list[tuple[Tensor, int]] = []
            yield layer, sum(count[layer] for count in counts), self._inputs(layer, runs, weights)
            if weights:
                self._stored.add(layer)
                self.stored.store_fitted(layer, *weights[0])
            if blocks:
                with in_eval_mode(self.model):
                    blocks.finish(layer)

    def _record(self, batches: Iterable[Batch], room: int) -> list[Tape]:
        tapes, memory = list[Tape](), 0
        for batch in batches:
            self.run(batch, recorder := Recorder(self.stored, self.model))
            for tape in recorder.tapes:
                memory += tape.memory()
                if tapes and (memory > room * _REPLAY_BYTES or len(tapes) == _MOST_TAPES):
                    return tapes
                tapes.append(tape)
        return tapes

    def _inputs(
        self, layer: PlannedLayer, runs: Iterable[Replay], weights: list[tuple[Tensor, int]]
    ) -> Iterator[tuple[LayerInput, LayerInput]]:
        """The first call leaves its smoothed weight in `weights`, with the axis of its outputs."""
        factors = state.get_factors(*self.stored.places[layer])
        try:
            for call, quantized, exact in (each for run in runs for each in run.calls_of(layer)):
                if not weights:
                    weights.append((exact.scaled_weight(factors).detach(), exact.axis))
                if not exact.x.numel() or exact.weight.shape != weights[0][0].shape:
                    continue
                with torch.no_grad():
                    x = quantized.scaled_input(factors)
                    pair = Quantizers().layer_input(call.module, call.steps, x)
                given = layer_input(exact, pair, weights[0][0])
                yield given, layer_input(exact, exact.scaled_input(factors), weights[0][0])
        except (RuntimeError, ValueError, IndexError) as error:
            raise QonnxError(
                f"GPTQ could not repeat the model's steps up to '{layer.scope}' ({brief(error)}). "
                'Pass rounding="nearest".'
            ) from error

    def warnings(self) -> Iterator[str]:
        """A warning for each concatenation whose range leaves one of its parts few levels."""
        for activation, spans in self._part_spans.items():
            low, high = activation.bounds.tolist()
            shares = {index: span / (high - low) for index, span in spans.items() if span}
            if shares and shares[index := min(shares, key=shares.__getitem__)] < _CRUSHED:
                module, name = self.stored.places[activation]
                place = ".".join(filter(None, (self.stored.paths[id(module)], name)))
                yield (
                    f"The concatenation '{place}' has one range for all its parts, which leaves "
                    f"part {index} only {round(shares[index] * activation.max_code) + 1} levels. "
                    "Scale the parts alike, or give the layers after it 16 activation bits."
                )


def _kept(y: Tensor) -> np.ndarray:
    return thinned(to_numpy(y) if y.is_floating_point() else y.cpu().numpy())
