"""Expected starts, for `list --start` and for someone who waits for a job."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf

import redis

from ...events.errors import CohortqError
from ...events.ids import WorkloadId
from ...events.transport.connection import Link
from ...projections.views.records import WorkloadRecord
from ...services.forecast.estimates import StartEstimate, estimate_for, no_estimate
from .terminal import notice

FIRST_AFTER_S = 1.0  # A shorter wait is not worth a forecast.
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 60.0, 600.0  # Between two forecasts.
NOTABLE_SHARE = 0.25  # A new estimate is told if it differs by this share of the wait that was left, and by a minute.


def estimates_of(link: Link, records: Sequence[WorkloadRecord]) -> dict[str, StartEstimate]:
    """An estimate for each job, by id, all from one forecast."""
    from ...workers.access.history.present import forecast_now  # Here, as it would slow every `list`.

    estimates: dict[str, StartEstimate] = dict.fromkeys((record["id"] for record in records), no_estimate())
    if waiting := [record["id"] for record in records if "waits" in record and record["waits"]["reason"]]:
        forecast = forecast_now(link, waiting)
        estimates.update((job, estimate_for(forecast, WorkloadId(job))) for job in waiting)
    return estimates


def notes_on(estimates: Mapping[str, StartEstimate]) -> Iterator[str]:
    """What to say below a table of expected starts."""
    starts = [each["expected_start"] for each in estimates.values() if each["estimate"]]
    if any(starts):
        yield "Expected starts are estimates, from time limits and past run times. Later submissions may go first."
    if None in starts:
        yield "Where the start is unknown, `cohortq why JOB` says why there is no estimate."


def tell_expected_start(link: Link, workload_id: str) -> threading.Thread:
    """Start a thread that prints a job's expected start, and again if that moves far, for as long as the job waits."""
    thread = threading.Thread(target=_keep_telling, args=(link, WorkloadId(workload_id)), daemon=True)
    thread.start()
    return thread


def _keep_telling(link: Link, workload_id: WorkloadId) -> None:
    time.sleep(FIRST_AFTER_S)
    from ...workers.access.history.present import forecast_from_projector  # Here, as few jobs wait this long.

    told: float | None = None  # Infinite once it was told that there is no estimate.
    while True:
        left_s = 0.0
        with suppress(redis.RedisError, CohortqError):  # The thread that follows the job reports an outage.
            if forecast := forecast_from_projector(link, [workload_id]):
                if forecast["hindrances"].get(workload_id) == "not_waiting":
                    return
                start, now = forecast["starts"].get(workload_id, inf), forecast["made_at"]
                if told is None or has_moved_far(told, start, now):
                    notice(estimate_for(forecast, workload_id)["estimate"] or "")
                    told = start
                left_s = start - now
        time.sleep(min(max(left_s, SHORTEST_PAUSE_S), LONGEST_PAUSE_S))


def has_moved_far(told: float, start: float, now: float) -> bool:
    return start != told and abs(start - told) > max(SHORTEST_PAUSE_S, NOTABLE_SHARE * (min(start, told) - now))
