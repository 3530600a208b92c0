"""What it takes to compute on a GPU as on the CPU, and to bring a model back from there."""

import re
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_CPU = torch.device("cpu")
_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")


def beside(x: Tensor, number: Tensor | float) -> Tensor:
    """`number` as a tensor on the device of `x`.

    CUDA divides by a Python number through its reciprocal, which rounds otherwise than the file.
    `new_tensor` would make the host wait for the GPU.
    """
    return number if isinstance(number, Tensor) else x.new_full((), number)


def widened(x: Tensor) -> Tensor:
    """In float64. Apple's MPS has none, so there the result is on the CPU."""
    return (x.cpu() if x.device.type == "mps" else x).double()


def point_at_the_cpu(model: nn.Module) -> None:
    """Change each device that a model remembers, as `self.device` or in a traced graph."""
    for module in model.modules():
        # Settings are often kept in an object of their own, such as a Namespace.
        settings = [x for x in vars(module).values() if "device" in getattr(x, "__dict__", ())]
        for holder in (module, *(x for x in settings if not callable(x))):
            for name, value in list(vars(holder).items()):
                if "device" in name and isinstance(value, str) and _ACCELERATOR.fullmatch(value):
                    vars(holder)[name] = "cpu"
                elif _names_another_device(value):
                    vars(holder)[name] = _on_the_cpu(value)
        if isinstance(module, fx.GraphModule):
            _point_graph_at_the_cpu(module)


def _point_graph_at_the_cpu(module: fx.GraphModule) -> None:
    nodes = [node for node in module.graph.nodes if _names_another_device((node.args, node.kwargs))]
    for node in nodes:
        node.args, node.kwargs = _on_the_cpu((node.args, node.kwargs))
    if nodes:
        module.recompile()


def _names_another_device(value: Any) -> bool:
    return any(isinstance(leaf, torch.device) and leaf != _CPU for leaf in tree_leaves(value))


def _on_the_cpu(value: Any) -> Any:
    return tree_map_only(torch.device, lambda _: _CPU, value)
