"""Know which module is running, and which line of the user's."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import fx, nn

from qonnx_torch._support.copying import describe_module
from qonnx_torch._support.stack import frames_below, is_users


class ModuleScope:
    """After an exception, it still tells the module that raised."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._paths = [""]
        announce_modules(model, self._move_to)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._paths = [""]
        with ExitStack() as hooks:
            for path, module in self._modules.items():
                # First in and last out, so that the user's own hooks count as the module's.
                enter = module.register_forward_pre_hook(self._entering(path), prepend=True)
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _entering(self, path: str) -> Any:
        return lambda *_: self._paths.append(path)

    def _leave(self, *_: Any) -> None:
        self._paths.pop()

    def _move_to(self, path: str) -> None:
        self._paths[-1] = path

    @property
    def path(self) -> str:
        return self._paths[-1]

    @property
    def module(self) -> str:
        module = self._modules.get(self.path)
        return f"'{self.path}'" if module is None else describe_module(self.path, module)


def current_line() -> str:
    """The innermost line of the user's within the model's call, or "" if there is none."""
    for frame in frames_below(sys._getframe()):
        if frame.f_code.co_qualname == "Inputs.call":
            break
        if is_users(frame.f_code.co_filename):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return ""


def raising_line(error: BaseException) -> str:
    """`, at file:line (code)` for the user's line that led to `error`, or ""."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users(frame.filename):
            return f", at {frame.filename}:{frame.lineno} ({frame.line})"
    return ""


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
