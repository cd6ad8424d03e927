"""The format strings of `squeue` and `sinfo`: `%.18i %9P` for --format, and `JobID:.18,Partition` for --Format."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from ..events.errors import Refused, suggestion
from .command_line import SlurmOptions

Row = TypeVar("Row")

_LONG_WIDTH = 20
_CLOCK = re.compile(r"[-0-9]+(:[0-9]{2}){1,2}")  # As in Slurm, a duration is never cut to fit.


class Column(NamedTuple, Generic[Row]):
    heading: str
    text: Callable[[Row], str]
    width: int = 0  # With none, a cell is as wide as its text.
    right: bool = False
    before: str = ""
    after: str = ""

    def cell(self, text: str) -> str:
        if self.width and not _CLOCK.fullmatch(text):
            text = text[: self.width]
        return self.before + (text.rjust if self.right else text.ljust)(self.width) + self.after


def columns_by_name(spelt: Iterable[tuple[str, Callable[[Row], str]]]) -> dict[str, Column[Row]]:
    """Index columns that are spelt as `HEADING letter LongName…`, by their letters and their names in lower case."""
    return {
        name if len(name) == 1 else name.lower(): Column(spelling.split()[0], text)
        for spelling, text in spelt
        for name in spelling.split()[1:]
    }


def chosen_columns(options: SlurmOptions, default: str, known: Mapping[str, Column[Row]]) -> list[Column[Row]]:
    if "Format" in options:
        return [_long_column(written, known) for written in options["Format"].split(",") if written]
    written = options.get("format", default)
    if written == "%all":
        written = "|".join(f"%{name}" for name in known if len(name) == 1)
    columns, before = [], ""
    for text, right, width, letter in re.findall(r"((?:[^%]|%%)+)|%(\.?)-?([0-9]{0,4})(.?)", written, re.DOTALL):
        if text:
            before = text.replace("%%", "%")
        elif letter in known:
            columns.append(known[letter]._replace(width=int(width or 0), right=bool(right), before=before))
            before = ""
        else:
            raise Refused(f"--format: %{letter} is not supported.")
    return [*columns, Column("", lambda _: "", before=before)]


def _long_column(written: str, known: Mapping[str, Column[Row]]) -> Column[Row]:
    name, colon, form = written.partition(":")
    if len(name) < 2 or name.lower() not in known:
        raise Refused(f"--Format: {name[:80]!r} is not supported.{suggestion(name.lower(), known, 0.7)}")
    right, width, after = re.findall(r"(\.?)([0-9]{0,4})(.*)", form, re.DOTALL)[0]
    return known[name.lower()]._replace(width=int(width or 0) if colon else _LONG_WIDTH, right=bool(right), after=after)


def sort_rows(rows: list[Row], written: str, known: Mapping[str, Column[Row]]) -> None:
    """Sort as --sort says, such as `P,-t`. The numbers in a text are compared as numbers."""
    for key in reversed(written.split(",")):
        if (name := key.lstrip("+-#")) not in known:
            raise Refused(f"--sort: {key[:80]!r} is not supported. Name a column by its letter in --format.")
        text = known[name].text
        rows.sort(key=lambda row: _natural(text(row)), reverse=key.startswith("-"))


def _natural(text: str) -> tuple[int, list[str]]:
    parts = re.split(r"([0-9]+)", text)
    return len(parts), [part.zfill(30) if part.isdecimal() else part for part in parts]


def table_lines(columns: list[Column[Row]], rows: Iterable[Row], options: SlurmOptions) -> Iterable[str]:
    if "noheader" not in options:
        yield "".join(column.cell(column.heading) for column in columns)
    for row in rows:
        yield "".join(column.cell(column.text(row)) for column in columns)
