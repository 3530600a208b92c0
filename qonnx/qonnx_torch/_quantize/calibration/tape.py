"""Record the calls of a forward pass, and replay them step by step.

GPTQ needs one layer's inputs on all batches before it can go on to the next. A model's own code
cannot be paused there, and to run it again for each layer takes time quadratic in its depth.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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

_MOST_BLOCK_LAYERS = 8


@dataclass(eq=False)
class _Slot:
    """Stands for a tensor on a tape."""

    size: int
    # Set if no call on the tape makes it, as for an input.
    value: Tensor | None = None
    last_use: int = -1


_Values = dict[_Slot, Tensor]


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

    def blocks(self) -> dict[tuple[PlannedLayer, ...], range]:
        """The steps of each block, by its layers. All that one hands to the next is one tensor.

        Tensors that no layer has touched, such as masks, do not count. A branch that outlasts many
        layers, as in a U-Net, is cut across. The step that rounds a block's input is part of it,
        and of the block before.
        """
        starts, cuts, live = list[int](), list[int](), set[_Slot]()
        layers: list[list[PlannedLayer]] = []
        narrowest = rounding = None
        for index, step in enumerate(self.steps):
            narrowest = index if len(live) <= 1 else narrowest
            if step.layer and (narrowest is not None or len(layers[-1]) == _MOST_BLOCK_LAYERS):
                cuts.append(index if narrowest is None else narrowest)
                starts.append(cuts[-1] if rounding is None else rounding)
                layers.append([])
            if step.layer:
                layers[-1].append(step.layer)
                narrowest = rounding = None
            elif narrowest == index and step.call and "output" in step.call.steps:
                rounding = index
            if step.layer or live.intersection(_slots(step)):
                live.update(step.results)
            live = {slot for slot in live if slot.last_use > index}
        spans = map(range, starts, [*cuts[1:], len(self.steps)])
        return dict(zip(map(tuple, layers), spans, strict=True))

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
        for tensor in _tensors(result):
            if tensor in self._slots:
                self._slots[tensor].last_use = len(self._tape.steps)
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
        self._quantized: _Values = {}
        self._exact: _Values = {}

    def calls_of(self, layer: PlannedLayer) -> Iterator[tuple[QuantizedCall, LayerCall, LayerCall]]:
        """Run up to each of its calls that is still ahead, and give that quantized and in float."""
        for index in range(self._next, len(self._steps)):
            if (step := self._steps[index]).layer is layer and step.call is not None:
                self.run_to(index)
                quantized, exact = (
                    LayerCall(step.call.operator, step.func, *_arguments(step, values))
                    for values in (self._quantized, self._exact)
                )
                yield step.call, quantized, exact

    @torch.no_grad()
    def run_to(self, stop: int) -> "Replay":
        for index in range(self._next, stop):
            exact = _run(self._steps[index], index, self._exact)
            _run(self._steps[index], index, self._quantized, exact)
            self._next += 1
        return self

    def copy(self) -> "Replay":
        other = copy.copy(self)
        other._quantized, other._exact = _cloned(self._quantized), _cloned(self._exact)
        return other

    @torch.no_grad()
    def trial(self, stop: int) -> Callable[[], list[tuple[Tensor, Tensor]]]:
        """Each call runs the steps up to `stop` again, and gives their results beside float's."""
        indices, exact, inputs = range(self._next, stop), _cloned(self._exact), self._quantized
        kept = [
            [y if not y.is_floating_point() else None for y in _run(self._steps[i], i, exact)]
            for i in indices
        ]
        wanted = {s: y for s, y in exact.items() if s not in inputs and y.is_floating_point()}

        def run() -> list[tuple[Tensor, Tensor]]:
            values = _cloned(inputs)
            for index, theirs in zip(indices, kept, strict=True):
                _run(self._steps[index], index, values, theirs)
            return [(values[slot], y) for slot, y in wanted.items()]

        return run


def _run(
    step: _Step, index: int, values: _Values, exact: Sequence[Tensor | None] | None = None
) -> list[Tensor]:
    """Update `values`. Given the step's `exact` results, it runs with its quantizers."""
    device, dtype = step.autocast or ("cpu", torch.bfloat16)
    args, kwargs = _arguments(step, values)
    with torch.autocast(device, dtype, enabled=step.autocast is not None):
        if exact is None or step.call is None:
            results = _tensors(step.func(*args, **kwargs))
        else:
            results = _tensors(Quantizers().apply(step.call, step.func, args, kwargs))
    for slot, ours, theirs in zip(
        step.results, results, exact or [None] * len(results), strict=True
    ):
        # With the float run's indices and masks, the rows of the two keep matching.
        values[slot] = ours if theirs is None or ours.is_floating_point() else theirs.clone()
    for slot in (*_slots(step), *step.results):
        if slot.last_use <= index:
            values.pop(slot, None)
    return results


def _cloned(values: _Values) -> _Values:
    """A step may work in place."""
    return {slot: x.clone() for slot, x in values.items()}


def _arguments(step: _Step, values: _Values) -> tuple[tuple[Any, ...], dict[str, Any]]:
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
