"""Take from each layer's bias the mean error that the rounding of its weight adds to a channel.

Each layer is measured on float inputs. To correct for the layers before it too can diverge, as it
does on ResNet-50.
"""

from collections import Counter

from torch import Tensor, nn

from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.float_pass import Address, FloatPass
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.training.quantizers import quantize_weight


def correct_biases(model: nn.Module, batches: Batches) -> None:
    names = (name.rpartition(".")[2] for name, _ in model.named_buffers())
    if any(name.startswith(state.PREFIX) and name.endswith("_bias") for name in names):
        batches.run_sample("Correcting biases", _Corrector(model))


class _Corrector(FloatPass):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._rows = Counter[Address]()

    def saw_layer(
        self, address: Address, layer: state.LayerEntry, call: LayerCall, y: Tensor
    ) -> None:
        if (bias := self.tensor_at(address, "bias")) is None or not y.numel():
            return
        x, weight = call.smoothed(self.tensor_at(address, "smoothing"))
        headroom = self.tensor_at(address, "headroom")
        weight = quantize_weight(weight, layer["weight_bits"], headroom, call.axis)
        errors = call.by_channel(y - call.run(x, weight)).float()
        self._rows[address] += len(errors)
        bias.lerp_(errors.mean(0).to(bias.dtype), len(errors) / self._rows[address])
