"""Remember how each real tensor was computed: where it was rounded, and from what."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_torch._support.module_scope import current_line
from qonnx_torch._support.trees import map_tensors, tensors_in

_ROUNDING = {"round", "floor", "ceil", "trunc", "sign", "floordiv", "floor_divide"}
_JOINS = ("cat", "concat", "stack")
# They find the nearest entry of a codebook.
_SEARCHES = ("argmin", "argmax", "bucketize", "searchsorted")
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
# A word holds at most this many codes.
_MOST_PACKED = 32
# A longer computation, such as an optimization, is no decoding.
_DEEPEST = 48


@dataclass(frozen=True, eq=False)
class Derivation:
    """A call. Its float operands are derivations too, so that they need not stay in memory."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    writes: bool
    depth: int
    size: int

    def replay(self, done: dict["Derivation", Tensor] | None = None) -> Tensor:
        done = {} if done is None else done
        if self not in done:
            args, kwargs = tree_map_only(
                Derivation, lambda x: x.replay(done), (self.args, self.kwargs)
            )
            args = (args[0].clone(), *args[1:]) if self.writes else args
            result = self.function(*args, **kwargs)
            done[self] = args[0] if self.writes else result
        return done[self]

    def sources(self) -> list["Tensor | Derivation"]:
        """Everything that went into it."""
        found: dict[int, Tensor | Derivation] = {}
        pending = [self]
        while pending:
            each = pending.pop()
            for x in tree_leaves((each.args, each.kwargs)):
                if isinstance(x, Tensor | Derivation) and id(x) not in found:
                    found[id(x)] = x
                    pending += [x] if isinstance(x, Derivation) else []
        return list(found.values())


class History(NamedTuple):
    # The user's line that rounded a tensor, and the one that first read it from stored codes.
    rounded_at: str | None = None
    decoded_at: str | None = None
    derivation: Derivation | None = None


class Provenance:
    def __init__(self, quantizing: Iterable[str], state: Container[int]) -> None:
        """`quantizing` names further operators that round. `state` has the model's tensors' ids."""
        self._rounding = _ROUNDING | {name.strip("_") for name in quantizing}
        self._state = state
        self._histories = WeakTensorKeyDictionary()

    def of(self, tensor: Tensor) -> History:
        return self._histories.get(tensor, History())

    def note_new_contents(self, tensor: Tensor, source: Tensor) -> None:
        self._histories[tensor] = self.of(source)

    def note(
        self, function: Any, name: str, args: Any, kwargs: Any, result: Any, writes: bool
    ) -> None:
        result = args[0] if writes and args else result
        if not isinstance(result, Tensor) or (not writes and args and result is args[0]):
            return
        operands, size = list(tensors_in((args, kwargs))), result.numel()
        # A rounded scale does not make a rounded weight.
        alike = [x for x in operands if x.numel() == size]
        rounded_at = _first(self.of(x).rounded_at for x in (operands if name in _JOINS else alike))
        if rounded_at is None and alike and name.strip("_") in self._rounding:
            rounded_at = current_line()
        large = [x for x in operands if x.numel() >= max(size / _MOST_PACKED, _MOST_PACKED)]
        decoded_at = _first(self.of(x).decoded_at for x in large)
        if decoded_at is None and (name in _SEARCHES or any(map(self._holds_codes, large))):
            decoded_at = current_line()
        derivation = None
        # Codes are where a decoding starts. A write to any other source has lost its old values.
        is_lost = "out" in kwargs or (writes and self.of(result).derivation is None)
        if result.is_floating_point() and result.itemsize > 1 and not is_lost:
            earlier = filter(None, (self.of(x).derivation for x in operands))
            if (depth := 1 + max((each.depth for each in earlier), default=0)) <= _DEEPEST:
                inputs = map_tensors(lambda x: self.of(x).derivation or x, (args, kwargs))  # type: ignore[arg-type, return-value]
                derivation = Derivation(function, inputs[0], inputs[1], writes, depth, size)
        self._histories[result] = History(rounded_at, decoded_at, derivation)

    def _holds_codes(self, x: Tensor) -> bool:
        if x.dtype == torch.int64:
            return id(x) in self._state
        return x.dtype in _NARROW_INTEGERS or (x.is_floating_point() and x.itemsize == 1)


def _first(lines: Iterable[str | None]) -> str | None:
    return next((line for line in lines if line is not None), None)
