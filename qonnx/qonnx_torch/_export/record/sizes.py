"""Account for every condition under which a graph with dynamic axes was captured.

Each is proved, shown harmless at a size that breaks it, or becomes a limit that the file enforces.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import sympy

from qonnx_core.errors import QonnxError
from qonnx_core.formats.external_data import LARGE
from qonnx_core.formats.record import Record
from qonnx_torch._export.capture.axes import (
    CACHE_BATCH,
    PAST_AXIS,
    SEQUENCE,
    Axis,
    FixedAxis,
    Sizes,
    describe_sizes,
    sizes_of,
    totals_of,
)
from qonnx_torch._export.capture.conditions import Condition, Origin, symbol_of
from qonnx_torch._export.capture.program import Capture, capture
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.bounds import TRUE, at
from qonnx_torch._export.record.limits import Limit
from qonnx_torch._export.record.solver import Undecided, solve
from qonnx_torch._export.record.trials import Outcome, Trial, Trials

# The other side of a branch has conditions of its own. Learning them takes another capture.
_MOST_CAPTURES = 3


@dataclass(frozen=True)
class Witness:
    """Sizes that break a condition, at which the graph still agrees with the model."""

    condition: Condition
    sizes: Sizes
    record: Record


@dataclass
class SizeReport:
    limits: list[Limit] = field(default_factory=list)
    witnesses: list[Witness] = field(default_factory=list)
    # A record at a second size for each axis, under a description of that size.
    resized: dict[str, Record] = field(default_factory=dict)


def try_sizes(
    reference: Reference, captured: Capture, findings: Findings, axes: Sequence[Axis]
) -> SizeReport:
    """Raises `FixedAxis` for an axis that cannot vary after all."""
    if not axes:
        return SizeReport()
    audit = _Audit(reference, captured, Trials(reference, captured, findings, axes), axes)
    audit.settle_conditions()
    for axis in axes:
        audit.try_second_size(axis)
    if any(axis.is_for_cache for axis in axes):
        audit.try_generating()
    for total, terms in totals_of(axes):
        holds = sympy.Eq(symbol_of(total.name), sum(map(symbol_of, terms)))
        reason = "the mask covers the cached tokens and the new ones."
        audit.report.limits.append(Limit(holds, reason, is_news=False))
    return audit.report


class _Audit:
    def __init__(
        self, reference: Reference, captured: Capture, trials: Trials, axes: Sequence[Axis]
    ) -> None:
        self.report = SizeReport()
        self._reference, self._trials, self._axes = reference, trials, axes
        self._example = sizes_of(axes, reference.inputs.tensors)
        self._traced_at = {name: max(size, 2) for name, size in self._example.items()}
        logged = captured.log.conditions()
        # Sizes that have to match or divide. A model seldom runs without them.
        self._equalities = [
            c.holds for c in logged if isinstance(c.holds, sympy.Eq) and not c.is_implied
        ]
        # Strides only choose between a view and a copy, which ONNX does not tell apart.
        self._conditions = [
            c for c in logged if c.origin is not Origin.STRIDES and self._can_break(c)
        ]
        # True of every size that the file takes: a guard or an operator refuses the others.
        self._required: list[sympy.Basic] = []
        self._undecided: list[tuple[Condition, sympy.Basic]] = []
        is_large = sum(x.nbytes for x in captured.constants.values()) > 4 * LARGE
        self._captures_left = 0 if is_large else _MOST_CAPTURES

    def settle_conditions(self) -> None:
        # Where a size breaks one condition alone, that one is surely to blame for a difference.
        # Each layer adds bounds that are nested in one another, for which that search is futile.
        entangled = [
            c
            for c in self._conditions
            if (c.origin is Origin.OPERATOR and (c.is_implied or not isinstance(c.holds, sympy.Eq)))
            or not self._settle(c, alone=True)
        ]
        for condition in entangled:
            self._settle(condition, alone=False)
        for condition, violation in self._undecided:
            self._settle_undecided(condition, violation)
        # An input of size 1 is broadcast, which frees it of any tie to another axis.
        for axis in self._axes:
            condition = Condition(sympy.Ne(symbol_of(axis.name), 1), Origin.OPERATOR)
            sizes = self._example | {axis.name: 1}
            if sizes != self._example and all(limit.allows(sizes) for limit in self.report.limits):
                trial = self._trials.run(sizes)
                if trial.outcome in (Outcome.AGREES, Outcome.DIFFERS):
                    self._conclude(condition, trial)

    def try_second_size(self, axis: Axis) -> None:
        size, symbol, cause = self._example[axis.name], symbol_of(axis.name), ""
        wanted = [
            *self._required,
            symbol >= axis.least,
            symbol <= axis.most,
            sympy.Ne(symbol, size),
        ]
        everything = [*self._equalities, *(condition.holds for condition in self._conditions)]
        # A large batch is checked at a small size.
        small = [3] if size > 3 and axis.dimensions[0][1] == 0 else []
        for near in (*small, size + 1, size + 32, 2 * size, size // 2 + 1):
            around = self._traced_at | {axis.name: near}
            sizes = _solution([*wanted, *everything], around) or _solution(wanted, around)
            if sizes is None or not self._trials.is_affordable(sizes):
                continue
            trial = self._trials.run(sizes, varied=False)
            if trial.record is not None:
                self.report.resized[f"{axis.name} = {sizes[axis.name]}"] = trial.record
                return
            if trial.outcome is Outcome.DIFFERS:
                raise FixedAxis(axis, f"at {describe_sizes(sizes)}, {trial.cause}")
            wanted.append(sympy.Ne(symbol, sizes[axis.name]))
            cause = f"the model fails at every other size that was tried ({trial.cause})."
        limits = [limit for limit in self.report.limits if symbol in limit.holds.free_symbols]
        raise FixedAxis(
            axis, cause or (limits[-1].reason if limits else "the model takes no other size.")
        )

    def try_generating(self) -> None:
        """A prompt has no past, though all other sizes start at 1. A step has one token."""
        axes = {axis.name: axis for axis in self._axes}
        single = {SEQUENCE: 1} | ({CACHE_BATCH: 1} if CACHE_BATCH in axes else {})
        calls = {
            "the prompt": (PAST_AXIS, self._traced_at | {PAST_AXIS: 0}),
            "a prompt of one token": (PAST_AXIS, self._example | single | {PAST_AXIS: 0}),
            "a step of one token": (SEQUENCE, self._example | single),
        }
        for call, (name, sizes) in calls.items():
            if broken := [limit for limit in self.report.limits if not limit.allows(sizes)]:
                raise FixedAxis(axes[name], broken[0].reason)
            if (trial := self._trials.run(sizes, varied=False)).record is None:
                fault = "takes another path" if trial.outcome is Outcome.DIFFERS else "fails"
                cause = trial.cause.rstrip(".")
                raise FixedAxis(axes[name], f"for {call} the model {fault} ({cause}).")
            self.report.resized[call] = trial.record

    def _can_break(self, condition: Condition) -> bool:
        """False once it is proved."""
        ways = _violations(condition.holds)
        return not all(_is_impossible([way], self._traced_at) for way in ways)

    def _settle(self, condition: Condition, *, alone: bool) -> bool:
        """Return whether it is accounted for. If `alone`, only by sizes that break no other."""
        others = [holds for holds in self._equalities if holds != condition.holds]
        if alone:
            others += [c.holds for c in self._conditions if c is not condition]
        is_settled = True
        for violation in _violations(condition.holds):
            if condition.holds in self._required or sympy.Not(violation) in self._required:
                continue
            if condition.origin is not Origin.BRANCH and self._has_witness(violation):
                continue
            wanted = [violation, *self._required]
            if sizes := _solution([*wanted, *others], self._traced_at, thorough=False):
                self._try(condition, violation, sizes, [*wanted, *others])
            elif alone:
                is_settled = False
            else:
                self._settle_anywhere(condition, violation, others)
        return is_settled

    def _settle_anywhere(
        self, condition: Condition, violation: sympy.Basic, equalities: list[sympy.Basic]
    ) -> None:
        wanted = [violation, *self._required]
        try:
            if sizes := solve(wanted, self._traced_at):
                sizes = _solution([*wanted, *equalities], self._traced_at) or sizes
                self._try(condition, violation, sizes, wanted)
        except Undecided:
            self._undecided.append((condition, violation))

    def _settle_undecided(self, condition: Condition, violation: sympy.Basic) -> None:
        """No size that the file takes is known to break it, so a guard should cost nothing."""
        if condition.holds in self._required:
            return
        if condition.origin is not Origin.BRANCH:
            if condition.is_implied:
                return
            sizes = _solution([violation], self._traced_at)
            is_at_hand = sizes is not None and self._trials.is_affordable(sizes)
            if sizes and is_at_hand and self._trials.run(sizes).outcome is Outcome.BOTH_FAIL:
                return
        reason = "no size is known to break that, but it could not be proved."
        self._required.append(condition.holds)
        self.report.limits.append(Limit(condition.holds, reason, is_news=False))

    def _try(
        self, condition: Condition, violation: sympy.Basic, sizes: Sizes, wanted: list[sympy.Basic]
    ) -> None:
        """`sizes` is the solution of `wanted` nearest to the example, where least else changes."""
        if not self._trials.is_affordable(sizes):
            sizes = _solution(wanted, dict.fromkeys(sizes, 1)) or sizes
        if not self._trials.is_affordable(sizes):
            self._limit_untried(condition, sizes)
            return
        trial = self._trials.run(sizes)
        if trial.outcome is Outcome.BOTH_FAIL and condition.origin is not Origin.BRANCH:
            self._required.append(sympy.Not(violation))
            return
        self._conclude(condition, trial)
        if trial.outcome is not Outcome.AGREES:
            return
        # Right at the edge both sides may coincide, as `min(n, 100)` and `n` do at 100.
        beyond = {n: max(s + 3 * _sign(s - self._traced_at[n]), 1) for n, s in sizes.items()}
        further = _solution(wanted, beyond, thorough=False)
        if further and further != sizes and self._trials.is_affordable(further):
            trial = self._trials.run(further)
            if trial.outcome in (Outcome.AGREES, Outcome.DIFFERS):
                self._conclude(condition, trial)
        if condition.origin is Origin.BRANCH and trial.outcome is not Outcome.DIFFERS:
            self._explore(condition, violation, sizes)

    def _limit_untried(self, condition: Condition, sizes: Sizes) -> None:
        where = describe_sizes(sizes)
        if condition.origin is not Origin.BRANCH and self._trials.is_refused(sizes):
            self._limit(condition.holds, f"its operators do not take {where}.", is_news=False)
            return
        place = f" {condition.place}" if condition.place else ""
        reason = f"the model depends on that{place}, and {where} is too large to try during export."
        self._limit(condition.holds, reason)

    def _conclude(self, condition: Condition, trial: Trial) -> None:
        where = describe_sizes(trial.sizes)
        if trial.record is not None:
            known = (witness.sizes for witness in self.report.witnesses)
            if trial.sizes != self._example and trial.sizes not in known:
                self.report.witnesses.append(Witness(condition, trial.sizes, trial.record))
        elif trial.outcome is Outcome.DIFFERS:
            place = f" {condition.place}" if condition.place else ""
            reason = f"the model takes another path{place}. At {where}, {trial.cause}"
            if condition.origin is Origin.BRANCH:
                self._refuse_without_a_range(condition.holds, reason)
            self._limit(condition.holds, reason)
        else:
            reason = f"the model itself fails at {where} ({trial.cause})."
            self._limit(condition.holds, reason, is_news=False)

    def _refuse_without_a_range(self, holds: sympy.Basic, reason: str) -> None:
        """The user asked for every size of a model that is written for others too."""
        axes = [axis for axis in self._axes if symbol_of(axis.name) in holds.free_symbols]
        if any(axis.has_range or axis.is_for_cache or not axis.required for axis in axes):
            return
        # A mask is as long as the past and the new tokens together, which no range can say.
        if (
            len(axes) > 2
            and holds.is_Relational
            and at(self._example).of(holds.lhs - holds.rhs) == (0, 0)
        ):
            return
        ranges = [(axis, self._range_within(holds, axis.name)) for axis in axes]
        axis, ends = max(ranges, key=lambda pair: bool(pair[1]))
        remedy = (
            f"Give the axis a range, such as torch.export.Dim({axis.name!r}, {ends or 'min=2'}). "
            f"The file then raises an error unless {Limit(holds, reason).rule}."
        )
        raise FixedAxis(axis, reason, remedy=remedy)

    def _range_within(self, holds: sympy.Basic, name: str) -> str:
        """Arguments of `Dim` for the sizes around the example's, if the other axes keep theirs."""
        size, ends = self._example[name], []
        others = [sympy.Eq(symbol_of(n), s) for n, s in self._example.items() if n != name]
        for word, side, step in (("min", sympy.Lt, 1), ("max", sympy.Gt, -1)):
            wanted = [sympy.Not(holds), side(symbol_of(name), size), *others]
            if (edge := _solution(wanted, self._example)) and edge[name] + step != size:
                ends.append(f"{word}={edge[name] + step}")
        return ", ".join(ends)

    def _explore(self, branch: Condition, violation: sympy.Basic, sizes: Sizes) -> None:
        """In `if h > 100 and w > 100`, a small example never asks about `w`."""
        free = [
            axis
            for axis in self._axes
            if sizes[axis.name] > 1
            and _solution([violation, sympy.Ne(symbol_of(axis.name), sizes[axis.name])], sizes)
        ]
        if not free or not self._captures_left:
            return
        self._captures_left -= 1
        try:
            beyond = capture(self._reference, self._trials.inputs(sizes), free).log.conditions()
        except QonnxError:
            return
        known = {condition.holds for condition in self._conditions}
        for inner in beyond:
            is_new = inner.origin is Origin.OPERATOR and inner.holds not in known
            if inner.origin is Origin.BRANCH or (is_new and not inner.is_implied):
                either = replace(inner, holds=sympy.Or(sympy.Not(violation), inner.holds))
                if either.holds.free_symbols and self._can_break(either):
                    self._settle(either, alone=False)

    def _limit(self, holds: sympy.Basic, reason: str, *, is_news: bool = True) -> None:
        declared = {axis.name: (axis.least, axis.most) for axis in self._axes}
        is_news &= not _is_impossible([sympy.Not(holds)], self._traced_at, declared)
        limit = Limit(holds, reason, is_news)
        for axis in self._axes:
            if symbol_of(axis.name) in holds.free_symbols:
                # A batch that nobody asked to vary would be a trap if it refused a single input.
                needed = [] if axis.required or not is_news else [self._example | {axis.name: 1}]
                if not all(map(limit.allows, [self._example, *needed])):
                    raise FixedAxis(axis, reason)
        self._required.append(holds)
        # One that the new limit implies has nothing left to say.
        self.report.limits = [
            old
            for old in self.report.limits
            if not _is_impossible([holds, sympy.Not(old.holds)], self._traced_at)
        ] + [limit]
        self.report.witnesses = [w for w in self.report.witnesses if limit.allows(w.sizes)]

    def _has_witness(self, violation: sympy.Basic) -> bool:
        agreed = [self._example, *(witness.sizes for witness in self.report.witnesses)]
        return any(at(sizes).of(violation) == TRUE for sizes in agreed)


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)


def _violations(holds: sympy.Basic) -> Iterator[sympy.Basic]:
    """An equality can be harmless on one side alone."""
    if isinstance(holds, sympy.Eq) and isinstance(holds.lhs, sympy.Expr):
        yield sympy.Gt(*holds.args, evaluate=False)
        yield sympy.Lt(*holds.args, evaluate=False)
    else:
        yield sympy.Not(holds)


def _solution(conditions: list[sympy.Basic], near: Sizes, thorough: bool = True) -> Sizes | None:
    with suppress(Undecided):
        return solve(conditions, near, thorough=thorough)
    return None


def _is_impossible(
    conditions: list[sympy.Basic], near: Sizes, within: dict[str, tuple[int, int]] | None = None
) -> bool:
    with suppress(Undecided):
        return solve(conditions, near, within, thorough=False) is None
    return False
