"""Record the calls of a forward pass, and replay them step by step.

GPTQ needs one layer's inputs on all batches before it can go on to the next. A model's own code
cannot be paused there, and to run it again for each layer takes time quadratic in its depth.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from qonnx_core.placement.plan import PlannedLayer
from qonnx_torch._quantize.calibration.passes import PartialPass
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan
from qonnx_torch._quantize.interception.handler import QuantizedCall, Quantizers
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.interception.operators import classify


@dataclass(eq=False)
class _Slot:
    """Stands for a tensor on a tape."""

    size: int
    # Set if no call on the tape makes it, as for an input.
    value: Tensor | None = None
    last_use: int = -1


@dataclass(eq=False)
class _Step:
    func: Callable[..., Any]
    operands: list[Any]
    structure: TreeSpec
    autocast: tuple[str, torch.dtype] | None
    results: list[_Slot] = field(default_factory=list)
    call: QuantizedCall | None = None
    layer: PlannedLayer | None = None


class Tape:
    """One call of the model."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []

    def layer_counts(self) -> Counter[PlannedLayer]:
        """In the order of their first calls."""
        return Counter(step.layer for step in self.steps if step.layer)

    def memory(self) -> int:
        """The most bytes that it and a `Replay` hold while that waits at a layer."""
        inputs = {s for step in self.steps for s in _slots(step) if s.value is not None}
        live, most = set[_Slot](), 0
        for index, step in enumerate(self.steps):
            live.update(_slots(step))
            if step.layer:
                most = max(most, sum(slot.size for slot in live))
            live = {slot for slot in (*live, *step.results) if slot.last_use > index}
        return 2 * most + sum(slot.size for slot in inputs)


class Recorder(PartialPass):
    """Runs the model in float, and makes a tape of each call of it."""

    def __init__(self, stored: StoredPlan, model: nn.Module) -> None:
        super().__init__(stored)
        self.tapes: list[Tape] = []
        self._tape, self._slots = Tape(), WeakIdKeyDictionary()
        leaves = tree_leaves([vars(module) for module in model.modules()])
        self._state = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        operands = [self._operand(leaf) for leaf in leaves]
        self._step = step = _Step(func, operands, structure, _autocast(leaves))
        result = super().__call__(func, args, kwargs)
        results = _tensors(result)
        if results or classify(func, kwargs)[0] in ("setitem", "set"):
            for slot in _slots(step):
                slot.last_use = len(self._tape.steps)
            for tensor in results:
                self._slots[tensor] = slot = _Slot(tensor.numel() * tensor.element_size())
                step.results.append(slot)
            self._tape.steps.append(step)
        return result

    def apply(
        self,
        call: QuantizedCall,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        self._step.call = call
        self._step.layer = self.stored.layers.get((id(call.module), call.steps.get("layer", "")))
        return func(*args, **kwargs)

    def finished(self, module: nn.Module, method: str, result: Any) -> None:
        self.tapes.append(self._tape)
        self._tape, self._slots = Tape(), WeakIdKeyDictionary()

    def _operand(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or id(leaf) in self._state:
            return leaf
        if leaf not in self._slots:
            self._slots[leaf] = _Slot(leaf.numel() * leaf.element_size(), leaf.clone())
        return self._slots[leaf]


class Replay:
    """Runs a tape twice side by side: with the quantizers, and in float."""

    def __init__(self, tape: Tape) -> None:
        self._steps, self._next = tape.steps, 0
        self._quantized: dict[_Slot, Tensor] = {}
        self._exact: dict[_Slot, Tensor] = {}

    def calls_of(self, layer: PlannedLayer) -> Iterator[tuple[QuantizedCall, LayerCall, LayerCall]]:
        """Run up to each of its calls that is still ahead, and give that quantized and in float."""
        for index in range(self._next, len(self._steps)):
            if (step := self._steps[index]).layer is layer and step.call is not None:
                while self._next < index:
                    self._advance()
                quantized, exact = (
                    LayerCall(step.call.operator, step.func, *_arguments(step, values))
                    for values in (self._quantized, self._exact)
                )
                yield step.call, quantized, exact

    def _advance(self) -> None:
        step = self._steps[self._next]
        device, dtype = step.autocast or ("cpu", torch.bfloat16)
        with torch.no_grad(), torch.autocast(device, dtype, enabled=step.autocast is not None):
            args, kwargs = _arguments(step, self._quantized)
            exact_args, exact_kwargs = _arguments(step, self._exact)
            exact = _tensors(step.func(*exact_args, **exact_kwargs))
            if step.call is None:
                quantized = _tensors(step.func(*args, **kwargs))
            else:
                quantized = _tensors(Quantizers().apply(step.call, step.func, args, kwargs))
        for slot, ours, theirs in zip(step.results, quantized, exact, strict=True):
            # With the float run's indices and masks, the rows of the two keep matching.
            self._quantized[slot] = ours if ours.is_floating_point() else theirs.clone()
            self._exact[slot] = theirs
        for slot in (*_slots(step), *step.results):
            if slot.last_use <= self._next:
                self._quantized.pop(slot, None)
                self._exact.pop(slot, None)
        self._next += 1


def _arguments(step: _Step, values: dict[_Slot, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    for slot in _slots(step):
        if slot not in values and slot.value is not None:
            values[slot] = slot.value.clone()
    leaves = [values[each] if isinstance(each, _Slot) else each for each in step.operands]
    return tree_unflatten(leaves, step.structure)


def _slots(step: _Step) -> list[_Slot]:
    return [each for each in step.operands if isinstance(each, _Slot)]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _autocast(leaves: list[Any]) -> tuple[str, torch.dtype] | None:
    device = next((leaf.device.type for leaf in leaves if isinstance(leaf, Tensor)), "cpu")
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return (device, torch.get_autocast_dtype(device)) if is_on else None
