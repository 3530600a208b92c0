"""Lay out tables and lists as plain text."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

# In ASCII, which every console and code page can print.
_RULE_UNDER_THE_HEADER = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)


def printable(text: str, keep_lines: bool = False) -> str:
    """With control codes spelled out. In a name from a model, they could rewrite the terminal."""
    if keep_lines:
        return "\n".join(map(printable, text.split("\n")))
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = Table(*header, box=_RULE_UNDER_THE_HEADER)
    for row in rows:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=200, markup=False, emoji=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = printable(", ".join(names[:most]))
    return shown + (f" and {len(names) - most} more" if names[most:] else "")


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.3g}%"
