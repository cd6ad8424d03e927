"""Rows as Markdown, and their place in docs/performance.md."""

import platform
import re
import statistics
import subprocess
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import psutil

from cohortq.workers.access.local.server import server_program
from tests.harness import ROOT

from .figures import Row

PAGE = ROOT / "docs" / "performance.md"
HEADINGS = ["work", "unit", "cohortq", "against", "its figure", "ratio", "target", "met"]


def table(rows: Sequence[Row]) -> str:
    """It is aligned, so that it reads in a terminal too. An empty column is left out."""
    columns = [column for column in zip(HEADINGS, *map(_cells, rows), strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    heading, *body = zip(*columns, strict=True)
    lines = [heading, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cells(row: Row) -> list[str]:
    target = row.target and f"{'ratio ' * (row.target.of == 'ratio')}{row.target.side} {_number(row.target.bound)}"
    theirs = _spread(row.theirs) if row.theirs else "skipped" if row.is_incomplete else ""
    ratio = "" if row.ratio is None else _number(row.ratio)
    met = {True: "yes", False: "**no**", None: ""}[row.is_met]
    return [row.work, row.unit, _spread(row.ours), row.against, theirs, ratio, target or "", met]


def _spread(runs: Sequence[float]) -> str:
    median, least, most = map(_number, (statistics.median(runs), min(runs), max(runs)))
    return median if least == most else f"{median} ({least} to {most})"


def _number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def record(name: str, rows: Sequence[Row]) -> None:
    """Replace what is between the page's marks for this benchmark, and nothing else."""
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    figures = f"{table(rows)}\n\n"
    if name == "peers":
        from .chart import draw

        draw(rows, PAGE.with_suffix(".svg"))
        figures = f"![How many times better cohortq does than each peer]({PAGE.stem}.svg)\n\n{figures}"
    PAGE.write_text(marked.sub(lambda _: f"{figures}{_circumstances()}\n", PAGE.read_text()))


def _circumstances() -> str:
    cores, memory_gib = len(psutil.Process().cpu_affinity()), psutil.virtual_memory().total / 2**30
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    server, _, version, *_ = subprocess.check_output([server_program(), "--version"], text=True).split()
    return (
        f"Measured on {date.today()}: {cores} cores of {models[0]}, {memory_gib:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {server} {version.removeprefix('v=')}."
    )
