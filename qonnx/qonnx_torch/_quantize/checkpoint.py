"""Carry the recipe in the `state_dict`, and rebuild a quantized model from one."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError, brief
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.wrapper import float_copy, wrap_method
from qonnx_torch._support.copying import Model
from qonnx_torch._support.example_inputs import remembered_inputs, restore_inputs

KEY = f"{state.PREFIX}recipe"
_LARGEST_RECIPE = 2**28


def load_quantized(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """A copy of the float `model`, as the quantized model that gave `state_dict` was.

    It needs no calibration data, and goes on training bit for bit.
    """
    if not isinstance(state_dict, Mapping):
        raise QonnxError(f"Expected a state_dict, but got a {type(state_dict).__name__}.")
    keys = [key for key in state_dict if str(key).endswith(KEY)]
    if len(keys) != 1:
        raise QonnxError(
            f"Expected one '{KEY}' in the state_dict, as that of a model from quantize has, but "
            f"found {len(keys)}. For a float checkpoint, use load_state_dict and then quantize."
        )
    # DistributedDataParallel and the like add a prefix.
    prefix, qmodel = keys[0].removesuffix(KEY), float_copy(model)
    tensors = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    stored = _decode(tensors[KEY])
    device = next((tensor.device for tensor in qmodel.parameters()), None)
    try:
        with torch.inference_mode(False):
            for path, recipe in stored["modules"].items():
                _rebuild(
                    qmodel.get_submodule(path), recipe, tensors, f"{path}.".lstrip("."), device
                )
            make_root(qmodel)
            restore_inputs(qmodel, stored["inputs"])
            qmodel.load_state_dict(tensors)
    except (AttributeError, RuntimeError) as error:
        raise QonnxError(
            f"The checkpoint is not one of this {type(model).__name__} ({brief(error)}). Build the "
            "float model with the same arguments as when it was quantized."
        ) from error
    return qmodel


def _rebuild(
    module: nn.Module, stored: Any, tensors: Mapping[str, Tensor], prefix: str, device: Any
) -> None:
    recipe = vars(module)[state.RECIPE]
    recipe.update(stored, has_frozen_pact=False)
    for name in recipe["methods"]:
        wrap_method(module, name)
    device = next((tensor.device for tensor in module.parameters()), device)
    roles = [(n, role) for kind, own in state.ROLES.items() for n in recipe[kind] for role in own]
    for name, role in roles:
        tensor = tensors.get(f"{prefix}{state.PREFIX}{name}_{role}")
        if tensor is not None or role == "range":
            shape = 2 if tensor is None else tensor.shape
            state.add_tensor(module, name, role, torch.zeros(shape, device=device))


def make_root(model: nn.Module) -> None:
    vars(model)[state.IS_ROOT] = True
    model.register_state_dict_post_hook(save_recipe)
    model.register_load_state_dict_pre_hook(load_recipe)


# Pickled models refer to this function and the next by their module and name.
def save_recipe(model: nn.Module, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    modules = {p: recipe for p, _, recipe in state.recipes(model) if recipe != state.empty_recipe()}
    data = {"version": state.FORMAT_VERSION, "modules": modules, "inputs": remembered_inputs(model)}
    packed = zlib.compress(json.dumps(data).encode())
    # Bytes as floats outlive an average and a cast to 16 bits, and suit every file format.
    tensors[prefix + KEY] = torch.tensor(list(packed), dtype=torch.float32)


def load_recipe(model: nn.Module, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """Take the bit widths, and what `freeze` decided. The sites stay those of today's code."""
    if (encoded := tensors.pop(prefix + KEY, None)) is None:
        return
    stored = _decode(encoded)["modules"]
    modules = [(m, own, stored.get(p, state.empty_recipe())) for p, m, own in state.recipes(model)]
    if any(_outline(own) != _outline(other) for _, own, other in modules):
        raise QonnxError(
            "The checkpoint's quantizers are not this model's, so it was quantized with other "
            "options. Use load_quantized(float_model, state_dict)."
        )
    for module, own, other in modules:
        own["activations"], own["layers"] = other["activations"], other["layers"]
        own["has_frozen_norm"] = other["has_frozen_norm"]
        if own["has_frozen_pact"] != other["has_frozen_pact"]:
            own["has_frozen_pact"] = other["has_frozen_pact"]
            module.requires_grad_(not own["has_frozen_pact"])
        for name, activation in own["activations"].items():
            if activation["is_learned"]:
                state.get_range(module, name).requires_grad_(not activation["is_frozen"])


def _outline(recipe: state.Recipe) -> tuple[dict[str, bool], set[str]]:
    return {name: a["is_learned"] for name, a in recipe["activations"].items()}, {*recipe["layers"]}


def _decode(encoded: Tensor) -> dict[str, Any]:
    try:
        packed = bytes(encoded.float().round().int().tolist())
        data = json.loads(zlib.decompressobj().decompress(packed, _LARGEST_RECIPE))
        state.check_version(data["version"])
        return {"modules": dict(data["modules"]), "inputs": data["inputs"]}
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise QonnxError(
            f"The checkpoint's '{KEY}' is corrupt ({brief(error)}). If it is an average of "
            "checkpoints, take that entry from one of them."
        ) from error
