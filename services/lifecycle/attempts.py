"""What follows when an attempt ends: its task succeeds, is tried again, or fails for good."""

from collections.abc import Callable
from typing import Literal

import orjson

from ...events import log
from ...events.ids import WorkloadId
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.task_sets import TaskSet
from ...projections.state.workloads import Grant, Workload
from ..passes.current import Decider, Pass
from .dependencies import stranded_by
from .endings import EVICTIONS, end_if_done, end_stranded, end_tasks, note_release, requeue_evicted, requeue_tasks, stop

_Budget = Literal["retry", "restart", "nothing"]
# What another attempt spends, by how the last one ended.
_SPENDS: dict[log.Ending | None, _Budget] = {
    None: "retry",
    "timeout": "retry",
    "memory": "retry",
    "unstartable": "retry",
    "lost": "restart",
    "stopped": "restart",  # By a node that is leaving. A stop that we ordered is an eviction, which spends nothing.
    "node_fault": "nothing",
}


def on_task_finished(pass_: Pass, fact: log.TaskFinished) -> None:
    _finish(pass_.cluster, fact, pass_.log_fact)


def finish(decider: Decider, event: log.TaskFinished) -> None:
    """End attempts by a decision, as when their node is lost or external work passes its time limit."""
    _finish(decider.cluster, event, decider.decide)


def _finish(cluster: Cluster, event: log.TaskFinished, record: Callable[[log.TaskFinished], Decider]) -> None:
    """Log the end of attempts, and decide what becomes of their tasks."""
    grant, workload = cluster.grants[event["grant"]], cluster.workloads.get(event["workload"])
    indexes = [index for index in event["indexes"] if grant.tasks[event["workload"], index] != "void"]
    decider = record(event)
    wake_after_release(decider, grant, workload)
    if grant.ranks:  # A gang's attempt goes on until its last rank has exited.
        if grant.failure:
            stop(decider, grant, "failed")
        elif event["rank"] == 0 and workload and "batch" in orjson.loads(workload.program):
            stop(decider, grant, "finished")
        return
    if workload is None or not indexes:
        return
    last = grant.failure or event
    if log.is_success(last) or grant.stopped == "finished":
        if workload.dependants:
            end_stranded(decider, stranded_by(cluster, workload, "succeeded", TaskSet.of(indexes)))
        end_if_done(decider, workload)
    elif grant.stopped in EVICTIONS and (last.get("ending") == "stopped" or grant.shape.two_phase):
        requeue_evicted(decider, workload, indexes, EVICTIONS[grant.stopped])
    elif last.get("ending") == "stopped" and (workload.id, indexes[0]) in grant.requeued_tasks:
        requeue_evicted(decider, workload, indexes, EVICTIONS["requeued"])
    else:
        _try_again(decider, workload, indexes, last)


def finished_unseen(grant: Grant, workload: WorkloadId, indexes: list[int]) -> log.TaskFinished:
    """A `task.finished` with no exit code, for attempts whose end no node will report."""
    return {"type": "task.finished", "grant": grant.id, "workload": workload, "indexes": indexes, "exit_code": None}


def wake_after_release(decider: Decider, grant: Grant, workload: Workload | None) -> None:
    """After tasks have left a grant, wake the work that may start in their place."""
    if not grant.tasks and not grant.stopped:
        note_release(decider, grant)
        decider.pass_.triggers.expire_shields(grant.queue, decider.cause)
    if grant.queue and grant.queue.deleted:
        decider.pass_.triggers.left_deleted_queue(grant.queue, decider.cause)
    if workload and workload.throttle:
        decider.wake(workload.shape)


def _try_again(decider: Decider, workload: Workload, indexes: list[int], last: log.TaskFinished) -> None:
    """Requeue the failed tasks that have a retry or restart left, and fail the others."""
    budget, reason = _SPENDS[last.get("ending")], _describe(workload, last)
    if budget == "nothing":
        if workload.shape.two_phase:  # Its other ranks have run.
            requeue_evicted(decider, workload, indexes, reason)
        else:
            requeue_tasks(decider, workload, indexes, reason, attempted=False)
        return
    again: list[int] = []
    spent: list[int] = []
    for index in indexes:
        past = workload.attempts_of(index)
        left = workload.retries - past.retries if budget == "retry" else workload.restarts - past.restarts
        (again if left > 0 else spent).append(index)
    if again:
        requeue_tasks(decider, workload, again, reason, attempted=True, spends=budget)
    if spent:
        reason += " It has no restart left." if budget == "restart" else ""
        end_tasks(decider, workload, spent, "failed", last["exit_code"], reason)


def _describe(workload: Workload, last: log.TaskFinished) -> str:
    where = f" on {last['node']}" if "node" in last else ""
    if reason := last.get("reason"):
        return reason if reason.endswith((".", "?")) else f"{reason}."
    match last.get("ending"):
        case None:
            return f"It exited with code {last['exit_code']}{where}."
        case "timeout":
            return f"It passed its time limit of {format_duration(workload.shape.requirements.get('time_s', 0))}."
        case "memory":
            return "It passed its memory limit."
        case "unstartable" | "node_fault":
            return f"It couldn't be started{where}."
        case "lost" | "stopped":
            return f"Its process was lost{where}."
