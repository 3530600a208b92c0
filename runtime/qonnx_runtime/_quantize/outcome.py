"""Measure a quantized file against the float one, as each will really run on this machine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.algorithms.report import report_lines
from qonnx_core.algorithms.search import Attempt
from qonnx_core.algorithms.sqnr import OutputError, compare
from qonnx_core.formats.external_data import file_bytes
from qonnx_core.parity.report import ParityReport
from qonnx_core.placement.matched_rules import as_rules
from qonnx_core.placement.rules import Rule
from qonnx_core.text import listed, printable, wrapped
from qonnx_core.timing import median_times
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.runner import float_outputs
from qonnx_runtime._session.session import Session
from qonnx_runtime._stock import open_session, run_by_name

_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    errors: dict[str, OutputError]
    float_bytes: int
    quantized_bytes: int
    # For one run on one thread: the float file in a plain session, and ours in `Session`.
    float_seconds: float
    quantized_seconds: float

    @property
    def size(self) -> float:
        return self.quantized_bytes / self.float_bytes

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.quantized_seconds


@dataclass(frozen=True)
class QuantizeResult:
    model: onnx.ModelProto = field(repr=False)
    path: Path | None
    # For each float output, in dB.
    sqnr: dict[str, float]
    # Both against the float file.
    size: float
    speedup: float
    # Those that were added to keep the accuracy.
    rules: dict[str, Rule]
    # For each node that could not be quantized, why.
    in_float: dict[str, str] = field(repr=False)
    # False if it misses its budget or, without one, is ruined.
    is_accurate: bool
    parity: ParityReport = field(repr=False)
    summary: str = field(repr=False)

    def __str__(self) -> str:
        return wrapped(self.summary)


def _sessions(original: ir.Model, quantized: ir.Model) -> tuple[ort.InferenceSession, Session]:
    return open_session(original, intra_op_num_threads=1), Session(quantized, threads=1)


def file_errors(
    original: ir.Model, quantized: ir.Model, batches: Sequence[Feeds]
) -> dict[str, OutputError]:
    plain, ours = _sessions(original, quantized)
    names = [info.name for info in ours.outputs]
    return compare(
        [float_outputs(dict(zip(names, ours.run(feeds), strict=True))) for feeds in batches],
        [float_outputs(run_by_name(plain, feeds)) for feeds in batches],
    )


def measure(
    original: ir.Model, quantized: ir.Model, errors: dict[str, OutputError], feeds: Feeds
) -> Outcome:
    plain, ours = _sessions(original, quantized)
    runs = {"float": lambda: plain.run(None, feeds), "ours": lambda: ours.run(feeds)}
    times = median_times(runs, _TIMING_SECONDS)
    return Outcome(
        errors, file_bytes(original), file_bytes(quantized), times["float"], times["ours"]
    )


def summarize(
    attempt: Attempt[Any],
    outcome: Outcome,
    batches: int,
    in_float: Mapping[str, str],
    warnings: Sequence[str],
    path: Path | None,
) -> str:
    by_reason = defaultdict(list)
    for name, reason in in_float.items():
        by_reason[reason].append(name)
    ours, plain = 1e3 * outcome.quantized_seconds, 1e3 * outcome.float_seconds
    times = f"{ours:.3g} ms in Session, {plain:.3g} in float"
    slower = ". The float file is the faster one here" * (outcome.speedup < 1)
    rows = [
        ("size", f"{outcome.quantized_bytes / 1e6:.3g} MB, {outcome.size:.0%} of float"),
        ("speed", f"{outcome.speedup:.2f}x on one thread ({times}){slower}"),
        *(("in float", f"{listed(names)}: {reason}") for reason, names in by_reason.items()),
        *(("warning", text) for text in warnings),
    ]
    lines = [
        f"Quantized {len(attempt.placement.layers)} layers{f' into {path}' if path else ''}, "
        f"calibrated on {batches} batch{'' if batches == 1 else 'es'}.",
        *report_lines(attempt.calibration.plan, outcome.errors, as_rules(attempt.raised), {}),
        *(f"  {label:12} {text}" for label, text in rows),
    ]
    return printable("\n".join(lines), keep_lines=True)
