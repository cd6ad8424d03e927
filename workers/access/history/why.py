"""Why a job waited at some moment, and how its earlier waits went, from the log alone."""

import logging
from math import inf
from typing import Any

from ....events.errors import Refused, unknown
from ....events.ids import WorkloadId
from ....events.moments import LATEST, When, format_time
from ....events.values.arrays import check_index, find_task, job_part
from ....projections.state.cluster import Cluster
from ....services.explain.explain import Explanation, explain
from ....services.explain.one_task import explain_task
from ....services.explain.past_waits import Waits, no_waits, waits_of
from .archive import ARCHIVE_FAULTS
from .history import History, collector_paused

logger = logging.getLogger(__name__)


class Why(Explanation, Waits):
    id: str
    name: str | None
    index: int | None  # If one task of an array was asked about.
    seq: int  # The last event that the answer takes into account.
    time: float  # The moment that was asked for, or else that event's.


def why(history: History, job: str, when: When = LATEST) -> Why:
    cluster = history.state_at(when).cluster
    workload_id, index = _job_or_task(history, cluster, job, when)
    workload, ended = cluster.workloads.get(workload_id), cluster.ended.get(workload_id)
    explanation = explain(cluster, workload_id) if index is None else explain_task(cluster, workload_id, index)
    waits = no_waits()
    name = workload.name if workload else ended and ended.name
    if int(workload_id) > cluster.seq:
        submitted: Any = next(history.events(int(workload_id) - 1))
        name, moment = submitted.get("name"), f"{format_time(submitted['time'])} (event {workload_id})"
        explanation["text"] = f"It had not been submitted yet. That came at {moment}."
    elif int(workload_id) > history.origin_seq():
        # Its past is folded again only up to its last start or requeue. A job that has only waited has no such past.
        last_seq = max(workload.enqueued, *(workload.grants or [0])) if workload and index is None else cluster.seq
        if last_seq > int(workload_id) or workload is None or workload.granted:
            waits = _past_waits(history, workload_id, index, last_seq)
    if (end := waits.get("ended")) and (end["type"] == "workload.ended" or end["type"] == "task.ended"):
        explanation["text"] = f"It has ended: {end['outcome']}. {end.get('reason', '')}".strip()
    time = when.time if when.time < inf else cluster.now
    return {"id": workload_id, "name": name, "index": index, "seq": cluster.seq, "time": time, **explanation, **waits}


def _past_waits(history: History, workload_id: WorkloadId, index: int | None, last_seq: int) -> Waits:
    """How a job's waits up to this event went. Without the archive, its present can still be explained."""
    try:
        with collector_paused():
            before, position = history.snapshot_before(When(seq=int(workload_id) - 1))
            return waits_of(workload_id, before, history.events_until(When(seq=last_seq), position), index)
    except ARCHIVE_FAULTS as fault:
        logger.warning("The job's earlier waits are left out. %s", fault)
        return no_waits()


def _job_or_task(history: History, cluster: Cluster, job: str, when: When) -> tuple[WorkloadId, int | None]:
    if workload_id := cluster.resolve(job):
        return workload_id, None
    latest = cluster if when == LATEST or not find_task(job, str) else history.state_at().cluster
    for state in () if latest.resolve(job) else (cluster, latest):
        if task := find_task(job, state.resolve):
            array = state.array_of(task[0])
            check_index(job_part(job), array.spans if array else None, task[1])
            return task
    return _elsewhere_in_time(history, cluster, job, when), None


def _elsewhere_in_time(history: History, cluster: Cluster, job: str, when: When) -> WorkloadId:
    """The id of a job that ended long before the moment, or came after it."""
    if job.isdecimal():
        event = next(history.events(int(job) - 1), None) if 0 < int(job) < 1 << 53 else None
        if event and event["type"] == "workload.submitted" and event["workload"] == job:
            return event["workload"]
        raise Refused(f"There is no job {job}.")
    latest = cluster if when == LATEST else history.state_at().cluster
    if workload_id := latest.resolve(job):
        return workload_id
    raise unknown("job", job, list(latest.names)[-2000:])
