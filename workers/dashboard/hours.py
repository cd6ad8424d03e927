"""CPU-hours and GPU-hours over time, by user and by queue, as `cohortq usage` counts them."""

import threading
import time
from collections.abc import Sequence
from typing import TypedDict

import orjson

from ...events.codec import Position, position_of
from ...events.moments import When
from ...projections.state.workloads import Workload
from ...projections.views.accounting import UsageRow, UsageTally
from ..access.history import History, LiveHistory
from ..access.history.accounting import start_of_tally
from ..access.history.history import collector_paused
from .times import ShownMoment

MOST_PERIODS = 60
_MINUTE_S, _HOUR_S, _DAY_S = 60, 3600, 86_400
_PERIODS_S = (
    *(1, 5, 15),
    *(minutes * _MINUTE_S for minutes in (1, 5, 15, 30)),
    *(hours * _HOUR_S for hours in (1, 3, 6, 12)),
    *(days * _DAY_S for days in (1, 7, 28, 364)),
)


class HoursHeld(TypedDict):
    """What one user or one queue held in each period."""

    name: str | None
    cpu: list[float]
    gpu: list[float]


class HoursOverTime(TypedDict):
    edges: list[float]  # Each period is between two of these.
    user: list[HoursHeld]
    queue: list[HoursHeld]


class HoursTally:
    """Keeps the latest tally, so that while the periods stay the same, each event is folded only once."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._kept: tuple[UsageTally, list[float], Position, float] | None = None  # And the time that it has reached.
        self._lock = threading.Lock()

    def between(self, since: float, moment: ShownMoment) -> HoursOverTime:
        """The totals up to a moment. They start at the round time before `since`."""
        edges = _edges(since, moment.time)
        with self._lock, collector_paused():
            tally, position = self._resumed(edges, moment.time)
            event = None
            for event in self._history.events_until(When(seq=moment.seq), position):
                tally.apply(event)
            periods = tally.rows(moment.time)
            self._kept = tally, edges, position_of(event) if event else position, moment.time
        begun = max(1, sum(edge < moment.time for edge in edges[:-1]))
        by_user, by_queue = (_totals_by(part, periods[:begun]) for part in (0, 1))
        return {"edges": edges[: begun + 1], "user": by_user, "queue": by_queue}

    def _resumed(self, edges: list[float], until: float) -> tuple[UsageTally, Position]:
        kept, self._kept, history = self._kept, None, self._history
        if kept:
            tally, its_edges, position, reached = kept
            is_in_log = not isinstance(history, LiveHistory) or history.holds(position)
            if its_edges == edges and reached <= until and is_in_log:
                return tally, position
        start = start_of_tally(history, edges[0])
        return UsageTally(start.cluster, _user_and_queue, edges), start.position


def _edges(since: float, until: float) -> list[float]:
    """Round times in the local zone. They go on past `until`, so that a later moment often has the same."""
    period_s = next((each for each in _PERIODS_S if each * MOST_PERIODS >= until - since), _PERIODS_S[-1])
    first = since - (since + time.localtime(since).tm_gmtoff) % period_s
    return [round(first) + number * period_s for number in range(MOST_PERIODS + 2)]


def _user_and_queue(workload: Workload) -> str:
    """One name for both, so that one fold gives the totals by each."""
    return orjson.dumps([workload.user, workload.shape.requirements["queue"]]).decode()


def _totals_by(part: int, periods: Sequence[list[UsageRow]]) -> list[HoursHeld]:
    """Add the rows up by one part of their names. Those with the most GPU-hours, and then CPU-hours, come first."""
    totals: dict[str | None, HoursHeld] = {}
    for number, rows in enumerate(periods):
        for row in rows:
            name = orjson.loads(row["name"])[part] if row["name"] else None
            held = totals.setdefault(name, {"name": name, "cpu": [0] * len(periods), "gpu": [0] * len(periods)})
            held["cpu"][number] += row["cpu_hours"]
            held["gpu"][number] += row["gpu_hours"]
    return sorted(totals.values(), key=lambda held: (-sum(held["gpu"]), -sum(held["cpu"])))
