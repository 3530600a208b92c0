"""Keep each layer right on x86 CPUs without VNNI, which add pairs of products in 16 bits.

The largest input code, times the sum of two weight codes, must fit. Either side can give way,
and a trial on real data decides how much each does.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.float_pass import (
    Address,
    FloatPass,
    addresses,
    squared_error,
)
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.training.quantizers import quantize_activation, quantize_weight

# All on the weights, half a bit each, and all on the input.
_TOPS = (255, 180, 127)

Bounds = Callable[[Address, int], Tensor]


def avoid_saturation(model: nn.Module, batches: Batches, bounds: Bounds) -> None:
    trial = _Trial(model, bounds)
    batches.run_first(trial)
    for address, errors in trial.errors.items():
        if (top := trial.tensor_at(address, "top")) is not None:
            top.fill_(_TOPS[int(errors.argmin())])
    for _, module, recipe in state.recipes(model):
        for name, layer in recipe["layers"].items():
            headroom = state.get_tensor(module, name, "headroom")
            tops = [source for source in layer["sources"] if isinstance(source, int)]
            tops += map(trial.top_at, addresses(layer["sources"]))
            if headroom is not None and tops:
                headroom.fill_(max(tops))


class _Trial(FloatPass):
    def __init__(self, model: nn.Module, bounds: Bounds) -> None:
        super().__init__(model)
        self._bounds = bounds
        self.errors: dict[Address, Tensor] = defaultdict(lambda: torch.zeros(len(_TOPS)))

    def saw_layer(
        self, address: Address, layer: state.LayerEntry, call: LayerCall, y: Tensor
    ) -> None:
        if self.tensor_at(address, "headroom") is None:
            return
        x, weight = call.smoothed(self.tensor_at(address, "smoothing"))
        for source in set(addresses(layer["sources"])):
            if self.tensor_at(source, "top") is None:
                continue
            symmetric = state.is_symmetric(self.modules[source[0]], source[1])
            for index, top in enumerate(_TOPS):
                rounded = quantize_activation(x, self._bounds(source, top), top, "", symmetric)
                trial = call.run(rounded, quantize_weight(weight, 8, top, call.axis))
                self.errors[source][index] += squared_error(trial, y)
