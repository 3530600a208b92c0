"""The base of the handlers that look at a quantized model while it computes in float."""

from collections.abc import Iterable

from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import Quantizers
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._support.copying import describe_module

# A module's path, and the name of an entry of its recipe.
Address = tuple[str, str]


def addresses(sides: Iterable[list[str] | int]) -> list[Address]:
    """Those among a layer's sources or results that are our activations, and not a PACT."""
    return [(side[0], side[1]) for side in sides if isinstance(side, list)]


class FloatPass(Quantizers):
    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self._paths = {id(module): path for path, module in self.modules.items()}

    def is_off(self, module: nn.Module) -> bool:
        """`forward` may call another quantized model too."""
        return id(module) not in self._paths

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        return x

    def layer(
        self, module: nn.Module, steps: state.Steps, layer: state.LayerEntry, call: LayerCall
    ) -> Tensor:
        if "input" in steps:
            x = call.smoothed(state.get_tensor(module, steps["layer"], "smoothing"))[0]
            self.activation(module, steps["input"], x)
        elif layer["dynamic_top"] and not call.x.isfinite().all():
            raise self.not_finite(module, "takes")
        result = call.run(call.x, call.weight)
        self.saw_layer(self.address(module, steps["layer"]), layer, call, result)
        return result

    def saw_layer(
        self, address: Address, layer: state.LayerEntry, call: LayerCall, y: Tensor
    ) -> None:
        """Sees each call of a layer, and its result."""

    def address(self, module: nn.Module, name: str) -> Address:
        return self._paths[id(module)], name

    def activation_at(self, address: Address) -> state.ActivationEntry:
        return vars(self.modules[address[0]])[state.RECIPE]["activations"][address[1]]

    def range_at(self, address: Address) -> Tensor:
        return state.get_range(self.modules[address[0]], address[1])

    def tensor_at(self, address: Address, role: str) -> Tensor | None:
        return state.get_tensor(self.modules[address[0]], address[1], role)

    def top_at(self, address: Address) -> int:
        return int(state.get_top(self.modules[address[0]], address[1]))

    def not_finite(self, module: nn.Module, verb: str) -> QonnxError:
        return QonnxError(
            f"{describe_module(self._paths[id(module)], module)} {verb} NaN or infinity, so it has "
            "no range. Check that batch and the model's weights."
        )


def squared_error(trial: Tensor, exact: Tensor) -> float:
    """As a share of the variance."""
    spread = exact.float().var(correction=0).clamp(min=1e-30)
    return float((trial - exact).float().square().mean() / spread)
