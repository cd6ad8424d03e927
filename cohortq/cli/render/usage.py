"""The totals of `cohortq usage`, as a table or as CSV."""

import csv
import io
from collections.abc import Sequence
from unicodedata import normalize

from ...events.values.durations import format_duration
from ...projections.views.accounting import UsageRow
from .tables import one_line, table

_STARTS_OF_FORMULA = ("=", "+", "-", "@")


def usage_table(rows: Sequence[UsageRow], by: str) -> str:
    cells = (
        (
            row["name"],
            f"{row['jobs']:,}",
            _hours(row["cpu_hours"]),
            _hours(row["gpu_hours"]),
            None if row["mean_wait_s"] is None else format_duration(row["mean_wait_s"]),
        )
        for row in rows
    )
    return table((by.partition(":")[0].upper(), "JOBS", "CPU HOURS", "GPU HOURS", "MEAN WAIT"), cells)


def _hours(hours: float) -> str:
    """Small amounts get more digits, so that some seconds of work don't read as none."""
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:,.2f}"


def usage_csv(rows: Sequence[UsageRow]) -> str:
    """Every name is quoted, as a spreadsheet may also split a line at semicolons or tabs."""
    text = io.StringIO()
    text.write(",".join(UsageRow.__annotations__) + "\n")
    writer = csv.DictWriter(text, list(UsageRow.__annotations__), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows({**row, "name": _as_text(row["name"] or "")} for row in rows)
    return text.getvalue()


def _as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run as a formula, and spell out control characters."""
    name = name and one_line(name)
    return f"'{name}" if normalize("NFKC", name).lstrip().startswith(_STARTS_OF_FORMULA) else name
