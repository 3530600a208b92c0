"""Groups of horizontal bars, as SVG."""

from html import escape

_COLOURS = ("#0b6bcb", "#9aa5b1", "#e0a030")
_LEFT, _WIDTH, _TOP, _BAR, _GAP = 150, 560, 62, 11, 9


def bar_chart(title: str, groups: dict[str, dict[str, tuple[float, str]]]) -> str:
    """Each group has the same series, and each bar a ratio and a remark. A line marks 1."""
    series = list(next(iter(groups.values())))
    scale = _WIDTH / max(value for bars in groups.values() for value, _ in bars.values())
    pitch = len(series) * _BAR + _GAP
    height = _TOP + len(groups) * pitch

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    def bar(x: float, y: float, width: float, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{_BAR - 1}" fill="{colour}"/>'

    parts = [text(_LEFT, 20, title, 'font-size="15" font-weight="bold"')]
    for index, (name, colour) in enumerate(zip(series, _COLOURS, strict=True)):
        parts += [bar(x := _LEFT + 150 * index, 34, _BAR, colour), text(x + 16, 43, name)]
    for row, (name, bars) in enumerate(groups.items()):
        top = _TOP + row * pitch
        parts.append(text(_LEFT - 8, top + pitch / 2, name, 'text-anchor="end"'))
        for index, ((value, remark), colour) in enumerate(
            zip(bars.values(), _COLOURS, strict=True)
        ):
            y = top + index * _BAR
            parts.append(bar(_LEFT, y, value * scale, colour))
            parts.append(
                text(_LEFT + value * scale + 4, y + 9, f"{value:.1f}x, {remark}", 'font-size="10"')
            )
    parts.append(
        f'<path d="M{_LEFT + scale:.0f} {_TOP - 6}V{height}" stroke="#333" stroke-dasharray="3"/>'
    )
    size = f'width="{_LEFT + _WIDTH + 110}" height="{height + 6}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
