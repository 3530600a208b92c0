"""Work on a copy, so that the user's model stays as it is whatever happens."""

import copy
import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats import external_data
from qonnx_torch._support.torch_internals import copy_on_write

Model = TypeVar("Model", bound=nn.Module)
_LEAST_BORROWED = 2**20


def private_copy(model: Model, copies: dict[int, Any] | None = None) -> Model:
    """`copies` holds, by the id of the original, those that exist already."""
    if not isinstance(model, nn.Module):
        raise QonnxError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QonnxError(
                f"{describe_module(path, module)} is TorchScript, whose calls cannot be seen from "
                "Python. Pass the module as it was before torch.jit.script or torch.jit.trace."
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
            clone = copy.deepcopy(model, memo)
            _restore_hooks(model, clone, memo)
            return clone
    except Exception as error:
        raise QonnxError(
            f"The model cannot be copied ({brief(error)}). Remove the attribute that "
            "copy.deepcopy refuses, such as an open file or a lock, and try again."
        ) from error


@contextmanager
def borrowed_weights(model: object) -> Iterator[dict[int, Any]]:
    """Copies of the large weights for `private_copy`, which take no memory unless written to.

    Drop them, and whatever holds them, before the block ends.
    """
    weights = [
        weight
        for weight in (model.parameters() if isinstance(model, nn.Module) else ())
        if type(weight) is nn.Parameter and weight.is_cpu and weight.layout == torch.strided
        if weight.nbytes >= _LEAST_BORROWED and not vars(weight) and not weight.is_inference()
        # Otherwise NumPy, a file or another process may see the same memory.
        if weight.untyped_storage().resizable() and not weight.is_shared()
        if weight.untyped_storage().nbytes() == weight.nbytes
    ]
    owners = Counter(id(t.untyped_storage()) for t in _dense_tensors(model))
    weights = [weight for weight in weights if owners[id(weight.untyped_storage())] == 1]
    if sum(weight.nbytes for weight in weights) < external_data.LARGE:
        weights = []  # Copying them is quicker than collecting the garbage afterwards.
    copies = {id(w): nn.Parameter(copy_on_write(w.detach()), w.requires_grad) for w in weights}
    try:
        yield copies
    finally:
        copies.clear()
        if weights:
            gc.collect()
        for weight in weights:
            # Makes the memory plainly the user's again.
            weight.data_ptr()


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
