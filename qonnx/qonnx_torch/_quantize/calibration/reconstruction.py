"""Learned rounding: tune a block's codes and ranges by gradients, towards its results in float.

That is the reconstruction of BRECQ (Li et al., arXiv 2102.05426). It starts from GPTQ's codes, and
so needs hundreds of straight-through steps where soft rounding from the nearest takes thousands.
"""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qonnx_core.errors import QonnxError, brief
from qonnx_core.placement.plan import PlannedLayer
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan, to_numpy
from qonnx_torch._quantize.calibration.tape import Replay, Tape
from qonnx_torch._quantize.checkpoints import state

# Runs the block on one batch, and gives each result beside that in float.
Trial = Callable[[], list[tuple[Tensor, Tensor]]]

_STEPS = 300
# Adam's first rate: in steps of a weight's grid, and as a share of a range.
_RATE = 0.01


class Blocks:
    """GPTQ takes a block's layers, and it is tuned before the next block sees its results."""

    def __init__(
        self,
        stored: StoredPlan,
        fitted: list[Tape],
        held_out: list[Tape],
        order: list[PlannedLayer],
    ) -> None:
        self._stored, self._fitted = stored, len(fitted)
        # These wait at the start of the block whose turn it is. GPTQ runs on with copies.
        self._runs = [(Replay(tape), tape.blocks()) for tape in (*fitted, *held_out)]
        self._copies: list[Replay] = []
        # A layer that is called again would be tuned for one of its calls alone.
        again = {k for tape in fitted for k, count in tape.layer_counts().items() if count > 1}
        blocks = [x for x in self._runs[0][1] if again.isdisjoint(x)] if fitted else []
        rounded = ((block, [layer for layer in order if layer in block]) for block in blocks)
        self._ends = [(own[0], own[-1], block) for block, own in rounded if own]

    def replays_for(self, layer: PlannedLayer) -> list[Replay]:
        for block in (block for first, _, block in self._ends if first is layer):
            self._copies = []
            for replay, spans in self._runs:
                replay.run_to(spans[block].start if block in spans else 0)
        self._copies = self._copies or [replay.copy() for replay, _ in self._runs[: self._fitted]]
        return self._copies

    def finish(self, layer: PlannedLayer) -> None:
        """Call it once GPTQ has rounded the layer."""
        for block in (block for _, last, block in self._ends if last is layer):
            self._copies = []
            trials, checks = (
                [replay.trial(spans[block].stop) for replay, spans in runs if block in spans]
                for runs in (self._runs[: self._fitted], self._runs[self._fitted :])
            )
            try:
                _reconstruct(self._stored, block, trials, checks)
            except RuntimeError as error:
                raise QonnxError(
                    f"The block of '{layer.scope}' gives no gradients ({brief(error)}). "
                    'Pass rounding="gptq".'
                ) from error


def _reconstruct(
    stored: StoredPlan,
    layers: Sequence[PlannedLayer],
    trials: Sequence[Trial],
    checks: Sequence[Trial],
) -> None:
    """A change is kept only if the block then errs less on `checks`, which fit nothing."""
    ranges = {
        x: state.get_range(*stored.places[x])
        for layer in layers
        for x in layer.planned_sources
        if x.bits < 8 and not x.is_pinned
    }
    offsets = [
        offset
        for layer in layers
        if layer.weight_bits < 8
        and (offset := state.get_tensor(*stored.places[layer], "offset")) is not None
    ]
    rates = {bounds: _RATE * float(abs(x.bounds).max()) for x, bounds in ranges.items()}
    if not (rates := rates | dict.fromkeys(offsets, _RATE)):
        return
    before, error = [x.detach().clone() for x in rates], _error(checks or trials)
    _descend(rates, trials)
    # Straight-through steps can also undo what GPTQ found.
    if not _error(checks or trials) < error:
        for tensor, old in zip(rates, before, strict=True):
            tensor.detach().copy_(old)
    for activation, bounds in ranges.items():
        activation.bounds = to_numpy(bounds).copy()


@torch.enable_grad()
def _descend(rates: dict[Tensor, float], trials: Sequence[Trial]) -> None:
    tensors = list(rates)
    were_learned, chance = [x.requires_grad for x in tensors], random.Random(0)
    groups = [{"params": [x.requires_grad_()], "lr": r} for x, r in rates.items()]
    # A single weight's gradient is far below Adam's usual epsilon.
    optimizer = torch.optim.Adam(groups, eps=1e-14)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for _ in range(_STEPS):
        # Code that was written for inference may overwrite what a gradient needs.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            loss = _loss(chance.choice(trials))
        if loss.requires_grad and loss.isfinite():
            loss.backward(inputs=tensors)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for tensor, was_learned in zip(tensors, were_learned, strict=True):
        tensor.requires_grad_(was_learned)


@torch.no_grad()
def _error(trials: Sequence[Trial]) -> float:
    return sum(float(_loss(trial)) for trial in trials)


def _loss(trial: Trial) -> Tensor:
    """Relative to the results' own size. A masked score is infinite in both, and does not count."""
    total = torch.zeros(())
    for ours, exact in trial():
        errors, sizes = (
            x.float().nan_to_num(0, 0, 0).square().sum() for x in (ours - exact, exact)
        )
        total = total + errors / sizes.clamp(min=1e-30)
    return total
