"""Trace only what depends on the model's inputs, and compute the rest for real.

Quantized models branch on buffers and rewrite their state in `forward`, which `torch.export`
alone cannot follow.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_runtime import QonnxError
from qonnx_runtime._grid import Grid
from qonnx_torch._capture.own_grids import GRID_OF
from qonnx_torch._capture.quantizers import (
    MARK,
    ActivationQuantizer,
    Names,
    Quantizer,
    WeightQuantizer,
)
from qonnx_torch._capture.stand_ins import STAND_INS
from qonnx_torch._capture.torch_internals import SET_GRAD_ENABLED, is_traced, outside_the_trace
from qonnx_torch._capture.whereabouts import Whereabouts, current_line
from qonnx_torch._layers.functional import pact
from qonnx_torch._stack import is_users

Function = Callable[..., Any]

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
} | {"__setitem__"}
_ROUNDING = {"round", "floor", "ceil", "trunc", "sign", "floordiv", "floor_divide"}
_ROUNDING |= {function.__name__ for function in STAND_INS}


class CaptureMode(TorchFunctionMode):
    def __init__(self, model: nn.Module, whereabouts: Whereabouts) -> None:
        super().__init__()
        self.quantizers: list[Quantizer] = []
        self.names = Names()
        # The model's name for each constant of the graph that has one, by address.
        self.constant_names: dict[int, str] = {}
        # Likewise the user's line that rounded it, for each that was rounded on its way.
        self.rounded_constants: dict[int, str] = {}
        self._rounding_lines = WeakTensorKeyDictionary()
        self._whereabouts = whereabouts
        self._state_names = {
            id(t): n for n, t in (*model.named_buffers(), *model.named_parameters())
        }
        # These are keyed by id, and hold their tensor so that the id is not used again.
        self._snapshots: dict[int, tuple[Tensor, Tensor]] = {}
        self._rounded: dict[int, tuple[Tensor, Tensor, Grid]] = {}
        self._views: dict[int, tuple[Tensor, Callable[[Tensor], Tensor], Tensor]] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._stand_ins:
            args, kwargs = _map_tensors(self._current, (args, kwargs))
        if isinstance(func, FunctionType) and is_users(func.__code__.co_filename):
            # A library's own function that shows itself to modes. Its insides count.
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func is SET_GRAD_ENABLED or not _any_traced((args, kwargs)):
            return self._compute(func, args, kwargs)
        place = {"module": self._whereabouts.path, "line": current_line()}
        with torch.fx.traceback.annotate(place):
            return self._trace(func, args, kwargs)

    def _compute(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with outside_the_trace():
            result = func(*args, **kwargs)
            if func in GRID_OF and result.dtype == torch.float32:
                grid = self._grid(func, args)
                self._rounded[id(result)] = result, args[0].clone(), grid
            elif args and isinstance(args[0], Tensor):
                self._note_views(func, args, kwargs, result)
            self._note_rounding(func, args, args[0] if func == _SET_DATA else result)
        return result

    def _note_rounding(self, func: Function, args: tuple[Any, ...], result: Any) -> None:
        if not isinstance(result, Tensor):
            return
        # A rounded scale does not make a rounded weight.
        alike = [a for a in args if isinstance(a, Tensor) and a.numel() == result.numel()]
        line = next((self._rounding_lines[a] for a in alike if a in self._rounding_lines), None)
        if line is None and alike and getattr(func, "__name__", "").strip("_") in _ROUNDING:
            line = current_line()
        if line is not None:
            self._rounding_lines[result] = line

    def _trace(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in STAND_INS:
            with self:
                return STAND_INS[func](*args, **kwargs)
        if func == _GET_DATA:
            func = Tensor.detach
        elif func == _SET_DATA:
            # The tensor gets new contents, and its aliases keep the old ones.
            self._stand_ins[id(args[0])] = args[0], self._enter(args[1])
            return None
        if func in GRID_OF:
            return self._mark_activation(func, args)
        if isinstance(out := kwargs.get("out"), Tensor):
            kwargs = {**kwargs, "out": self._writable(out)}
        elif _is_in_place(func) and isinstance(args[0], Tensor):
            args = self._writable(args[0]), *args[1:]
        args, kwargs = _map_tensors(self._enter, (args, kwargs))
        return func(*args, **kwargs)

    def _grid(self, func: Function, args: tuple[Any, ...]) -> Grid:
        try:
            return GRID_OF[func](*args)
        except ValueError as error:
            raise QonnxError(
                f"The quantizer of {self._whereabouts.module} is broken: {error}. Load a "
                "checkpoint from before training diverged."
            ) from error

    def _mark_activation(self, func: Function, args: tuple[Any, ...]) -> Tensor:
        x = args[0]
        if x.dtype != torch.float32:
            raise QonnxError(
                f"The quantizer of {self._whereabouts.module} gets {x.dtype}, but the file "
                "computes in float32. Export model.float(), with float32 inputs."
            )
        if _any_traced(args[1:]):
            raise QonnxError(
                f"The range of {self._whereabouts.module} is set from the inputs, but the file "
                "needs a constant one. Freeze it before you export."
            )
        with outside_the_trace():
            grid = self._grid(func, args)
        path = self._whereabouts.path
        name = (
            self.names.unique(path or "pact") if func is pact else self.names.unique(path, args[4])
        )
        return self._mark(x, ActivationQuantizer(name, None, grid, is_pact=func is pact))

    def _mark(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        self.quantizers.append(quantizer)
        return MARK(x, len(self.quantizers) - 1)

    def _enter(self, tensor: Tensor) -> Tensor:
        """What the graph holds for `tensor`: its contents now, safe from later writes."""
        if is_traced(tensor):
            return tensor
        weight = None
        with outside_the_trace():
            snapshot = self._snapshots.get(id(tensor), (None, None))[1]
            if snapshot is None or not _same(snapshot, tensor):
                snapshot = tensor.detach().clone()
                self._snapshots[id(tensor)] = tensor, snapshot
            if name := self._state_names.get(id(tensor)):
                self.constant_names[snapshot.data_ptr()] = name
            if tensor in self._rounding_lines:
                self.rounded_constants[snapshot.data_ptr()] = self._rounding_lines[tensor]
            if id(tensor) in self._rounded:
                _, unrounded, grid = self._rounded[id(tensor)]
                codes = grid.codes(unrounded.numpy())
                if (grid.levels(codes) == snapshot.numpy()).all():
                    name = self.names.unique(self._whereabouts.path, "weight")
                    weight = WeightQuantizer(name, None, grid, codes, snapshot.numpy())
        return snapshot if weight is None else self._mark(snapshot, weight)

    def _note_views(
        self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        base, several = args[0], isinstance(result, tuple | list)
        func = Tensor.detach if func == _GET_DATA else func
        for index, view in enumerate(result if several else [result]):
            if isinstance(view, Tensor) and view is not base and _shares_memory(view, base):

                def again(new: Tensor, index: int = index) -> Tensor:
                    views = func(new, *args[1:], **kwargs)
                    return views[index] if several else views

                self._views[id(view)] = view, again, base

    def _writable(self, tensor: Tensor) -> Tensor:
        """Let a traced tensor stand in for a real one, and for its views, from here on."""
        if is_traced(tensor):
            return tensor
        base = tensor
        while id(base) in self._views:
            base = self._views[id(base)][2]
        self._stand_ins[id(base)] = base, self._enter(base).clone()
        return self._current(tensor)

    def _current(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        if id(tensor) in self._views:
            _, again, base = self._views[id(tensor)]
            if (current := self._current(base)) is not base:
                return again(current)
        return tensor


def _is_in_place(func: Function) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or b.layout != torch.strided or not a.numel():
        return False
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _any_traced(tree: Any) -> bool:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    elif isinstance(tree, dict):
        tree = list(tree.values())
    return any(map(_any_traced, tree)) if isinstance(tree, tuple | list) else is_traced(tree)


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _map_tensors(function, item) for key, item in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(_map_tensors(function, item) for item in tree)
    return tree
