"""Carry the recipe in the `state_dict`, and rebuild a quantized model from one."""

import json
import os
import zlib
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import MALFORMED, QonnxError, brief
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.checkpoints.pretrained import keep_names_when_saved, read_checkpoint
from qonnx_torch._quantize.checkpoints.validation import check_recipes
from qonnx_torch._quantize.wrapper import float_copy, wrap_method
from qonnx_torch._support.copying import Model
from qonnx_torch._support.example_inputs import check_inputs, remembered_inputs, restore_inputs

KEY = f"{state.PREFIX}recipe"
_LARGEST_RECIPE = 2**28


def load_quantized(
    model: Model, state_dict: Mapping[str, Tensor] | str | os.PathLike[str]
) -> Model:
    """A copy of the float `model`, as the quantized model that gave `state_dict` was.

    It needs no calibration data, and goes on training bit for bit. In place of the `state_dict`
    it takes the path of a safetensors file, or of a folder from `save_pretrained` or `Trainer`.
    """
    if isinstance(state_dict, str | os.PathLike):
        state_dict = read_checkpoint(Path(state_dict))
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
    try:
        with torch.inference_mode(False):
            for path, recipe in stored["modules"].items():
                module = qmodel.get_submodule(path)
                vars(module)[state.RECIPE].update(recipe, has_frozen_pact=False)
                for name in recipe["methods"]:
                    wrap_method(module, name)
                _match_tensors(qmodel, path, tensors)
            make_root(qmodel)
            restore_inputs(qmodel, stored["inputs"])
            qmodel.load_state_dict(_with_tied(qmodel, tensors))
    except (AttributeError, RuntimeError) as error:
        raise QonnxError(
            f"The checkpoint is not one of this {type(model).__name__} ({brief(error)}). Build the "
            "float model with the same arguments as when it was quantized."
        ) from error
    return qmodel


def _with_tied(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors files hold a tied weight under only one of its names."""
    own = dict(model.named_parameters(remove_duplicate=False))
    stored = {id(parameter): tensors[key] for key, parameter in own.items() if key in tensors}
    return {key: stored[id(p)] for key, p in own.items() if id(p) in stored} | tensors


def _match_tensors(
    root: nn.Module, path: str, tensors: Mapping[str, Tensor], prefix: str = ""
) -> None:
    """Give a module those tensors that the checkpoint has for its quantizers, and no others."""
    module, prefix = root.get_submodule(path), prefix + f"{path}.".lstrip(".")
    recipe = vars(module)[state.RECIPE]
    device = next((t.device for t in chain(module.parameters(), root.parameters())), None)
    roles = [(n, role) for kind, own in state.ROLES.items() for n in recipe[kind] for role in own]
    wanted = set()
    for name, role in roles:
        key = f"{state.PREFIX}{name}_{role}"
        if (stored := tensors.get(prefix + key)) is None and role != "range":
            continue
        wanted.add(key)
        own, shape = state.get_tensor(module, name, role), (2,) if stored is None else stored.shape
        if own is None or (own.shape != shape and role in ("scale", "equalization")):
            state.add_tensor(module, name, role, torch.zeros(shape, device=device))
    for key, _ in list(module.named_buffers(recurse=False)):
        if key.startswith(state.PREFIX) and key not in wanted:
            delattr(module, key)


def make_root(model: nn.Module) -> None:
    vars(model)[state.IS_ROOT] = True
    keep_names_when_saved(model)
    state.note_placed_quantizers(model)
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
    """Take the checkpoint's quantizers, and what `freeze` decided."""
    if (encoded := tensors.pop(prefix + KEY, None)) is None:
        return
    stored = _decode(encoded)
    modules = {
        path: (module, own, stored["modules"].get(path, state.empty_recipe()))
        for path, module, own in state.recipes(model)
    }
    # Those releases left more layers in float, such as transposed convolutions.
    may_lack = stored["version"] < 3 and any(_learned(other) for *_, other in modules.values())
    if not all(_can_take(own, other, may_lack) for _, own, other in modules.values()):
        raise QonnxError(
            "The checkpoint's quantizers are not this model's, so it was quantized with other "
            "options. Use load_quantized(float_model, state_dict)."
        )
    for path, (module, own, other) in modules.items():
        # With the same quantizers, the sites stay those of today's code, which may be reworded.
        if _names(own) != _names(other):
            own["sites"] = {key: other["sites"].get(key, {}) for key in own["sites"]}
        for name in _learned(own) - _learned(other):
            state.remove_tensor(module, name, "range")
        own["activations"], own["layers"] = other["activations"], other["layers"]
        with torch.inference_mode(False):
            _match_tensors(model, path, tensors, prefix)
        own["has_frozen_norm"] = other["has_frozen_norm"]
        if own["has_frozen_pact"] != other["has_frozen_pact"]:
            own["has_frozen_pact"] = other["has_frozen_pact"]
            module.requires_grad_(not own["has_frozen_pact"])
        for name, activation in own["activations"].items():
            if activation["is_learned"]:
                state.get_range(module, name).requires_grad_(not activation["is_frozen"])
    state.note_placed_quantizers(model)


def _can_take(own: state.Recipe, other: state.Recipe, may_lack_ranges: bool) -> bool:
    """Data and releases differ in where they put quantizers. An optimizer's parameters must not."""
    learned = _learned(own) & _learned(other) if may_lack_ranges else _learned(own)
    has_sites = all(key in own["sites"] for key, steps in other["sites"].items() if steps)
    return learned == _learned(other) and (has_sites or _names(own) == _names(other))


def _learned(recipe: state.Recipe) -> set[str]:
    return {name for name, entry in recipe["activations"].items() if entry["is_learned"]}


def _names(recipe: state.Recipe) -> tuple[set[str], set[str]]:
    return {*recipe["activations"]}, {*recipe["layers"]}


def _decode(encoded: Tensor) -> dict[str, Any]:
    try:
        packed = bytes(encoded.float().round().int().tolist())
        data = json.loads(zlib.decompressobj().decompress(packed, _LARGEST_RECIPE))
        state.check_version(data["version"])
        check_recipes(data["modules"])
        check_inputs(data["inputs"])
        return data
    except (*MALFORMED, RuntimeError, zlib.error) as error:
        raise QonnxError(
            f"The checkpoint's '{KEY}' is corrupt ({brief(error)}). Take that entry from another "
            "checkpoint of the same run: an average of checkpoints can spoil it."
        ) from error
