"""A parity report as HTML, with no script and nothing to fetch."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

from qonnx_core.text import percent, printable

Report = dict[str, Any]

_COLOURS = {"pass": "#2a7fb8", "inconclusive": "#b8860b", "fail": "#d1342b"}
_STYLE = """
.qonnx-report { font: 14px/1.4 system-ui, sans-serif; max-width: 72em; margin: 1em auto; }
.qonnx-report table { border-collapse: collapse; width: 100%; }
.qonnx-report th, .qonnx-report td { padding: 2px 10px; text-align: left; overflow-wrap: anywhere; }
.qonnx-report td:first-child { min-width: 16em; }
.qonnx-report tr { border-bottom: 1px solid #8884; }
.qonnx-report th, .qonnx-report .short { white-space: nowrap; overflow-wrap: normal; }
.qonnx-report svg text { font-size: 11px; fill: currentColor; }
"""
_WIDTH, _HEIGHT, _MARGIN, _DECADES = 1000, 180, 60, 6
# For the names under the bars, which slant: their least distance, and their most letters.
_NAME_PITCH, _NAME_LETTERS = 15, 32


def escape(text: str) -> str:
    return html.escape(printable(text))


def as_page(report: Report) -> str:
    return page_of(f"Parity: {report['verdict']}", _body(report))


def as_fragment(report: Report) -> str:
    return _styled(_body(report))


def page_of(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(title)}</title></head>"
        f"<body>{_styled(body)}</body></html>\n"
    )


def table_of(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Its cells are HTML already."""
    return _table(titles, (f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows))


def _table(titles: Sequence[str], rows: Iterable[str]) -> str:
    return f"<table><tr><th>{'</th><th>'.join(titles)}</th></tr>{''.join(rows)}</table>"


def _styled(body: str) -> str:
    return f'<div class="qonnx-report"><style>{_STYLE}</style>{body}</div>'


def _body(report: Report) -> str:
    titles = "layer", "kind", "differ", "steps", "clipped", "verdict", "cause", "values and bounds"
    return (
        f'<h2 style="color:{_COLOURS[report["verdict"]]}">Parity: {escape(report["headline"])}</h2>'
        + "".join(f"<p>{escape(line)}</p>" for line in report["remarks"])
        + "<h3>Share that differs, by depth</h3>"
        + _error_by_depth(
            [row for row in report["layers"] if row["kind"] != "weight" or row["cause"]]
        )
        + _table(titles, map(_table_row, report["layers"]))
    )


def _error_by_depth(rows: list[Report]) -> str:
    def height(share: float) -> float:
        return _HEIGHT * max(0.0, 1 + math.log10(max(share, 1e-12)) / _DECADES)

    parts = []
    for share in (10.0**-decade for decade in range(_DECADES + 1)):
        y = 10 + _HEIGHT - height(share)
        parts.append(f'<path d="M{_MARGIN} {y:.1f}H{_WIDTH}" stroke="#8884"/>')
        parts.append(
            f'<text x="{_MARGIN - 6}" y="{y + 4:.1f}" text-anchor="end">{100 * share:g}%</text>'
        )
    step = (_WIDTH - _MARGIN) / max(len(rows), 1)
    for index, row in enumerate(rows):
        tall = max(height(_share(row)), 1)
        parts.append(
            f'<rect x="{_MARGIN + index * step:.1f}" y="{10 + _HEIGHT - tall:.1f}" '
            f'width="{0.8 * step:.1f}" height="{tall:.1f}" fill="{_COLOURS[row["verdict"]]}">'
            f"<title>{escape(row['name'])}: {percent(row['differing'])}</title></rect>"
        )
    names = _names_that_fit(rows, step)
    left = 0.0
    for index, name in names.items():
        x = _MARGIN + (index + 0.4) * step
        left = min(left, x - 3.5 * len(name))
        parts.append(
            f'<text transform="translate({x:.1f} {_HEIGHT + 20})rotate(-60)" text-anchor="end">'
            f"{escape(name)}</text>"
        )
    below = 6 * max(map(len, names.values()), default=0)
    box = f"{left:.0f} 0 {_WIDTH - left:.0f} {_HEIGHT + 26 + below}"
    return f'<svg viewBox="{box}" role="img" aria-label="Error by depth">{"".join(parts)}</svg>'


def _share(row: Report) -> float:
    return row["differing"] or (0 if row["verdict"] == "pass" else 1)


def _names_that_fit(rows: list[Report], step: float) -> dict[int, str]:
    """Where bars crowd, those that fail are named first, and then the tallest."""
    names: dict[int, str] = {}
    ranks = [(row["verdict"] == "pass", -_share(row)) for row in rows]
    for index in sorted(range(len(rows)), key=ranks.__getitem__):
        if all(abs(index - other) * step >= _NAME_PITCH for other in names):
            name = rows[index]["name"]
            names[index] = name if len(name) <= _NAME_LETTERS else f"…{name[1 - _NAME_LETTERS :]}"
    return names


def _table_row(row: Report) -> str:
    steps = "" if row["max_steps"] is None else row["max_steps"]
    short = row["kind"], percent(row["differing"]), steps, percent(row["clipped"])
    cause = ": ".join(filter(None, (row["cause"], row["detail"])))
    return (
        f"<tr><td>{escape(row['name'])}</td>"
        + "".join(f'<td class="short">{escape(str(text))}</td>' for text in short)
        + f'<td class="short" style="color:{_COLOURS[row["verdict"]]}">{row["verdict"]}</td>'
        f"<td>{escape(cause)}</td><td>{_histogram(row)}</td></tr>"
    )


def histogram_outline(shares: Sequence[float]) -> str:
    """200 wide and 32 high, on a square-root scale, so that the tails show."""
    step, peak = 200 / len(shares), max(shares)
    outline = "".join(f"V{32 - 32 * math.sqrt(share / peak):.1f}h{step:g}" for share in shares)
    return f'<path d="M0 32{outline}V32Z" fill="#2a7fb8"/>'


def _histogram(row: Report) -> str:
    if not any(shares := row["histogram"]):
        return ""
    labels = "".join(
        f'<text x="{x}" y="44" text-anchor="middle">{bound:.3g}</text>'
        for x, bound in zip((50, 150), row["bounds"] or (), strict=False)
    )
    return (
        f'<svg width="200" height="46" role="img" aria-label="Histogram">'
        f'{histogram_outline(shares)}<path d="M50 0V34M150 0V34" stroke="#d1342b"/>{labels}</svg>'
    )
