"""The lines of a summary that any framework can print about what it quantized."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from qonnx_core.algorithms.sqnr import OutputError
from qonnx_core.placement.plan import Plan, PlannedLayer
from qonnx_core.placement.rules import Rule
from qonnx_core.text import listed


def report_lines(
    plan: Plan,
    errors: dict[str, OutputError],
    added_rules: Mapping[str, Rule],
    counts: Mapping[str, int],
) -> Iterator[str]:
    """`added_rules` are keyed as the user would write them. `counts` joins the row "with"."""
    counts = {**counts, **_techniques(plan)}
    rows = {
        "weights": _bits(_levels(each.tied_to or each) for each in plan.layers if each.weight_bits),
        "activations": _bits(activation.max_code + 1 for activation in plan.activations),
        "with": ", ".join(f"{count} {text}" for text, count in counts.items() if count),
        "SQNR": _sqnr(errors),
    }
    yield from (f"  {label:12} {text}" for label, text in rows.items() if text)
    if added_rules:
        short = {k: r.mode if r == Rule(mode=r.mode) else r for k, r in added_rules.items()}
        yield "  To keep the accuracy, it added these rules after yours:"
        yield f"    rules={short!r}"
    if any(layer.saturating_code for layer in plan.layers):
        yield "  Fractions of a bit are given up so that no CPU's integer kernels saturate."


def _levels(layer: PlannedLayer) -> int:
    if layer.saturating_code:
        return min(2**15 // layer.saturating_code, 256)
    return int(2**layer.weight_bits)


def _bits(levels: Iterable[int]) -> str:
    counts = Counter(round(math.log2(count), 1) for count in levels)
    parts = [f"{count} at {bits:g} bits" for bits, count in sorted(counts.items(), reverse=True)]
    return ", ".join(parts) or "none added"


def _techniques(plan: Plan) -> dict[str, int]:
    scaled = {x for x in plan.layers if x.smoothing is not None and (x.smoothing != 1).any()}
    equalized = scaled & {reader for group in plan.channel_groups for reader in group.readers}
    return {
        "dynamic layers": sum(layer.dynamic_code > 0 for layer in plan.layers),
        "smoothed layers": len(scaled - equalized),
        "equalized layers": len(equalized),
        "layers rounded by GPTQ": sum(layer.fitted is not None for layer in plan.layers),
    }


def _sqnr(errors: dict[str, OutputError]) -> str:
    if not errors:
        return "not measured, since the model gave no float output of the same shape as in float"
    parts = []
    for name, error in sorted(errors.items(), key=lambda item: item[1].score):
        centred = f" ({error.centred_sqnr:.1f} without its mean)"
        parts.append(f"{name} {error.sqnr:.1f} dB{centred if error.score < error.sqnr else ''}")
    return listed(parts, 8)
