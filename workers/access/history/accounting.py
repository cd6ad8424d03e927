"""Totalling who held what over a stretch of a cluster's history."""

from collections.abc import Sequence
from math import inf, nextafter

from ....events.moments import Expired, When
from ....projections.snapshot import Snapshot
from ....projections.views.accounting import RowNameOf, UsageRow, UsageTally, first_needed_seq
from .history import History


def tally_usage(
    history: History, row_name_of: RowNameOf, edges: Sequence[float], now: float | None
) -> list[list[UsageRow]]:
    """The totals of each period between two of `edges`. What the history no longer has is left out.

    Work that runs at the log's end counts up to `now`, or with None, as for an export, up to the last event.
    """
    start = start_of_tally(history, edges[0])
    tally = UsageTally(start.cluster, row_name_of, edges)
    for event in history.events(start.position):
        if event["time"] >= edges[-1]:
            return tally.rows(edges[-1])
        tally.apply(event)
    return tally.rows(max(now or 0, tally.cluster.now))


def start_of_tally(history: History, since: float) -> Snapshot:
    """The latest stored state from which the totals since a time come out exact, or else the earliest."""
    try:
        start = history.snapshot_before(When(time=nextafter(since, -inf)))  # Jobs that start at `since` count too.
        needed_seq = first_needed_seq(start.cluster)
        return start if needed_seq > start.position.seq else history.snapshot_before(When(seq=needed_seq - 1))
    except Expired:
        return history.origin()
