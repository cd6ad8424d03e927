"""How tasks and workloads get their outcome, and how grants are stopped. Either can lead to the other."""

from collections import deque
from typing import Literal

from ...events import log
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Grant, Workload
from ..passes.current import Decider
from .launch import by_node

# The stops after which work runs again at no cost to it, and what its owner is told.
EVICTIONS: dict[log.StopReason | None, str] = {
    "preempted": "It was preempted.",
    "drained": "Its node or queue was drained.",
    "returned": "Its group gave up its bundle.",
}


def stop(decider: Decider, grant: Grant, reason: log.StopReason, by: Workload | None = None, rule: str = "") -> None:
    """Take a grant out of the books, and have its processes ended. `by` is the workload that preempts it."""
    if grant.stopped:
        return
    for member in work_in(decider.cluster, grant):
        stop(decider, member, "returned")
    if by or grant.launched:
        decider.pass_.triggers.released(grant, decider.cause)
    if by:
        decider.decide(
            {
                "type": "workload.preempted",
                "grant": grant.id,
                "workload": grant.workload,
                "reason": reason,
                "by": by.id,
                "rule": rule,
            }
        )
    elif grant.launched:
        decider.decide({"type": "grant.stopped", "grant": grant.id, "workload": grant.workload, "reason": reason})
    if grant.launched:
        for node in by_node(grant, list(range(len(grant.placements)))):
            decider.pass_.order(node, {"order": "stop", "grant": grant.id})
    else:
        abandon(decider, grant, EVICTIONS.get(reason, "It was stopped."))


def work_in(cluster: Cluster, group: Grant, bundles: list[int] | None = None) -> list[Grant]:
    """The grants that run in a group, or in some of its bundles."""
    workload = cluster.workloads.get(group.workload)
    if not (workload and workload.members):
        return []
    grants = {grant: None for member in workload.members for grant in (cluster.workloads[member].grants or {}).values()}
    return [
        grant
        for grant in grants
        if not grant.stopped
        and (bundles is None or any(each and each.in_bundle in bundles for each in grant.placements))
    ]


def abandon(decider: Decider, grant: Grant, reason: str) -> None:
    """End a grant that has no process. Its tasks wait again."""
    if not grant.stopped:
        decider.pass_.triggers.released(grant, decider.cause)
    if grant.shape.two_phase:
        return_bundles(
            decider, grant, [number for number, placement in enumerate(grant.placements) if placement], reason
        )
    [((workload_id, index), state)] = grant.tasks.items()  # It has one task, as only a launched grant becomes a lease.
    decider.decide({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
    if state == "granted":
        requeue_tasks(decider, decider.cluster.workloads[workload_id], [index], reason, attempted=False)
    elif state == "started":
        requeue_evicted(decider, decider.cluster.workloads[workload_id], [index], reason)


def return_bundles(decider: Decider, grant: Grant, bundles: list[int], reason: str) -> None:
    if not bundles:
        return
    for node, numbers in by_node(grant, bundles).items():
        decider.pass_.triggers.room_freed.setdefault(node, decider.cause)
        decider.pass_.order(node, {"order": "return", "grant": grant.id, "bundles": numbers})
    decider.decide(
        {"type": "bundle.returned", "grant": grant.id, "workload": grant.workload, "bundles": bundles, "reason": reason}
    )


def requeue_evicted(decider: Decider, workload: Workload, indexes: list[int], reason: str) -> None:
    """Have tasks that were stopped for others' sake wait again, unless they may never start twice."""
    if workload.restarts:
        requeue_tasks(decider, workload, indexes, reason, attempted=True)
    else:
        end_tasks(decider, workload, indexes, "failed", None, f"{reason} With restarts at 0, it never starts twice.")


def requeue_tasks(
    decider: Decider,
    workload: Workload,
    indexes: list[int],
    reason: str,
    attempted: bool,
    spends: Literal["retry", "restart"] | None = None,
) -> None:
    event: log.TaskRequeued = {
        "type": "task.requeued",
        "workload": workload.id,
        "indexes": indexes,
        "reason": reason,
        "attempted": attempted,
    }
    if spends:
        event["spends"] = spends
    decider.pass_.triggers.leaving_line(workload, decider.cause)
    decider.decide(event)
    decider.wake(workload.shape)


def end_tasks(
    decider: Decider, workload: Workload, indexes: list[int], outcome: log.Outcome, exit_code: int | None, reason: str
) -> None:
    decider.pass_.triggers.leaving_line(workload, decider.cause)
    decider.decide(
        {
            "type": "task.ended",
            "workload": workload.id,
            "indexes": indexes,
            "outcome": outcome,
            "exit_code": exit_code,
            "reason": reason,
        }
    )
    if outcome == "cancelled":
        _stop_void_tasks(decider, workload, indexes)
    end_if_done(decider, workload)


def end_if_done(decider: Decider, workload: Workload) -> None:
    if not workload.unfinished:
        end_workload(decider, workload, *(workload.failure or ("succeeded", 0, "")))


def end_workload(
    decider: Decider, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str
) -> None:
    """End a workload. The work in a group ends with it, and unless it succeeded, its dependants fail."""
    workloads = decider.cluster.workloads
    ending = deque([(workload, outcome, exit_code, reason)])
    while ending:
        workload, outcome, exit_code, reason = ending.popleft()
        if workload.id not in workloads:
            continue
        for member in list(workload.members or ()):
            if member in workloads:
                end_workload(decider, workloads[member], "failed", None, f"Its group {workload.label} was removed.")
        if workload.id in workloads:
            _end_one(decider, workload, outcome, exit_code, reason)
        for dependant in filter(None, map(workloads.get, workload.dependants or ())):
            if outcome == "succeeded":
                decider.wake(dependant.shape)
            else:
                ending.append((dependant, "failed", None, dependency_failure(workload.label, outcome)))


def dependency_failure(label: str, outcome: log.Outcome) -> str:
    return f"It was to run after {label}, which {'failed' if outcome == 'failed' else 'was cancelled'}."


def _end_one(decider: Decider, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str) -> None:
    event: log.WorkloadEnded = {
        "type": "workload.ended",
        "workload": workload.id,
        "outcome": outcome,
        "exit_code": exit_code,
    }
    if reason:
        event["reason"] = reason
    decider.pass_.triggers.leaving_line(workload, decider.cause)
    decider.decide(event)
    if workload.grants:
        _stop_void_tasks(decider, workload, None)


def _stop_void_tasks(decider: Decider, workload: Workload, indexes: list[int] | None) -> None:
    """Have the nodes stop a workload's cancelled tasks. A lease that also holds other tasks goes on with those."""
    for grant in list((workload.grants or {}).values()):
        if all(state == "void" for state in grant.tasks.values()):
            stop(decider, grant, "cancelled")
        elif not grant.stopped:
            void = grant.indexes_by_workload("void").get(workload.id, [])
            if void := void if indexes is None else sorted(set(void).intersection(indexes)):
                for node in by_node(grant, [0]):
                    decider.pass_.order(
                        node, {"order": "stop", "grant": grant.id, "workload": workload.id, "indexes": void}
                    )
