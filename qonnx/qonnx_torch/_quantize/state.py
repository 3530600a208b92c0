"""What a quantized model holds beyond the float one. Checkpoints store all of this.

Each module gets a `Recipe`, and buffers for its own quantizers: a child module would change the
length of a `Sequential`. Buffers are named by operator, in the order of the first forward pass.
"""

from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from qonnx_runtime import QonnxError

FORMAT_VERSION = 1
RECIPE = "_qonnx_recipe"
_VERSION_BUFFER = "qonnx_format"


class Steps(TypedDict, total=False):
    """The name of the quantizer for each part of one call that has one."""

    input: str
    weight: str
    output: str


Recipe = dict[str, Steps]


def recipe_of(module: nn.Module) -> Recipe | None:
    return vars(module).get(RECIPE)


def set_activation(module: nn.Module, name: str, bounds: Tensor, top: int) -> None:
    """`bounds` stay floats, so that averaging checkpoints or `.half()` leaves them valid."""
    module.register_buffer(f"qonnx_{name}_range", bounds)
    module.register_buffer(f"qonnx_{name}_top", torch.tensor(top, device=bounds.device))


def get_activation(module: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    return getattr(module, f"qonnx_{name}_range"), getattr(module, f"qonnx_{name}_top")


def set_weight_limits(module: nn.Module, name: str, limits: Tensor) -> None:
    """The largest code, and the largest sum of two codes of one sign."""
    module.register_buffer(f"qonnx_{name}_limits", limits)


def get_weight_limits(module: nn.Module, name: str) -> Tensor:
    return getattr(module, f"qonnx_{name}_limits")


def stamp_version(model: nn.Module, device: torch.device) -> None:
    model.register_buffer(_VERSION_BUFFER, torch.tensor(FORMAT_VERSION, device=device))
    model.register_load_state_dict_pre_hook(check_checkpoint)


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise QonnxError(
            f"The checkpoint has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade qonnx-toolchain."
        )


# Pickled models refer to this function by its module and name.
def check_checkpoint(model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    check_version(int(state.get(prefix + _VERSION_BUFFER, FORMAT_VERSION)))
