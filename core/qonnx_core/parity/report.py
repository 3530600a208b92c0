"""The outcome of a parity check."""

import enum
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qonnx_core.formats.saving import as_output, save
from qonnx_core.parity.page import as_fragment, as_page
from qonnx_core.text import as_table, percent, printable, wrapped


class Verdict(enum.StrEnum):
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"


class Mismatch(Exception):
    """The file is so unlike the model that there are no rows to report."""


class Cause(enum.StrEnum):
    NONE = ""
    TIES = "rounding ties"
    BIAS_ROUNDING = "bias rounding"
    NOISE = "float noise"
    RANKING = "ties in a ranking"
    SYSTEMATIC_TIES = "systematic ties"
    SATURATION = "int16 saturation"
    BIAS_OVERFLOW = "bias overflow"
    WEIGHTS = "changed weights"
    SCALE = "changed scale or zero point"
    OPTIMIZER = "optimizer rewrite"
    TRAINING = "training mode"
    SESSION = "Session differs"
    NAN = "NaN"
    EARLIER = "earlier failure"
    UNEXPLAINED = "unexplained"


_REMEDIES = {
    Cause.NONE: "",
    Cause.TIES: "None is needed: sums in another order fall on the other side of a threshold.",
    Cause.BIAS_ROUNDING: "None is needed. To avoid it, export with exact=True.",
    Cause.NOISE: "The arithmetic here magnifies errors in the last bits, as where terms cancel.",
    Cause.RANKING: "Either choice is right. A small ramp added to the scores breaks their ties.",
    Cause.SYSTEMATIC_TIES: (
        "Many values lie exactly on a threshold, as when scales are in a simple ratio, and the "
        "file rounds them the other way. Export with exact=True, or change one of the scales."
    ),
    Cause.SATURATION: (
        "This CPU adds pairs of products in 16 bits. Store the weights as uint8, as "
        "export_quantized does. On x86, 7-bit weights or inputs do too; on Arm, weights above -128."
    ),
    Cause.BIAS_OVERFLOW: (
        "The bias does not fit int32 at this layer's scale. Export with export_quantized, which "
        "makes room for it."
    ),
    Cause.WEIGHTS: "The file's weights are not this model's. Export the model again.",
    Cause.SCALE: "The file's scales or zero points are not this model's. Export the model again.",
    Cause.OPTIMIZER: (
        "The graph is right, but onnxruntime's optimizer changes it. Export with export_quantized, "
        "or lower the session's graph_optimization_level."
    ),
    Cause.TRAINING: "Call model.eval(): a file computes what the model does in eval mode.",
    Cause.SESSION: "Use a plain onnxruntime session, and report this fault of ours.",
    Cause.NAN: "Check the inputs and the weights for NaN and infinity.",
    Cause.EARLIER: "Mend the row that it follows from, and check again.",
    Cause.UNEXPLAINED: "Check that the file is this model's, and look at the steps before it.",
}


@dataclass(frozen=True)
class LayerParity:
    """One quantized tensor or output, with the layers before it fed PyTorch's own values."""

    name: str
    kind: str  # "weight", "activation", "rounding", "ranking", "module" or "output"
    verdict: Verdict
    cause: Cause = Cause.NONE
    detail: str = ""
    differing: float | None = None  # the share of codes, rows of weights or output values
    max_steps: int | None = None
    clipped: float | None = None
    # Shares of its values, over twice its range: the bounds lie at a quarter from each end.
    histogram: tuple[float, ...] = field(default=(), repr=False)
    bounds: tuple[float, float] | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.cause]

    @property
    def explanation(self) -> str:
        return ": ".join(filter(None, (self.cause, self.detail)))

    @property
    def warning(self) -> str:
        """For a row that passes, although more than a few values differ."""
        if self.ok and self.cause is Cause.RANKING:
            return (
                f"In {self.name}, {self.detail}. The file picks otherwise than PyTorch, so "
                f"their outputs can differ. {self.remedy}"
            )
        if self.ok and self.detail:
            return f"In {self.name}, {self.detail} from PyTorch's ({self.cause}). {self.remedy}"
        return ""

    def failed(self, cause: Cause, detail: str = "") -> "LayerParity":
        return replace(self, verdict=Verdict.FAIL, cause=cause, detail=detail)


