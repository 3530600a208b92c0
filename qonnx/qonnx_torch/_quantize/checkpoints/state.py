"""What a quantized model holds beyond the float one. Checkpoints store all of this.

Each module gets a `Recipe` of plain data, and tensors for its own quantizers: a child module would
change the length of a `Sequential`. Whatever depends on data is a tensor, so that processes
share it, and a float, so that it outlives an average.
"""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._support.torch_internals import unwrapped

FORMAT_VERSION = 2
RECIPE = "_qonnx_recipe"
# Set on the module that `quantize` returned.
IS_ROOT = "_qonnx_is_root"
# Set on every module while quantization is switched off.
IS_OFF = "_qonnx_is_off"
PREFIX = "qonnx_"
# The tensors that an activation or a layer may have. "top" is the largest code of an activation
# that may give some up, and "headroom" that of the input of a layer that could saturate.
ROLES = {"activations": ("range", "top"), "layers": ("headroom", "smoothing", "bias")}


class Steps(TypedDict, total=False):
    """The name of the entry for each part of one call that is quantized."""

    input: str
    layer: str
    output: str


class ActivationEntry(TypedDict):
    bits: int
    is_learned: bool
    is_frozen: bool
    is_pinned: bool
    # Whether a later ReLU drops the negative values anyway.
    positive_only: bool
    # Version 1 lacks it.
    is_symmetric: NotRequired[bool]


class LayerEntry(TypedDict):
    # 0 if the model rounds the weight by itself.
    weight_bits: int
    # The largest code of a dynamic input, or 0.
    dynamic_top: int
    # The activations on its input and output, as a module's path and a name. A shared layer has
    # several. A number is the largest code of the user's PACT.
    sources: list[list[str] | int]
    results: list[list[str]]


class Recipe(TypedDict):
    sites: dict[str, Steps]
    activations: dict[str, ActivationEntry]
    layers: dict[str, LayerEntry]
    methods: list[str]
    # Whether its eval mode overwrites a layer's weight.
    writes_weights: bool
    has_frozen_norm: bool
    has_frozen_pact: bool


def empty_recipe() -> Recipe:
    return Recipe(
        sites={},
        activations={},
        layers={},
        methods=[],
        writes_weights=False,
        has_frozen_norm=False,
        has_frozen_pact=False,
    )


def recipe_of(module: nn.Module) -> Recipe | None:
    return vars(module).get(RECIPE)


def recipes(model: nn.Module) -> Iterator[tuple[str, nn.Module, Recipe]]:
    for path, module in model.named_modules():
        if (recipe := recipe_of(module)) is not None:
            yield path, module, recipe


def root_of(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module) or not vars(root := unwrapped(model)).get(IS_ROOT):
        raise QonnxError(
            f"Expected a model from quantize or load_quantized, but got a {type(model).__name__} "
            "that is none."
        )
    return root


def get_tensor(module: nn.Module, name: str, role: str) -> Tensor | None:
    return getattr(module, f"{PREFIX}{name}_{role}", None)


def get_range(module: nn.Module, name: str) -> Tensor:
    return getattr(module, f"{PREFIX}{name}_range")


def get_top(module: nn.Module, name: str) -> Tensor | int:
    if (top := get_tensor(module, name, "top")) is not None:
        return top.float().round()
    return 2 ** vars(module)[RECIPE]["activations"][name]["bits"] - 1


def is_symmetric(module: nn.Module, name: str) -> bool:
    return vars(module)[RECIPE]["activations"][name].get("is_symmetric", False)


def add_tensor(module: nn.Module, name: str, role: str, tensor: Tensor) -> None:
    key, recipe = f"{PREFIX}{name}_{role}", recipe_of(module)
    assert recipe is not None
    if role == "range" and (activation := recipe["activations"][name])["is_learned"]:
        module.register_parameter(key, nn.Parameter(tensor, not activation["is_frozen"]))
    else:
        module.register_buffer(key, tensor)


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise QonnxError(
            f"The checkpoint has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade qonnx-toolchain."
        )
