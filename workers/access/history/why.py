"""Why a job waited at some moment, and how its earlier waits went."""

import logging
import time
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from ....events.errors import Refused
from ....events.ids import WorkloadId
from ....events.moments import LATEST, When, format_time
from ....events.values.arrays import find_task, named_index
from ....projections.state.cluster import Cluster
from ....services.explain.past_waits import Waits, no_waits, waits_of
from ....services.standing import Standing, standing_of
from .archive import ARCHIVE_FAULTS
from .history import History, collector_paused
from .live import LiveHistory
from .present import standing_from_projector

logger = logging.getLogger(__name__)


class Why(Standing, Waits):
    """All that `why` says of a job."""


def why(history: History, job: str, when: When = LATEST, user: str | None = None) -> Why:
    """Explain the job that a user means by `job`."""
    standing = _standing(history, job, when, user)
    workload_id, past_until, waits = standing["id"], standing.pop("past_until", None), no_waits()
    if (actor := standing.pop("actor", None)) and isinstance(history, LiveHistory) and when == LATEST:
        from .actor_calls import awaited_by_calls  # Here, as what reads calls is slow to import.

        standing["text"] += awaited_by_calls(history, *actor)
    if when.time < inf:
        standing["time"] = when.time
    if int(workload_id) > standing["seq"]:
        submitted: Any = next(history.events(int(workload_id) - 1))
        moment = f"{format_time(submitted['time'])} (event {workload_id})"
        standing["name"] = submitted.get("name")
        standing["text"] = f"It had not been submitted yet. That came at {moment}."
    elif past_until and int(workload_id) > history.origin_seq():
        waits = _past_waits(history, workload_id, standing["index"], past_until)
    if (end := waits.get("ended")) and (end["type"] == "workload.ended" or end["type"] == "task.ended"):
        standing["text"] = f"It has ended: {end['outcome']}. {end.get('reason', '')}".strip()
    return {**standing, **waits}


def _standing(history: History, job: str, when: When, user: str | None) -> Standing:
    link = history.link if isinstance(history, LiveHistory) and when == LATEST else None
    if link and (standing := standing_from_projector(link, job, user)):
        return standing
    with collector_paused():
        cluster = _state_for(history, job, when, user)
        now = when.time if when.time < inf else time.time() if link else cluster.now
        return standing_of(cluster, *_job_or_task(history, cluster, job, when, user), now)


def _state_for(history: History, job: str, when: When, user: str | None) -> Cluster:
    """A snapshot of format 1 has nothing of an array's tasks that had ended, so those are folded from the log."""
    cluster = history.state_at(when).cluster
    if cluster.resolve(job, user) or not (task := find_task(job, partial(cluster.resolve, user=user))):
        return cluster
    array, before = cluster.array_of(task[0]), int(task[0]) - 1
    with suppress(*ARCHIVE_FAULTS):
        if before >= history.origin_seq() and next(history.events(before)).get("array") != (array and array.spans):
            return history.state_at(when, folded_from=When(seq=before)).cluster
    return cluster


def _past_waits(history: History, workload_id: WorkloadId, index: int | None, last_seq: int) -> Waits:
    """How a job's waits up to this event went. Without the archive, its present can still be explained."""
    try:
        with collector_paused():
            before, position = history.snapshot_before(When(seq=int(workload_id) - 1))
            return waits_of(workload_id, before, history.events_until(When(seq=last_seq), position), index)
    except ARCHIVE_FAULTS as fault:
        logger.warning("The job's earlier waits are left out. %s", fault)
        return no_waits()


def _job_or_task(
    history: History, cluster: Cluster, job: str, when: When, user: str | None
) -> tuple[WorkloadId, int | None]:
    if workload_id := cluster.resolve(job, user):
        return workload_id, None
    latest = cluster if when == LATEST or not find_task(job, str) else history.state_at().cluster
    for state in () if latest.resolve(job, user) else (cluster, latest):
        if task := find_task(job, partial(state.resolve, user=user)):
            array = state.array_of(task[0])
            return task[0], named_index(job, array.spans if array else None, task[1])
    return _elsewhere_in_time(history, cluster, job, when, user), None


def _elsewhere_in_time(history: History, cluster: Cluster, job: str, when: When, user: str | None) -> WorkloadId:
    """The id of a job that ended long before the moment, or came after it."""
    if job.isdecimal():
        event = next(history.events(int(job) - 1), None) if 0 < int(job) < 1 << 53 else None
        if event and event["type"] == "workload.submitted" and event["workload"] == job:
            return event["workload"]
        raise Refused(f"There is no job {job}.")
    latest = cluster if when == LATEST else history.state_at().cluster
    return latest.known_job(job, user)
