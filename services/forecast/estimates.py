"""What a forecast holds, and what it says of one job. This is apart from the core, which is slow to import."""

from typing import Literal, TypedDict

from ...events.ids import WorkloadId
from ...events.moments import format_time
from ...events.values.durations import format_duration

Hindrance = Literal["held", "futures", "never", "fails", "not_waiting"]

_NO_START: dict[Hindrance, str] = {
    "held": "it is on hold, or its queue admits nothing",
    "futures": "the scheduler doesn't see the calls that it waits for",
    "never": "it couldn't start with the present nodes and quotas, even if nothing else ran",
    "fails": "it is expected to fail or be cancelled before it starts",
    "not_waiting": "it no longer waits",
}


class Forecast(TypedDict):
    """How the work in a cluster is expected to go, if nothing more is submitted. Times are seconds since the epoch."""

    made_at: float
    cut_at: float | None  # The time that it had reached when its budget ran out, if that happened.
    starts: dict[WorkloadId, float]  # Of the next task of each job that waits.
    ends: dict[WorkloadId, float]
    places: dict[WorkloadId, int]  # In which order the waiting jobs of each queue start, counting from 1.
    hindrances: dict[WorkloadId, Hindrance]  # Why a job has no start, where the budget isn't the cause.


class StartEstimate(TypedDict):
    expected_start: float | None
    place_in_line: int | None
    estimate: str | None  # The two in words, or why there is no expected start. None for a job that doesn't wait.


def no_estimate() -> StartEstimate:
    """That of a job which doesn't wait."""
    return {"expected_start": None, "place_in_line": None, "estimate": None}


def estimate_for(forecast: Forecast, workload_id: WorkloadId) -> StartEstimate:
    """What a forecast says of a job that waits."""
    start, place = forecast["starts"].get(workload_id), forecast["places"].get(workload_id)
    in_line = f"It is number {place:,} in line. " if place else ""
    if start is None:
        text = f"{in_line}There is no estimate of its start, as {_why_no_start(forecast, workload_id)}."
    else:
        wait_s = start - forecast["made_at"]
        when = f"in about {format_duration(wait_s)}, at {format_time(start)}" if wait_s >= 1 else "at any moment"
        text = f"{in_line}It is expected to start {when}. That is an estimate, from time limits and past run times."
    return {"expected_start": start, "place_in_line": place, "estimate": text}


def _why_no_start(forecast: Forecast, workload_id: WorkloadId) -> str:
    if hindrance := forecast["hindrances"].get(workload_id):
        return _NO_START[hindrance]
    if (cut_at := forecast["cut_at"]) is not None:
        return f"too much happens before it to work that out. It isn't expected before {format_time(cut_at)}"
    return "it would still wait after all the work that can run has ended"
