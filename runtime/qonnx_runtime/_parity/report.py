"""The outcome of a parity check."""

import enum
from dataclasses import dataclass

from qonnx_runtime._tables import as_table


class Verdict(enum.StrEnum):
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"


@dataclass(frozen=True)
class LayerParity:
    """One quantized tensor or output, with the layers before it fed PyTorch's own values."""

    name: str
    kind: str  # "weight", "activation", "rounding" or "output"
    verdict: Verdict
    cause: str = ""
    differing: float | None = None  # the share of codes, rows of weights or output values
    max_steps: int | None = None

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS


@dataclass(frozen=True)
class ParityReport:
    layers: tuple[LayerParity, ...]
    # What is wrong with the file as a whole.
    findings: tuple[tuple[Verdict, str], ...] = ()
    # The largest difference with the file running on its own values, over the outputs' range.
    free_running_error: float | None = None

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

    def headline(self) -> str:
        if problems := [layer for layer in self.layers if not layer.ok]:
            return f"{self.verdict}, first at {problems[0].name}: {problems[0].cause}"
        if self.findings:
            return f"{self.verdict}: {self.findings[0][1]}"
        exact = sum(layer.differing == 0 for layer in self.layers)
        ties = f", {len(self.layers) - exact} differ at rounding boundaries only"
        return f"pass: {exact} tensors agree{ties if exact < len(self.layers) else ''}"

    def __str__(self) -> str:
        rows = []
        for layer in self.layers:
            share = "" if layer.differing is None else f"{100 * layer.differing:.3g}%"
            steps = "" if layer.max_steps is None else str(layer.max_steps)
            rows.append((layer.name, layer.kind, share, steps, layer.verdict, layer.cause))
        lines = [f"Parity: {self.headline()}"]
        if self.layers:
            lines.append(as_table(("layer", "kind", "differ", "steps", "verdict", "cause"), rows))
        lines += [f"{verdict}: {finding}" for verdict, finding in self.findings]
        if self.free_running_error is not None:
            lines.append(
                f"Running freely, outputs differ by up to {self.free_running_error:.2%} of "
                "their range (reported, not judged)."
            )
        return "\n".join(lines)
