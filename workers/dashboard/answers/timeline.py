"""The page Timeline."""

import re
from collections.abc import Iterator
from dataclasses import fields
from math import inf
from typing import cast

from ....services.upcoming import ExpectedRun, Upcoming
from ..charts import Bar
from ..query import Query
from ..source import LONGEST_LEAD_IN_EVENTS

BARS_SHOWN = 2000
ROWS_SHOWN = 100
_BAR_FIELDS = [field.name for field in fields(Bar)]


def list_bars(query: Query) -> dict[str, object]:
    """The latest bars that match, between the times `from` and `to`, and the nodes that they are drawn on."""
    source, since, until = query.source, query.number("from"), query.number("to")
    earliest, latest, node = -inf if since is None else since, inf if until is None else until, query["node"]
    if since is not None and since < query.moment.time:
        lead_in = query.moment.seq - source.seq_at(since)
    else:
        lead_in = LONGEST_LEAD_IN_EVENTS if query.words else 0
    is_filtered = bool(query.queues or query.user or query.labels or query.words)
    with source.folded(query.moment, lead_in) as folded:
        found = [
            bar
            for bar in folded.timeline.latest_first()
            if bar.start <= latest and (bar.end or inf) >= earliest and (not node or node == bar.node)
            if not is_filtered or (query.keeps(bar.queue, bar.user, bar.labels) and query.finds(_texts(bar)))
        ]
        bars, known = found[:BARS_SHOWN], folded.cluster.nodes.by_name
        matching = [name for name in known if not is_filtered or (query.words and query.finds([name]))]
        names = sorted({bar.node for bar in bars} | {name for name in matching if node in ("", name)}, key=_in_order)
        rows = {name: known[name].windows if name in known else () for name in names[:ROWS_SHOWN]}
        return {
            "bars": [_as_drawn(bar) for bar in bars if bar.node in rows],
            "bars_left_out": len(found) - len(bars),
            "nodes": [
                {"name": name, "maintenance": [(each.starts_at, each.end_if_any, each.reason) for each in windows]}
                for name, windows in rows.items()
            ],
            "nodes_left_out": len(names) - len(rows),
            "read_since": folded.start_time if folded.start_seq > source.history.origin_seq() else None,
            "queues": sorted({*folded.cluster.quotas.queues, *folded.cluster.quotas.local_queues}),
        }


def what_comes_next(query: Query) -> dict[str, object]:
    upcoming = cast(Upcoming, query.source.ask({"about": "upcoming"}, query.moment))

    def is_wanted(run: ExpectedRun) -> bool:
        texts = run["job"], run["label"], run["queue"], run["user"], *run["nodes"]
        return query.keeps(run["queue"], run["user"], run["labels"]) and query.finds(texts)

    return {
        "ends": upcoming["ends"],
        "reservations": list(filter(is_wanted, upcoming["reservations"])),
        "starts": list(filter(is_wanted, upcoming["starts"])),
        "starts_left_out": upcoming["waiting"] - len(upcoming["starts"]),
    }


def _as_drawn(bar: Bar) -> dict[str, object]:
    """A bar may stand for thousands of calls, so the page is only told how many."""
    return {name: getattr(bar, name) for name in _BAR_FIELDS} | {"other_jobs": len(bar.other_jobs)}


def _texts(bar: Bar) -> Iterator[str | None]:
    yield from (bar.job, bar.label, bar.queue, bar.user, bar.node, *bar.other_jobs)
    yield bar.fate or ("running" if bar.end is None else None)
    yield from (f"{key}={value}" for key, value in (bar.labels or {}).items())


def _in_order(name: str) -> list[str]:
    """Sorts `n2` before `n10`."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"([0-9]+)", name)]
