"""The inputs of a decoder's file, which serves the prompt and each step, and of its encoder's."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._export.capture.axes import CACHE_BATCH, PAST_AXIS, SEQUENCE, Axis, stretched
from qonnx_torch._export.capture.decoder import POSITIONS, SOURCE_MASK, Call, Decoder, Tensors
from qonnx_torch._export.capture.kv_cache import CROSS, PAST, PRESENT
from qonnx_torch._export.capture.signature import Inputs

_SOURCE_AXIS = "encoder_sequence"
# A shorter prompt is repeated, to have two tokens or more on each side of its split. A longer one
# is cut, since the check's time and memory grow with it.
_SHORTEST_PROMPT, _LONGEST_PROMPT = 5, 32
# Rounding alone moves no output by this share of its largest value.
_GROSS_ERROR = 0.1


class Part(enum.Flag):
    """Which file of a model that generates."""

    DECODER = enum.auto()
    ENCODER = enum.auto()
    # For other libraries: a decoder takes its positions, and an encoder gives its hidden states.
    SERVED = enum.auto()


def part_of(inputs: Sequence[str], outputs: Sequence[str]) -> Part | None:
    """By the names in a file."""
    if any(name.startswith(PAST) for name in inputs):
        return Part.DECODER | Part.SERVED if POSITIONS in inputs else Part.DECODER
    return Part.ENCODER if f"{PRESENT}0.{CROSS}key" in outputs else None


class NamedInputs(Inputs):
    """Tensors under their names in the file, and how the model is called on them."""

    def __init__(
        self,
        tensors: Tensors,
        forward: Callable[[nn.Module, Tensors], Tensors],
        axes: list[Axis] | None = None,
    ) -> None:
        self._take((), tensors)
        self.names, self._forward, self.axes = list(tensors), forward, axes or []

    def _outputs(self, model: nn.Module, args: Any, kwargs: Tensors) -> Tensors:
        return self._forward(model, kwargs)


Run = Callable[[Inputs], Tensors]


class Steps:
    """Turns a user's call, with a cache or without, into the inputs of one `Part`."""

    def __init__(self, model: nn.Module, arguments: Mapping[str, Any], part: Part) -> None:
        self._decoder, self._part = Decoder(model, arguments, Part.SERVED in part), part
        self._example = self._decoder.read(arguments)
        # For each tensor of self-attention's cache, its axis of tokens and its form without any.
        self._token_axes: dict[str, int] = {}
        self._empty: Tensors = {}
        self._head, self._tail = self._split(self._example)
        self._source = {k: x for k, x in self._example.source.items() if k != "attention_mask"}

    @property
    def prompt(self) -> NamedInputs:
        """A call that needs no earlier one."""
        return NamedInputs(self._head, lambda model, step: self._prefill(model, step)[0])

    def example(self, run: Run) -> NamedInputs:
        """A step with a past. Without a cache among the inputs, the prompt's second half."""
        call = self._example
        if Part.ENCODER in self._part:
            return self._encoder_inputs(call.source)
        cross = self._cross(call, run)
        before: Tensors = {}

        def two_calls(model: nn.Module, tail: Tensors) -> Tensors:
            outputs, cache = self._prefill(model, self._head)
            before.update({k: x.clone() for k, x in outputs.items()})
            return self._own(self._decoder.call(model, tail, cache, **self._source))

        expected = run(NamedInputs(self._tail, two_calls))
        self._learn_layout(before, expected)
        # Fed no cache, a model may make one that drops tokens. Ours does not.
        past = _as_past(run(self._step_inputs(self._head, self._empty | cross)))
        inputs = self._step_inputs(self._tail, past | cross)
        _require_same(run(inputs), expected)
        return self._inputs_of(call, run) if self._empty.keys() & call.past.keys() else inputs

    def inputs(self, arguments: Mapping[str, Any], run: Run) -> NamedInputs:
        """For this very call, after `example`. Without a cache it is a prompt."""
        return self._inputs_of(self._decoder.read(arguments), run)

    def _inputs_of(self, call: Call, run: Run) -> NamedInputs:
        if Part.ENCODER in self._part:
            return self._encoder_inputs(call.source)
        batch = len(next(iter(call.step.values())))
        past = {
            k: call.past.get(k, x.new_zeros(batch, *x.shape[1:])) for k, x in self._empty.items()
        }
        name, axis = next(iter(self._token_axes.items()))
        step = self._decoder.completed(call.step, past[name].shape[axis])
        return self._step_inputs(step, past | self._cross(call, run))

    def _prefill(self, model: nn.Module, step: Tensors) -> tuple[Tensors, Any]:
        result = self._decoder.call(model, step, None, **self._source)
        return self._own(result), self._decoder.cache_in(result)

    def _own(self, result: Any) -> Tensors:
        """Cross-attention's cache never changes, so a step does not give it back."""
        return {k: x for k, x in self._decoder.outputs(result).items() if CROSS not in k}

    def _cross(self, call: Call, run: Run) -> Tensors:
        if not call.source:
            return {}
        computed = _as_past(run(self._encoder_inputs(call.source)))
        return {name: call.past.get(name, x) for name, x in computed.items()}

    def _split(self, call: Call) -> tuple[Tensors, Tensors]:
        """The call's new tokens, as a prompt and a step that follows it."""
        mask, step = self._decoder.mask, dict(call.step)
        length = next(iter(step.values())).shape[1]
        if call.past and mask in step:
            step[mask] = step[mask][..., -length:]
        step = self._decoder.completed(step, 0)
        total = min(max(length, _SHORTEST_PROMPT), _LONGEST_PROMPT)
        head, tail, cut = dict(step), dict(step), (total - 1) // 2
        for name in _per_token(step):
            x = stretched(step[name][:, -total:], 1, total)
            head[name], tail[name] = x[:, :cut], x if name == mask else x[:, cut:]
        return head, tail

    def _learn_layout(self, before: Tensors, after: Tensors) -> None:
        tokens, old = next(iter(self._head.values())), _as_past(before)
        for name, x in _as_past(after).items():
            grown = [n for n, size in enumerate(old[name].shape) if size != x.shape[n]]
            # A sliding window may have stopped its growth. transformers has one layout.
            axis = grown[0] if grown else x.ndim - 2
            if len(grown) > 1 or not axis or len(x) != len(tokens):
                raise QonnxError(
                    f"Expected the cache to have the batch first, and one axis of tokens, but "
                    f"'{name}' goes from {list(old[name].shape)} to {list(x.shape)}."
                )
            self._token_axes[name], self._empty[name] = axis, x.narrow(axis, 0, 0)
        if not self._empty:
            raise QonnxError("The model leaves its cache empty. Export it without use_cache.")

    def _encoder_inputs(self, source: Tensors) -> NamedInputs:
        source = {k: source[k] for k in sorted(source, key=lambda k: (k.endswith("mask"), k))}
        tensors = list(source.values())
        axes = [Axis(CACHE_BATCH, [(index, 0) for index in range(len(tensors))])]
        tokens = source.get("input_ids", source.get("inputs_embeds"))
        if tokens is not None:
            along = [i for i, x in enumerate(tensors) if x.shape[:2] == tokens.shape[:2]]
            axes.append(Axis(_SOURCE_AXIS, [(index, 1) for index in along]))
        return NamedInputs(source, self._decoder.encode, axes)

    def _step_inputs(self, step: Tensors, past: Tensors) -> NamedInputs:
        # In one order, whichever the keywords had.
        (first, *others), mask = step, self._decoder.mask
        tensors = {name: step[name] for name in (first, *sorted(others))} | past
        place = {name: index for index, name in enumerate(tensors)}
        rows = next(iter(step.values())).shape[:1]
        batch = Axis(
            CACHE_BATCH, [(place[k], 0) for k, x in tensors.items() if x.shape[:1] == rows]
        )
        totals = [Axis("total", [(place[mask], 1)])] if mask in step else []
        new = [(place[name], 1) for name in _per_token(step) if name != mask]
        old = [(place[name], axis) for name, axis in self._token_axes.items()]
        axes = [
            batch,
            Axis(SEQUENCE, new, required=True, totals=totals, is_for_cache=True),
            Axis(PAST_AXIS, old, required=True, totals=totals, is_for_cache=True),
        ]
        if cross := [name for name in past if CROSS in name]:
            source = Axis(_SOURCE_AXIS, [(place[name], 2) for name in cross])
            if SOURCE_MASK in step and step[SOURCE_MASK].shape[1] == past[cross[0]].shape[2]:
                source.dimensions.insert(0, (place[SOURCE_MASK], 1))
            axes.append(source)

        def forward(model: nn.Module, given: Tensors) -> Tensors:
            # With one symbol for each axis, the graph reads each size once.
            values = list(given.values())
            for axis in axes:
                for index, number in axis.dimensions[1:]:
                    torch._check(values[index].shape[number] == axis.size(values))
            return self._own(self._decoder.decode(model, given))

        return NamedInputs(tensors, forward, axes)


def _per_token(step: Tensors) -> list[str]:
    """The tokens, and whatever else has an entry for each."""
    length = next(iter(step.values())).shape[1]
    return [
        name
        for name, x in step.items()
        if x.ndim > 1 and x.shape[1] == length and not name.startswith("encoder_")
    ]


def _as_past(outputs: Tensors) -> Tensors:
    return {PAST + k.removeprefix(PRESENT): x for k, x in outputs.items() if k.startswith(PRESENT)}


def _require_same(actual: Tensors, expected: Tensors) -> None:
    for name, y in expected.items():
        if not name.startswith(PRESENT) and not _is_close(actual[name], y):
            raise QonnxError(
                f"The model gives other '{name}' from its cache's keys and values alone than from "
                "the cache itself, so a step depends on more than those. Export without a cache."
            )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    bound = _GROSS_ERROR * float(expected.nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, bound, True)
