"""Let a graph from `torch.export`, as pt2e makes it, behave like the module that it was."""

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from qonnx_torch._export.frontends.converted.archives import Archive, is_converted_archive
from qonnx_torch._support.torch_internals import argument_names

aten = torch.ops.aten

_TRAINING_FLAGS = {
    **dict.fromkeys((aten.batch_norm.default, aten._native_batch_norm_legit.default), "training"),
    **dict.fromkeys(
        (aten.dropout.default, aten.dropout_.default, aten.native_dropout.default), "train"
    ),
    **dict.fromkeys((aten.feature_dropout.default, aten.feature_dropout_.default), "train"),
}


def as_module(model: nn.Module | ExportedProgram) -> nn.Module:
    if is_converted_archive(model):
        return Archive(model)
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


def _graph_modules(model: nn.Module) -> list[fx.GraphModule]:
    return [module for module in model.modules() if isinstance(module, fx.GraphModule)]
