"""Move the outliers of a layer's input channels into its weight (Xiao et al., arXiv 2211.10438).

Transformers have a few channels that are far larger than the rest, and would take up the range.
"""

import torch
from torch import Tensor, nn

from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.float_pass import Address, FloatPass, squared_error
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.training.quantizers import quantize_activation, quantize_weight

# How much of a channel's size moves over.
_STRENGTHS = (0.25, 0.5, 0.75)
# Smoothing costs a pass over the input, so it has to lower the error to this share.
_WORTHWHILE = 0.8
# A channel that happens to be quiet in the sample may not be so later.
_QUIETEST = 0.5
_TRIAL_ROWS = 512


def smooth(model: nn.Module, batches: Batches) -> None:
    if any(name.endswith("_smoothing") for name, _ in model.named_buffers()):
        extremes = _Extremes(model)
        batches.run_sample("Smoothing", extremes)
        batches.run_first(_Choice(model, extremes.found))


class _Extremes(FloatPass):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.found: dict[Address, Tensor] = {}

    def saw_layer(
        self, address: Address, layer: state.LayerEntry, call: LayerCall, y: Tensor
    ) -> None:
        if self.tensor_at(address, "smoothing") is not None and call.x.numel():
            if not call.x.isfinite().all():
                raise self.not_finite(self.modules[address[0]], "takes")
            rows = torch.stack(call.by_channel(call.x).float().aminmax(dim=0))
            both = torch.cat([rows, self.found.get(address, 0 * rows)])
            self.found[address] = torch.stack(both.aminmax(dim=0))


class _Choice(FloatPass):
    def __init__(self, model: nn.Module, extremes: dict[Address, Tensor]) -> None:
        super().__init__(model)
        self._extremes = extremes

    def saw_layer(
        self, address: Address, layer: state.LayerEntry, call: LayerCall, y: Tensor
    ) -> None:
        stored, extremes = self.tensor_at(address, "smoothing"), self._extremes.pop(address, None)
        if stored is None or extremes is None:
            return
        top, source = layer["dynamic_top"], next(iter(layer["sources"]), None)
        if isinstance(source, list):
            top = 2 ** self.activation_at((source[0], source[1]))["bits"] - 1
        if call.weight.ndim == 2:
            rows = call.by_channel(call.x)
            call.x = rows[:: 1 + len(rows) // _TRIAL_ROWS]
        exact = call.run(call.x, call.weight)

        def error(factors: Tensor) -> float:
            bounds = torch.stack((extremes * factors).aminmax())
            x, weight = call.smoothed(factors)
            headroom = None if self.tensor_at(address, "headroom") is None else top
            weight = quantize_weight(weight, layer["weight_bits"], headroom, call.axis)
            return squared_error(call.run(quantize_activation(x, bounds, top), weight), exact)

        sizes = (
            _relative(extremes.abs().amax(0)),
            _relative(call.weight.float().abs().movedim(1 - call.axis, 0).flatten(1).amax(1)),
        )
        choices = [sizes[1] ** (1 - strength) / sizes[0] ** strength for strength in _STRENGTHS]
        errors = [error(factors) for factors in choices]
        is_worthwhile = min(errors) < _WORTHWHILE * error(torch.ones_like(choices[0]))
        stored.copy_(choices[errors.index(min(errors))] if is_worthwhile else torch.ones(()))


def _relative(sizes: Tensor) -> Tensor:
    typical = sizes[sizes > 0].median() if sizes.any() else 1
    return (sizes / typical).clamp(_QUIETEST, 2**12)
