"""Find how much noise each scope adds at the outputs, with one backward pass for all.

A rounding error e changes the outputs by about J e. For a random vector v, the square of v J e has
the size of that change as its mean, and one backward pass from v gives it for every error at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from qonnx_core.calibration.sqnr import (
    LEAST_PROBABILITY,
    Outputs,
    is_probability,
    noise_weights,
    squared_error,
)
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import Quantizer
from qonnx_torch._quantize.calibration.batches import Batch
from qonnx_torch._quantize.calibration.passes import IsolatedPass, PartialPass
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan, to_numpy
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.layer_call import LayerCall

# The model's outputs on a batch, with gradients if the last is True.
Run = Callable[[Batch, PartialPass, bool], Mapping[str, Tensor]]

# The random vectors for each batch.
_DRAWS = 2


def noise_by_scope(stored: StoredPlan, batches: Iterable[Batch], run: Run) -> dict[str, float]:
    scopes = stored.plan.noise_sources()
    totals = dict.fromkeys(scopes, 0.0)
    for batch in batches:
        try:
            noise = _by_gradients(stored, batch, run)
            found = {scope: sum(noise[each] for each in own) for scope, own in scopes.items()}
        except (QonnxError, RuntimeError):
            # The model switches gradients off, or has a step without one.
            exact = _arrays(run(batch, PartialPass(stored), False))
            found = {
                scope: squared_error(_arrays(run(batch, IsolatedPass(stored, own), False)), exact)
                for scope, own in scopes.items()
            }
        totals = {scope: total + found[scope] for scope, total in totals.items()}
    return totals


def _by_gradients(stored: StoredPlan, batch: Batch, run: Run) -> Mapping[Quantizer, float]:
    with torch.inference_mode(False), torch.enable_grad():
        outputs = _judged(run(batch, probed := _ProbedPass(stored), True))
        scores = [y for y in outputs.values() if y.requires_grad] or probed.last_result
        weights = [torch.from_numpy(noise_weights(to_numpy(y))).to(y.device) for y in scores]
        generator, noise = (
            torch.Generator().manual_seed(batch[0]),
            defaultdict[Quantizer, float](float),
        )
        for _ in range(_DRAWS):
            signs = [torch.randn(w.shape, generator=generator).sign().to(w.device) for w in weights]
            vectors = [(s * w).to(y.dtype) for s, w, y in zip(signs, weights, scores, strict=True)]
            probes = [probe for _, probe in probed.probes]
            gradients = torch.autograd.grad(scores, probes, vectors, True, materialize_grads=True)
            for (quantizer, _), gradient in zip(probed.probes, gradients, strict=True):
                noise[quantizer] += float(gradient.square().sum())
    return noise


class _ProbedPass(IsolatedPass):
    """Runs in float, but adds each rounding error times a zero, whose gradient is then v J e."""

    def __init__(self, stored: StoredPlan) -> None:
        super().__init__(stored, stored.plan.quantizers)
        self.probes: list[tuple[Quantizer, Tensor]] = []
        # For a model that gives only labels, the scores before them.
        self.last_result: list[Tensor] = []

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        with torch.no_grad():
            rounded = super().activation(module, name, x)
        if not torch.is_grad_enabled() and self.stored.activations[id(module), name].reader:
            return rounded
        return self._probed(self.stored.activations[id(module), name], x, rounded)

    def layer(self, module: nn.Module, steps: state.Steps, call: LayerCall) -> Tensor:
        """Its error includes that of an input that it has to itself."""
        with torch.no_grad():
            rounded = super().layer(module, steps, call)
        layer = self.stored.layers[id(module), steps["layer"]]
        result = self._probed(layer, call.run(call.x, call.weight), rounded)
        self.last_result = [result]
        return result

    def recurrent_weights(
        self, module: nn.Module, name: str, tensors: list[Tensor]
    ) -> list[Tensor]:
        with torch.no_grad():
            rounded = super().recurrent_weights(module, name, tensors)
        layer = self.stored.layers[id(module), name]
        return [self._probed(layer, *pair) for pair in zip(tensors, rounded, strict=True)]

    def _probed(self, quantizer: Quantizer, exact: Tensor, rounded: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            raise QonnxError("the model switches gradients off.")
        shape = (*exact.shape[:1], *[1] * (exact.ndim - 1))
        self.probes.append((quantizer, probe := exact.new_zeros(shape).requires_grad_()))
        return torch.addcmul(exact, probe, (rounded - exact.detach()).nan_to_num_(0, 0, 0))


def _judged(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: y.clamp(min=LEAST_PROBABILITY).log() if is_probability(to_numpy(y)) else y
        for name, y in outputs.items()
    }


def _arrays(outputs: Mapping[str, Tensor]) -> Outputs:
    return {name: to_numpy(y) for name, y in outputs.items()}
