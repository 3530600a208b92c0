"""Lay out tables and lists as plain text."""

import io
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

WIDTH = 100
# In ASCII, which every console and code page can print.
_RULE_UNDER_THE_HEADER = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)


def printable(text: str, keep_lines: bool = False) -> str:
    """With control codes spelled out. In a name from a model, they could rewrite the terminal."""
    if keep_lines:
        return "\n".join(map(printable, text.split("\n")))
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrapped(text: str) -> str:
    """Within `WIDTH` columns, but for a single longer word: a path stays whole, to be copied."""
    return "\n".join(map(_wrapped_line, text.split("\n")))


def _wrapped_line(line: str) -> str:
    if len(line) <= WIDTH:
        return line
    label = re.match(r" +\S.{0,11}?  +", line)
    indent = label.end() if label else len(line) - len(line.lstrip()) + 2
    return textwrap.fill(
        line, WIDTH, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def as_table(header: Sequence[str], rows: Iterable[Sequence[str]], width: int = WIDTH) -> str:
    """Cells that do not fit go on in the next line."""
    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=_RULE_UNDER_THE_HEADER, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=width, markup=False, emoji=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = printable(", ".join(names[:most]))
    return shown + (f" and {len(names) - most} more" if names[most:] else "")


def first_rows(rows: Iterable[tuple[str, str]], most: int = 5) -> Iterator[tuple[str, str]]:
    """The labelled rows that have a text, but only so many in a run with one label."""
    for label, run in itertools.groupby((row for row in rows if row[1]), lambda row: row[0]):
        own = list(run)
        yield from own[:most]
        if own[most:]:
            yield label, f"and {len(own) - most} more"


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.3g}%"
