"""What `quantize_onnx` returns and prints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from qonnx_core.calibration.report import Report
from qonnx_core.parity.report import ParityReport
from qonnx_core.placement.rules import Rule
from qonnx_core.text import first_rows, listed, printable, wrapped
from qonnx_runtime._gains import Gains


@dataclass(frozen=True)
class QuantizeResult:
    model: onnx.ModelProto = field(repr=False)
    path: Path | None
    # For each float output, in dB.
    sqnr: dict[str, float]
    # Both against the float file. The speed is NaN if there were no inputs to time it on.
    size: float
    speedup: float
    # Those that were added to keep the accuracy.
    rules: dict[str, Rule]
    # For each node that could not be quantized, why.
    in_float: dict[str, str] = field(repr=False)
    # False if it misses its budget or, without one, is ruined or could not be measured.
    # None if it was given no data.
    is_accurate: bool | None
    parity: ParityReport = field(repr=False)
    summary: str = field(repr=False)

    def __str__(self) -> str:
        return wrapped(self.summary)


def summarize(
    report: Report,
    gains: Gains,
    in_float: Mapping[str, str],
    warnings: Sequence[str],
    path: Path | None,
) -> str:
    by_reason = defaultdict(list)
    for name, reason in in_float.items():
        by_reason[reason].append(name)
    reasons = [f"{listed(names)}: {reason}" for reason, names in by_reason.items()]
    rows = [
        *gains.rows(),
        *(("in float", text) for text in reasons),
        *(("warning", text) for text in warnings),
    ]
    lines = [
        *report.lines(f" into {path}" if path else "", {}),
        *(f"  {label:12} {text}" for label, text in first_rows(rows)),
    ]
    return printable("\n".join(lines), keep_lines=True)