@dataclass(frozen=True)
class ParityReport:
    layers: tuple[LayerParity, ...]
    # What is wrong with the file as a whole.
    findings: tuple[tuple[Verdict, str], ...] = ()
    # The largest difference with the file running on its own values, over the outputs' range.
    free_running_error: float | None = None
    # What was not checked, or may go wrong on another machine. It does not change the verdict.
    warnings: tuple[str, ...] = ()
    # The same as `free_running_error`, between two ways in which PyTorch itself can compute.
    pytorch_noise: float | None = None
    # Whether the file also ran in its target's own runtime. Empty if that is onnxruntime's CPU.
    on_target: str = ""
    # The files that it is about, which `save_html` must not replace.
    _files: tuple[Path, ...] = field(default=(), repr=False, compare=False)

    @property
    def verdict(self) -> Verdict:
        seen = {layer.verdict for layer in self.layers} | {verdict for verdict, _ in self.findings}
        return next((v for v in (Verdict.FAIL, Verdict.INCONCLUSIVE) if v in seen), Verdict.PASS)

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        # Otherwise `assert validate_parity(...)` would always pass.
        return self.ok

    def assert_ok(self) -> None:
        """Raise an AssertionError with the whole report unless it passes."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def headline(self) -> str:
        return printable(self._headline())

    def _headline(self) -> str:
        if problems := [row for row in self.layers if row.verdict is self.verdict and not row.ok]:
            return f"{self.verdict}, first at {problems[0].name}: {problems[0].explanation}"
        if findings := [text for verdict, text in self.findings if verdict is self.verdict]:
            return f"{self.verdict}: {findings[0]}"
        exact = sum(layer.differing == 0 for layer in self.layers)
        ties = f", {len(self.layers) - exact} differ at rounding boundaries only"
        headline = f"pass: {exact} tensors agree{ties if exact < len(self.layers) else ''}"
        if many := [row for row in self.layers if row.warning]:
            worst = max(many, key=lambda row: row.differing or 0)
            headline += f" ({percent(worst.differing)} of {worst.name}: {worst.cause})"
        return headline

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `qonnx verify --json` prints it."""
        return {
            "verdict": str(self.verdict),
            "headline": self.headline(),
            "layers": [{**vars(row), "remedy": row.remedy} for row in self.layers],
            "remarks": self._remarks(),
            "warnings": list(self.warnings),
            "free_running_error": self.free_running_error,
            "pytorch_noise": self.pytorch_noise,
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with the error against depth and each histogram."""
        save({as_output(path): as_page(self.to_dict()).encode()}, inputs=self._files)

    def _repr_html_(self) -> str:
        return as_fragment(self.to_dict())

    def __str__(self) -> str:
        header = "layer", "kind", "differ", "steps", "clipped", "verdict", "cause"
        rows = [
            (
                *(row.name, row.kind, percent(row.differing)),
                *("" if row.max_steps is None else str(row.max_steps), percent(row.clipped)),
                *(row.verdict, row.cause),
            )
            for row in self.layers
        ]
        table = [as_table(header, rows)] if rows else []
        details = [
            printable(f"{row.name}: {row.explanation}")
            for row in self.layers
            if row.detail and not row.ok
        ]
        return wrapped(
            "\n".join([f"Parity: {self.headline()}", *table, *details, *self._remarks()])
        )

    def _remarks(self) -> list[str]:
        lines = [f"{verdict}: {finding}" for verdict, finding in self.findings]
        lines += dict.fromkeys(
            f"For {row.cause}: {row.remedy}" for row in self.layers if not row.ok
        )
        lines += [f"warning: {warning}" for warning in self.warnings]
        lines += filter(None, [self.on_target])
        if self.free_running_error is not None:
            noise = self.pytorch_noise
            own = "" if noise is None else f"; PyTorch's own noise is {noise:.2%}"
            lines.append(
                f"Running freely, outputs differ by up to {self.free_running_error:.2%} of "
                f"their range{own} (reported, not judged)."
            )
        return list(map(printable, lines))


def merged(earlier: ParityReport, count: int, latest: ParityReport) -> ParityReport:
    """One report on `count` batches and one more. Shares are means over the batches."""
    if [row.name for row in earlier.layers] != [row.name for row in latest.layers]:
        return latest if earlier.ok else earlier

    def mean(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else (a * count + b) / (count + 1)

    def largest(a: Any, b: Any) -> Any:
        return max((number for number in (a, b) if number is not None), default=None)

    rows = [
        replace(
            max(
                a,
                b,
                key=lambda row: (
                    list(Verdict).index(row.verdict),
                    bool(row.warning),
                    row.cause is Cause.BIAS_ROUNDING,
                    bool(row.cause),
                ),
            ),
            differing=mean(a.differing, b.differing),
            max_steps=largest(a.max_steps, b.max_steps),
            clipped=mean(a.clipped, b.clipped),
            histogram=tuple(map(mean, a.histogram, b.histogram)),
        )
        for a, b in zip(earlier.layers, latest.layers, strict=True)
    ]
    of_rows = {row.warning for report in (earlier, latest) for row in report.layers}
    warnings = [text for text in earlier.warnings if text not in of_rows]
    return replace(
        earlier,
        warnings=(*warnings, *filter(None, (row.warning for row in rows))),
        layers=tuple(rows),
        findings=tuple(dict.fromkeys(earlier.findings + latest.findings)),
        free_running_error=largest(earlier.free_running_error, latest.free_running_error),
    )
