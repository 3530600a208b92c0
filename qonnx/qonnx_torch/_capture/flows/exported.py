"""Let a graph from `torch.export`, as pt2e makes it, behave like the module that it was."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from qonnx_torch._capture.torch_internals import argument_names

aten = torch.ops.aten

_TRAINING_FLAGS = {
    **dict.fromkeys((aten.batch_norm.default, aten._native_batch_norm_legit.default), "training"),
    **dict.fromkeys(
        (aten.dropout.default, aten.dropout_.default, aten.native_dropout.default), "train"
    ),
    **dict.fromkeys((aten.feature_dropout.default, aten.feature_dropout_.default), "train"),
}


def as_module(model: nn.Module | ExportedProgram) -> nn.Module:
    return model.module() if isinstance(model, ExportedProgram) else model


def switch_to_eval(model: nn.Module) -> None:
    """Such a graph has its mode written into its calls, and its `eval` raises."""
    for module in _graph_modules(model):
        for name in ("train", "eval"):
            vars(module).pop(name, None)
        for node in module.graph.nodes:
            if node.op == "call_function" and (flag := _TRAINING_FLAGS.get(node.target)):
                if flag in node.kwargs:
                    node.update_kwarg(flag, False)
                else:
                    node.update_arg(argument_names(node.target).index(flag), False)
        module.recompile()
    model.eval()


def announce_modules(model: nn.Module, announce: Callable[[str], None]) -> None:
    """Have the graph tell which of the original modules each call came from."""

    def announce_module(path: str) -> None:
        announce(path)

    if not isinstance(model, fx.GraphModule):
        return
    current = ""
    for node in list(model.graph.nodes):
        if node.op == "call_function" and (path := _origin(node)) != current:
            with model.graph.inserting_before(node):
                model.graph.call_function(announce_module, (current := path,))
    model.recompile()


def _origin(node: fx.Node) -> str:
    """A dequantize belongs to the layer that reads it, and a quantize to the one before it."""
    name = str(node.target)
    if "dequantize" in name and node.users:
        node = next(iter(node.users))
    elif "quantize" in name and node.all_input_nodes:
        node = node.all_input_nodes[0]
    stack: dict[str, Any] = node.meta.get("nn_module_stack") or {}
    return next((path for path, _ in reversed(stack.values())), "")


def _graph_modules(model: nn.Module) -> list[fx.GraphModule]:
    return [module for module in model.modules() if isinstance(module, fx.GraphModule)]
