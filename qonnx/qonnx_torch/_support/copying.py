"""Work on a copy, so that the user's model stays as it is whatever happens."""

import copy
import gc
import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType, NoneType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats import external_data
from qonnx_torch._support.dispatcher import is_wrapper
from qonnx_torch._support.torch_internals import copy_on_write, has_packed_weights

Model = TypeVar("Model", bound=nn.Module)
_LEAST_BORROWED = 2**20
_COPIED_WHOLE = (NoneType, int, float, str, bytes, type, FunctionType)


def private_copy(model: Model, copies: dict[int, Any] | None = None) -> Model:
    """`copies` holds, by the id of the original, those that exist already."""
    if not isinstance(model, nn.Module):
        raise QonnxError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QonnxError(
                f"{describe_module(path, module)} is TorchScript, whose calls cannot be seen from "
                "Python. Pass the module as it was before torch.jit.script or torch.jit.trace. "
                + _remedy_for_archive(module)
            )
    # deepcopy refuses tensors that hang on a graph, such as a cached activation.
    memo = (copies or {}) | {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in tree_leaves(vars(module))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        with torch.inference_mode(False):
            try:
                return _copy(model, dict(memo))
            except (TypeError, RuntimeError, ValueError, pickle.PicklingError):
                return _copy(model, memo | _resources(model))
    except Exception as error:
        raise QonnxError(
            f"The model cannot be copied ({brief(error)}). Remove the attribute that "
            "copy.deepcopy refuses, and try again."
        ) from error


def _remedy_for_archive(module: nn.Module) -> str:
    if has_packed_weights(module):
        return "A converted archive can be exported by itself, outside any other module."
    if not module.state_dict():
        return "Its state_dict() is empty, as after freezing, so load the original checkpoint."
    return "For an archive, build it from its Python class, and load the archive's state_dict()."


def _copy(model: Model, memo: dict[int, Any]) -> Model:
    clone = copy.deepcopy(model, memo)
    _restore_hooks(model, clone, memo)
    return clone


def _resources(model: nn.Module) -> dict[int, Any]:
    """By id, what the model holds that has no copy: a Python module, a lock, an open file.

    The copy shares those with the model, as it does the codes inside a library's quantized tensor.
    """
    shared: dict[int, Any] = {}
    # Also keeps temporary objects alive, so that their ids are not used again.
    seen: dict[int, Any] = {}
    pending: list[Any] = [model]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, _COPIED_WHOLE):
            continue
        seen[id(value)] = value
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += value
        elif isinstance(value, torch.Tensor) and is_wrapper(value):
            alias = value.detach()
            is_parameter = isinstance(value, nn.Parameter)
            shared[id(value)] = nn.Parameter(alias, value.requires_grad) if is_parameter else alias
        elif isinstance(value, nn.Module | torch.Tensor):
            pending.append(vars(value))
        elif isinstance(value, ModuleType):
            shared[id(value)] = value
        elif not hasattr(type(value), "__deepcopy__"):
            try:
                # What deepcopy would go on to copy: the arguments, the state and any items.
                parts = value.__reduce_ex__(4)[1:]
                pending += [list(part) if isinstance(part, Iterator) else part for part in parts]
            except Exception:
                shared[id(value)] = value
    return shared


@contextmanager
def borrowed_weights(model: object) -> Iterator[dict[int, Any]]:
    """Copies of the large weights for `private_copy`, which take no memory unless written to.

    Drop them, and whatever holds them, before the block ends.
    """
    weights = [
        weight
        for weight in _dense_tensors(model)
        if weight.is_cpu and weight.is_leaf
        if weight.nbytes >= _LEAST_BORROWED and not vars(weight) and not weight.is_inference()
        # Otherwise NumPy, a file or another process may see the same memory.
        if weight.untyped_storage().resizable() and not weight.is_shared()
        if weight.untyped_storage().nbytes() == weight.nbytes
    ]
    owners = Counter(id(t.untyped_storage()) for t in _dense_tensors(model))
    weights = [weight for weight in weights if owners[id(weight.untyped_storage())] == 1]
    if sum(weight.nbytes for weight in weights) < external_data.LARGE:
        weights = []  # Copying them is quicker than collecting the garbage afterwards.
    copies = {id(weight): _borrowed(weight) for weight in weights}
    try:
        yield copies
    finally:
        copies.clear()
        if weights:
            gc.collect()
        for weight in weights:
            # Makes the memory plainly the user's again.
            weight.data_ptr()


def _borrowed(weight: torch.Tensor) -> torch.Tensor:
    clone = copy_on_write(weight.detach())
    is_parameter = isinstance(weight, nn.Parameter)
    return (nn.Parameter(clone, False) if is_parameter else clone).requires_grad_(
        weight.requires_grad
    )


def _dense_tensors(model: object) -> list[torch.Tensor]:
    tensors = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else ()
    return [
        t for t in tensors if type(t) in (nn.Parameter, torch.Tensor) and t.layout == torch.strided
    ]


def moved_to_cpu(model: Model) -> Model:
    """`Module.cpu` leaves tensors behind that are plain attributes, such as cached anchors."""
    for module in model.cpu().modules():
        for name, value in vars(module).items():
            if any(isinstance(x, torch.Tensor) and not x.is_cpu for x in tree_leaves(value)):
                vars(module)[name] = tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
    return model


def _restore_hooks(model: nn.Module, clone: nn.Module, memo: dict[int, Any]) -> None:
    """Converted convolutions and graph modules copy themselves without their hooks."""
    copies = dict(clone.named_modules())
    for path, module in model.named_modules():
        other = copies.get(path, module)
        hooks = [name for name in vars(module) if name.startswith("_forward_") and "hooks" in name]
        if any(getattr(module, name) and not getattr(other, name, None) for name in hooks):
            # The hooks may read the attributes that were dropped along with them.
            for name in {*hooks, *vars(module).keys() - vars(other).keys()}:
                vars(other)[name] = copy.deepcopy(vars(module)[name], memo)


def describe_module(path: str, module: nn.Module) -> str:
    return f"'{path}' ({type(module).__name__})" if path else type(module).__name__
