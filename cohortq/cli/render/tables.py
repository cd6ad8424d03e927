"""Tables that fit a terminal's width, and are whole and plain in a pipe.

They are laid out by hand, as importing a library for it would slow the start of every `list`.
"""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from unicodedata import combining, east_asian_width

import click

from .terminal import inert

_GAP = "  "
_NARROWEST = 8
_COLOURS = {
    "running": "cyan",
    "pending": "yellow",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "bright_black",
    "ready": "green",
    "cordoned": "yellow",
    "unreachable": "yellow",
    "dead": "red",
}


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], optional: Collection[str] = ()) -> str:
    """Text for stdout. None is shown as a dash, and a column named STATE is coloured.

    To save room in a terminal, an `optional` column is left out there if it has only dashes and zeros.
    """
    lines = [list(headers), *([one_line(cell) for cell in row] for row in rows)]
    if optional and sys.stdout.isatty():
        kept = [header not in optional or not {*cells} <= {"-", "0"} for header, *cells in zip(*lines, strict=True)]
        lines = [list(compress(line, kept)) for line in lines]
        headers = lines[0]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    if sys.stdout.isatty():
        widths = _narrowed(widths, shutil.get_terminal_size().columns - len(_GAP) * (len(widths) - 1))
    laid_out = []
    for number, line in enumerate(lines):
        cells = []
        for header, text, width in zip(headers, line, widths, strict=True):
            shown = _cut(text, width)
            colour = _COLOURS.get(text) if header == "STATE" else None
            cells.append(_styled(shown, colour, bold=number == 0) + " " * (width - _width(shown)))
        laid_out.append(_GAP.join(cells).rstrip())
    return "\n".join(laid_out)


def fields(pairs: Iterable[tuple[str, object]]) -> str:
    """Labelled values, one a line and never cut. Those that are None are left out."""
    shown = [(label, one_line(value)) for label, value in pairs if value is not None]
    width = max(len(label) for label, _ in shown)
    return "\n".join(_styled(label.ljust(width), bold=True) + _GAP + value for label, value in shown)


def _styled(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    if (colour or bold) and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return click.style(text, fg=colour, bold=bold or None)
    return text


def one_line(cell: object) -> str:
    return "-" if cell is None or cell == "" else inert(str(cell)).replace("\n", "\\n").replace("\t", "\\t")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(each) else 2 if east_asian_width(each) in "WF" else 1 for each in text)


def _narrowed(widths: list[int], room: int) -> list[int]:
    """Cut the widest columns first, to one common width. If even that can't fit, nothing is cut, and lines wrap."""
    cap = min(max(widths), room)
    while cap > _NARROWEST and sum(min(width, cap) for width in widths) > room:
        cap -= 1
    cut = [min(width, max(cap, _NARROWEST)) for width in widths]
    return cut if sum(cut) <= room else widths


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[:width]
    while _width(text) >= width:
        text = text[:-1]
    return text + "…"
