"""What a quantized model holds beyond the float one. Checkpoints store all of this.

Each module gets a `Recipe` of plain data, and tensors for its own quantizers: a child module would
change the length of a `Sequential`. Whatever depends on data is a tensor, so that processes
share it, and a float, so that it outlives an average.
"""

from collections.abc import Iterable, Iterator
from typing import Final, NotRequired, TypedDict

from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import WeightRounding
from qonnx_torch._support.conventions import IS_ROOT as IS_ROOT
from qonnx_torch._support.torch_internals import unwrapped

FORMAT_VERSION = 4
RECIPE = "_qonnx_recipe"
# Set on the root too: the address of each quantizer, from before any module could be replaced.
_PLACED = "_qonnx_placed"
# Set on every module while quantization is switched off.
IS_OFF = "_qonnx_is_off"
PREFIX = "qonnx_"
# The tensors that an activation or a layer may have. docs/formats.md says what each holds.
ROLES = {
    "activations": ("range", "top", "equalization"),
    "layers": ("headroom", "smoothing", "bias", "scale", "offset"),
}

# A module's path, and the name of an entry of its recipe.
Address = tuple[str, str]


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
    # Entries with the same number are equalized together.
    channel_group: NotRequired[int]
    place_in_group: NotRequired[int]
    # The bounds beyond which its readers are flat, if there are any.
    live_range: NotRequired[list[float]]
    # The activation that is added to it before a ReLU.
    addend: NotRequired[list[str]]
    # The activation that it is computed from, if that has other factors, and the gate between.
    origin: NotRequired[list[str]]
    gate: NotRequired[list[str]]


# The keys of an `ActivationEntry` that hold the address of another.
LINKS: Final = ("addend", "origin", "gate")


class LayerEntry(TypedDict):
    # 0 if the model rounds the weight by itself.
    weight_bits: int
    # The largest code of a dynamic input, or 0.
    dynamic_top: int
    # The activations on its input and output, as a module's path and a name. A shared layer has
    # several. A number is the largest code of the user's PACT.
    sources: list[list[str] | int]
    results: list[list[str]]
    # Versions 1 and 2 lack the rest.
    group_size: NotRequired[int]
    rounding: NotRequired[WeightRounding]
    channel_group: NotRequired[int]
    # For an embedding, the head whose weight it shares.
    tied_to: NotRequired[list[str]]
    # Whether training has gone on from the rounding that GPTQ chose.
    is_trained: NotRequired[bool]
    # From version 4 on.
    is_blockwise: NotRequired[bool]
    needs_zero: NotRequired[bool]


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


def addresses(sides: Iterable[list[str] | int]) -> list[Address]:
    """Those among a layer's sources or results that are our activations, and not a PACT."""
    return [(side[0], side[1]) for side in sides if isinstance(side, list)]


def quantizer_addresses(model: nn.Module) -> list[Address]:
    return [
        (path, name)
        for path, _, recipe in recipes(model)
        for name in dict.fromkeys((*recipe["activations"], *recipe["layers"]))
    ]


def note_placed_quantizers(root: nn.Module) -> None:
    vars(root)[_PLACED] = quantizer_addresses(root)


def placed_quantizers(root: nn.Module) -> list[Address]:
    """A model that was pickled before version 3 knows only those that it has now."""
    return vars(root).get(_PLACED) or quantizer_addresses(root)


def is_root(module: nn.Module) -> bool:
    return IS_ROOT in vars(module)


def root_of(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module) or not is_root(root := unwrapped(model)):
        raise QonnxError(
            f"Expected a model from quantize or load_quantized, but got a {type(model).__name__} "
            "that is none."
        )
    return root


def get_tensor(module: nn.Module, name: str, role: str) -> Tensor | None:
    return getattr(module, f"{PREFIX}{name}_{role}", None)


def get_factors(module: nn.Module, name: str, role: str = "smoothing") -> Tensor | None:
    """None also if all are 1. On other devices it is cheaper to multiply than to look."""
    factors = get_tensor(module, name, role)
    return None if factors is None or (factors.is_cpu and (factors == 1).all()) else factors


def layer_entry(module: nn.Module, name: str) -> LayerEntry:
    return vars(module)[RECIPE]["layers"][name]


def get_range(module: nn.Module, name: str) -> Tensor:
    return getattr(module, f"{PREFIX}{name}_range")


def get_max_code(module: nn.Module, name: str) -> Tensor | int:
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


def remove_tensor(module: nn.Module, name: str, role: str) -> None:
    if get_tensor(module, name, role) is not None:
        delattr(module, f"{PREFIX}{name}_{role}")


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise QonnxError(
            f"The checkpoint has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade qonnx-toolchain."
        )
