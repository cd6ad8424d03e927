"""Running totals over the whole log, for metrics. Keys are `WHAT DETAIL OWNER`, as in `ended failed lab`."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...events.log import Event
from ..state.workloads import Workload

WAIT_BOUNDS_S = (0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 86_400)


class Total(NamedTuple):
    what: str
    detail: str
    subject: str  # A queue, or for `wakes` a cohort.
    value: int


def count(totals: Counter[str], event: Event, workload: Workload | None) -> None:
    """Add an event to the totals. `workload` is the unfinished workload that it is about, if any."""
    if event["type"] == "cohort.requeued":
        totals[f"wakes - {event['cohort']}"] += 1
    elif event["type"] == "workload.submitted":
        totals[f"submitted - {event['queue']}"] += 1
    elif workload:
        queue = workload.shape.requirements["queue"]
        if event["type"] == "workload.ended":
            totals[f"ended {event['outcome']} {queue}"] += 1
        elif event["type"] == "task.started" and not event.get("rank"):
            wait_s, tasks = max(0, event["time"] - workload.since), len(event["indexes"])
            totals[f"waits {bisect_left(WAIT_BOUNDS_S, wait_s)} {queue}"] += tasks
            totals[f"waited_ms - {queue}"] += round(wait_s * 1000) * tasks
        elif event["type"] == "task.requeued":
            totals[f"requeued - {queue}"] += len(event["indexes"])
        elif event["type"] == "workload.preempted":
            totals[f"preempted - {queue}"] += 1


def parsed(totals: Mapping[str, int]) -> Iterator[Total]:
    for key, value in sorted(totals.items()):
        what, detail, subject = key.split(" ", 2)
        yield Total(what, detail, subject, value)
