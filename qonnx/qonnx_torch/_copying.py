"""Work on a copy, so that the user's model stays as it is whatever happens."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_runtime import QonnxError
from qonnx_runtime._errors import brief

Model = TypeVar("Model", bound=nn.Module)


def private_copy(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise QonnxError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QonnxError(
                f"{describe_module(path, module)} is TorchScript, whose calls cannot be seen from "
                "Python. Pass the module as it was before torch.jit.script or torch.jit.trace."
            )
    # deepcopy refuses tensors that hang on a graph, such as a cached activation.
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in tree_leaves(vars(module))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        with torch.inference_mode(False):
            twin = copy.deepcopy(model, memo)
            _restore_hooks(model, twin, memo)
            return twin
    except Exception as error:
        raise QonnxError(
            f"The model cannot be copied ({brief(error)}). Remove the attribute that "
            "copy.deepcopy refuses, such as an open file or a lock, and try again."
        ) from error


def moved_to_cpu(model: Model) -> Model:
    """`Module.cpu` leaves tensors behind that are plain attributes, such as cached anchors."""
    for module in model.cpu().modules():
        for name, value in vars(module).items():
            if any(isinstance(x, torch.Tensor) and not x.is_cpu for x in tree_leaves(value)):
                vars(module)[name] = tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
    return model


def _restore_hooks(model: nn.Module, twin: nn.Module, memo: dict[int, Any]) -> None:
    """Converted convolutions and graph modules copy themselves without their hooks."""
    copies = dict(twin.named_modules())
    for path, module in model.named_modules():
        other = copies.get(path, module)
        hooks = [name for name in vars(module) if name.startswith("_forward_") and "hooks" in name]
        if any(getattr(module, name) and not getattr(other, name, None) for name in hooks):
            # The hooks may read the attributes that were dropped along with them.
            for name in {*hooks, *vars(module).keys() - vars(other).keys()}:
                vars(other)[name] = copy.deepcopy(vars(module)[name], memo)


def describe_module(path: str, module: nn.Module) -> str:
    return f"'{path}' ({type(module).__name__})" if path else type(module).__name__
