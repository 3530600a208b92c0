"""Run a PyTorch model for the core's algorithms."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from qonnx_core.algorithms.calibration import Data, Observer, Runner
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.sqnr import Outputs
from qonnx_core.errors import QonnxError, brief
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer, Quantizer
from qonnx_torch._quantize.calibration.batches import Batch, Batches
from qonnx_torch._quantize.calibration.passes import (
    IsolatedPass,
    ObservedPass,
    PartialPass,
    layer_input,
)
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan, to_numpy
from qonnx_torch._quantize.calibration.tape import Recorder, Replay, Tape
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import Quantizers

# GPTQ takes no further batch once their tensors need this much, or once it has this many calls.
_REPLAY_BYTES, _MOST_TAPES = 1.5 * 2**30, 256
# Of a larger output, such as a language model's logits, only evenly spaced values are compared.
_MOST_COMPARED = 2**21
# A part of a concatenation with less than this share of its range has lost four bits.
_CRUSHED = 1 / 16


class ModelRunner(Runner):
    def __init__(self, model: nn.Module, batches: Batches) -> None:
        self._model, self.batches = model, batches
        self.stored = StoredPlan(model)
        self.plan, self.holds_out = self.stored.plan, batches.holds_out
        self._part_spans: dict[PlannedActivation, dict[int, float]] = {}

    def store(self) -> None:
        self.stored.store()

    def observe(self, observer: Observer, data: Data, label: str) -> None:
        if data is not Data.ALL and not observer.wanted:
            return
        self.stored.store()
        handler = ObservedPass(self.stored, observer)
        for batch in self.batches.chosen(data, label):
            handler.not_finite = None
            outputs = self.run(batch, handler).values()
            # Padding may hold NaN, as long as that never reaches an output.
            if handler.not_finite and not (outputs and all((y < torch.inf).all() for y in outputs)):
                raise QonnxError(f"On batch {batch[0]}, {handler.not_finite}")
        if data is Data.ALL:
            self._part_spans = handler.part_spans

    def outputs(self, active: Collection[Quantizer], whole_sample: bool = False) -> list[Outputs]:
        self.stored.store()
        is_whole = len(active) == len(self.stored.places)
        handler = (PartialPass if is_whole else IsolatedPass)(self.stored, active)
        return [
            {name: to_numpy(_thinned(y)).copy() for name, y in self.run(batch, handler).items()}
            for batch in (self.batches.sample if whole_sample else self.batches.for_measuring)
        ]

    def run(self, batch: Batch, handler: PartialPass) -> dict[str, Tensor]:
        """A model that draws noise draws the same in each run on one batch."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(batch[0])
            return self.batches.run(self._model, batch, handler) or handler.outputs

    def in_sequence(
        self, layers: Collection[PlannedLayer]
    ) -> Iterator[tuple[PlannedLayer, int, Iterable[tuple[LayerInput, LayerInput]]]]:
        if not layers:
            return
        self.stored.store()
        tapes = self._record()
        replays, counts = [Replay(tape) for tape in tapes], [tape.layer_counts() for tape in tapes]
        order = [layer for layer in {k: 0 for each in counts for k in each} if layer in layers]
        for layer in self.batches.shown(order, "Rounding weights"):
            # A layer that is called again has to be passed to get there, so that takes a new run.
            runs = (
                Replay(tape) if count[layer] > 1 else replay
                for tape, replay, count in zip(tapes, replays, counts, strict=True)
            )
            weights: list[tuple[Tensor, int]] = []
            yield layer, sum(count[layer] for count in counts), self._inputs(layer, runs, weights)
            if weights:
                self.stored.store_fitted(layer, *weights[0])

    def _record(self) -> list[Tape]:
        tapes, memory = list[Tape](), 0
        for batch in self.batches.for_fitting:
            self.run(batch, recorder := Recorder(self.stored, self._model))
            for tape in recorder.tapes:
                memory += tape.memory()
                if tapes and (memory > _REPLAY_BYTES or len(tapes) == _MOST_TAPES):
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

    def crushed_parts(self) -> Iterator[str]:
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


def _thinned(y: Tensor) -> Tensor:
    return y if y.numel() <= _MOST_COMPARED else y.flatten()[:: y.numel() // _MOST_COMPARED + 1 | 1]
