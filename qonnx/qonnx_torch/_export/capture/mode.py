"""Trace only what depends on the model's inputs, and compute the rest for real.

Quantized models branch on buffers and rewrite their state in `forward`, which `torch.export`
alone cannot follow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_core.errors import QonnxError
from qonnx_core.graph.names import Names
from qonnx_core.memory import return_free_memory
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import ActivationQuantizer, Quantizer, WeightQuantizer
from qonnx_torch._export.capture.aliases import Aliases
from qonnx_torch._export.capture.gradient_scaling import SizeArithmetic, symbolic_sqrt
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.provenance import History, Provenance
from qonnx_torch._export.frontends.known_grids import known_weight
from qonnx_torch._export.frontends.own_grids import GRID_OF
from qonnx_torch._export.frontends.registry import Frontends
from qonnx_torch._layers.functional import pact
from qonnx_torch._support.dispatcher import (
    awaits_subclass,
    is_wrapper,
    library_operator,
    python_kernel,
)
from qonnx_torch._support.module_scope import ModuleScope, current_line
from qonnx_torch._support.redispatch import redispatch_function
from qonnx_torch._support.stack import is_users
from qonnx_torch._support.torch_internals import (
    SET_GRAD_ENABLED,
    before_the_tracer,
    decomposition,
    is_in_place,
    is_traced,
    operator_name,
    outside_the_trace,
)
from qonnx_torch._support.trees import any_traced, map_tensors, tensors_in

Function = Callable[..., Any]

_as_subclass = Tensor.as_subclass
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class CaptureMode(TorchFunctionMode):
    def __init__(self, model: nn.Module, scope: ModuleScope, frontends: Frontends) -> None:
        super().__init__()
        self.quantizers: list[Quantizer] = []
        self.names = Names()
        # The model's name for each constant of the graph that has one, by address.
        self.constant_names: dict[int, str] = {}
        # Likewise how each was computed.
        self.histories: dict[int, History] = {}
        self._sizes = SizeArithmetic()
        self._is_tracing = False
        self._scope, self._frontends = scope, frontends
        self._state_names = {
            id(t): n for n, t in (*model.named_buffers(), *model.named_parameters())
        }
        self._provenance = Provenance(frontends.decompositions, self._state_names)
        self._aliases = Aliases()
        # Weak, so that a rounded weight is held once, as its snapshot.
        self._snapshots, self._weights = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        # Held so that their addresses are not used again.
        self._named: list[Tensor] = []

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            # A wrapper, such as a tuple of values and scales, first says what it means.
            return NotImplemented
        kwargs = kwargs or {}
        if self._is_tracing:
            return func(*args, **kwargs)
        if self._aliases:
            args, kwargs = map_tensors(self._aliases.current, (args, kwargs))
        if isinstance(func, FunctionType) and is_users(func.__code__.co_filename):
            # A library's own function that shows itself to modes. Its insides count.
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func in (Tensor.type_as, Tensor.to) and args[1:] and isinstance(args[1], Tensor):
            # Only the type of the second tensor counts, so a constant stays one.
            func, args, kwargs = Tensor.to, (args[0], args[1].dtype, *args[2:]), kwargs
        if func is SET_GRAD_ENABLED or not any_traced((args, kwargs)):
            return self._compute(func, args, kwargs)
        if awaits_subclass(types):
            # The subclass goes first, and the calls that it makes come back here.
            return NotImplemented
        if any(map(is_wrapper, tensors_in((args, kwargs)))):
            # The wrapper gets each operator of this call, and its own calls come back here.
            return func(*args, **kwargs)
        if plain := self._frontends.decompositions.get(operator_name(func)):
            with self:
                return plain(*args, **kwargs)
        if body := decomposition(func):
            with self:
                return redispatch_function(body, types, args, kwargs)
        if kernel := _kernel_to_trace(func, args, kwargs):
            with self:
                return kernel(*args, **kwargs)
        with self._tracing():
            return self._sizes.simplified(func, args, kwargs, self._trace(func, args, kwargs))

    def _dispatch(
        self, func: Function, trace: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Sees each operator on its way to the tracer.

        Compiled code, and code that switches such modes off, shows its calls only here.
        """
        # A new tensor stays traced, since it may be filled from the inputs later.
        if self._is_tracing or not any(isinstance(arg, Tensor) for arg in args):
            return trace(args, kwargs)
        args, kwargs = map_tensors(self._aliases.current, (args, kwargs))
        if not any_traced((args, kwargs)):
            return self._compute(func, args, kwargs)
        with self._tracing():
            return trace(*self._entered(func, args, kwargs))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Enter this mode, inside `torch.export`."""
        Tensor.as_subclass = lambda *a, **k: self._as_subclass(*a, **k)  # type: ignore[method-assign]
        try:
            with before_the_tracer(self._dispatch, self), symbolic_sqrt(), self:
                yield
        finally:
            del Tensor.as_subclass

    def _as_subclass(self, tensor: Tensor, cls: type[Tensor]) -> Any:
        """A traced tensor cannot change its class, so an empty one of that class stands for it."""
        tensor = self._aliases.current(tensor)
        if is_traced(tensor) and cls is Tensor:
            return tensor
        with outside_the_trace():
            if not is_traced(tensor):
                return _as_subclass(tensor, cls)
            self._aliases.replace(empty := _as_subclass(torch.empty(0), cls), tensor)
            return empty

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        before, self._is_tracing = self._is_tracing, True
        place = {"module": self._scope.path, "line": current_line()}
        try:
            with torch.fx.traceback.annotate(place):
                yield
        finally:
            self._is_tracing = before

    def _compute(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with outside_the_trace():
            result, name = func(*args, **kwargs), operator_name(func)
            read = self._frontends.weight_parameters.get(name)
            if func in GRID_OF and result.dtype == torch.float32:
                grid = self._grid(func, args)
                # Handing the weight itself to NumPy would end its sharing with the user's.
                codes = grid.codes(args[0].detach().clone().numpy())
                own = WeightQuantizer("", None, grid, codes, grid.levels(codes))
                self._weights[result] = own
            elif read and (weight := known_weight(read, args, kwargs, result)):
                self._weights[result] = weight
            elif args and isinstance(args[0], Tensor):
                view = Tensor.detach if func == _GET_DATA else func
                self._aliases.note_views(view, args, kwargs, result)
            if func == _SET_DATA:
                self._provenance.note_new_contents(*args)
            else:
                self._provenance.note(func, name, args, kwargs, result, is_in_place(func))
        return result

    def _trace(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func == _GET_DATA:
            func = Tensor.detach
        elif func == _SET_DATA:
            # The tensor gets new contents, and its aliases keep the old ones.
            self._aliases.replace(args[0], self._enter(args[1]))
            return None
        if func in GRID_OF:
            return self._activation_placeholder(func, args)
        args, kwargs = self._entered(func, args, kwargs)
        return func(*args, **kwargs)

    def _entered(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(out := kwargs.get("out"), Tensor):
            kwargs = {**kwargs, "out": self._writable(out)}
        elif is_in_place(func) and isinstance(args[0], Tensor):
            args = self._writable(args[0]), *args[1:]
        return map_tensors(self._enter, (args, kwargs))

    def _grid(self, func: Function, args: tuple[Any, ...]) -> Grid:
        try:
            return GRID_OF[func](*args)
        except ValueError as error:
            raise QonnxError(
                f"The quantizer of {self._scope.module} is broken: {error}. Load a "
                "checkpoint from before training diverged."
            ) from error

    def _activation_placeholder(self, func: Function, args: tuple[Any, ...]) -> Tensor:
        x = args[0]
        if x.dtype != torch.float32:
            raise QonnxError(
                f"The quantizer of {self._scope.module} gets {x.dtype}, but the file "
                "computes in float32. Export model.float(), with no cast or autocast inside."
            )
        if any_traced(args[1:]):
            raise QonnxError(
                f"The range of {self._scope.module} is set from the inputs, but the file "
                "needs a constant one. Freeze it before you export."
            )
        with outside_the_trace():
            grid = self._grid(func, args)
        path = self._scope.path
        name = (
            self.names.unique(path or "pact") if func is pact else self.names.unique(path, args[4])
        )
        return self._placeholder(x, ActivationQuantizer(name, None, grid, is_pact=func is pact))

    def _placeholder(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        self.quantizers.append(quantizer)
        return PLACEHOLDER(x, len(self.quantizers) - 1)

    def _enter(self, tensor: Tensor) -> Tensor:
        """What the graph holds for `tensor`: its contents now, safe from later writes."""
        if is_traced(tensor):
            return tensor
        base = self._aliases.base_of(tensor)
        if base is not tensor and base in self._weights and self._weights[base].grid.block:
            # Its values alone would not give the blocks away.
            return self._aliases.same_view(tensor, self._enter(base))
        weight = None
        with outside_the_trace():
            snapshot = self._snapshots.get(tensor)
            if snapshot is None or not _same(snapshot, tensor):
                snapshot = _as_subclass(tensor.detach(), Tensor).clone()
                self._snapshots[tensor] = snapshot
                self._named.append(snapshot)
                return_free_memory(snapshot.nbytes)
            if name := self._state_names.get(id(tensor)):
                self.constant_names[snapshot.data_ptr()] = name
            self.histories[snapshot.data_ptr()] = self._provenance.of(tensor)
            known = self._weights.get(tensor)
            if known is not None and np.array_equal(known.values, snapshot.numpy()):
                name = self.names.unique(self._scope.path, "weight")
                weight = self._weights[tensor] = replace(known, name=name, values=snapshot.numpy())
        return snapshot if weight is None else self._placeholder(snapshot, weight)

    def _writable(self, tensor: Tensor) -> Tensor:
        """Let a traced tensor stand in for a real one, and for its views, from here on."""
        if is_traced(tensor):
            return tensor
        base = self._aliases.base_of(tensor)
        self._aliases.replace(base, self._enter(base).clone())
        return self._aliases.current(tensor)


def _kernel_to_trace(func: Function, args: Any, kwargs: Any) -> Function | None:
    operator = library_operator(func, args, kwargs)
    return operator and python_kernel(operator)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)
