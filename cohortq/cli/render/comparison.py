"""What `cohortq replay --with` prints for people."""

import textwrap
from collections.abc import Iterator, Sequence

from ...events.values.durations import format_duration
from ...services.replay.whatif import Comparison
from ...services.replay.whatif.tally import QueueSummary
from .tables import table

_HEADERS = ("QUEUE", "", "STARTED", "NEVER", "MEAN WAIT", "P95", "WORST", "PREEMPTIONS", "UTILISATION")


def comparison_text(comparison: Comparison) -> str:
    took, would_take = (format_duration(comparison[side]["makespan_s"]) for side in ("happened", "what_if"))
    order = "the same" if comparison["same_order"] else "another"
    unstarted, would_not_start = (
        sum(queue["never_started"] for queue in comparison[side]["queues"].values()) for side in ("happened", "what_if")
    )
    if (more := would_not_start - unstarted) > 0:
        outcome = f"{more:,} more of its tasks would never start, so the times don't compare."
    else:
        outcome = f"It would take {would_take}, admitted in {order} order."
    notes = [f"The work took {took}. {outcome}", *comparison["notes"]]
    return "\n".join([table(_HEADERS, _rows(comparison)), "", *(textwrap.fill(note, 100) for note in notes)])


def _rows(comparison: Comparison) -> Iterator[Sequence[object]]:
    happened, what_if = comparison["happened"]["queues"], comparison["what_if"]["queues"]
    for queue in sorted(happened | what_if):
        yield queue, "happened", *_cells(happened.get(queue))
        yield " ", "what if", *_cells(what_if.get(queue))


def _cells(result: QueueSummary | None) -> Sequence[object]:
    if result is None:
        return [None] * (len(_HEADERS) - 2)
    waits_s = result["mean_wait_s"], result["p95_wait_s"], result["worst_wait_s"]
    return (
        f"{result['started']:,}",
        f"{result['never_started']:,}",
        *(None if wait_s is None else format_duration(wait_s) for wait_s in waits_s),
        result["preemptions"],
        ", ".join(f"{share:.0%} {resource}" for resource, share in result["utilisation"].items()),
    )
