"""How grants, tasks and workloads end, and what follows."""

from collections import deque
from typing import Literal

from ...events import log
from ...events.ids import WorkloadId
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Grant, Workload
from ..passes.current import Pass
from .launch import by_node

Budget = Literal["retry", "restart", "nothing"]

# What another attempt spends, by how the last one ended.
_SPENDS: dict[log.Ending | None, Budget] = {
    None: "retry",
    "timeout": "retry",
    "memory": "retry",
    "unstartable": "retry",
    "lost": "restart",
    "stopped": "restart",  # By its node, which is going. An eviction is told by the grant.
    "node_fault": "nothing",
}
_EVICTIONS: dict[log.StopReason | None, str] = {
    "preempted": "It was preempted.",
    "drained": "Its node or queue was drained.",
    "returned": "Its group gave up its bundle.",
}


def stop(pass_: Pass, grant: Grant, reason: log.StopReason, by: Workload | None = None, rule: str = "") -> None:
    """Take a grant out of the books, and have its processes ended. `by` is the workload that preempts it."""
    if grant.stopped:
        return
    for member in work_in(pass_.cluster, grant):
        stop(pass_, member, "returned")
    if by or grant.launched:
        pass_.triggers.released(grant, pass_.cause)
    if by:
        pass_.record(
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
        pass_.record({"type": "grant.stopped", "grant": grant.id, "workload": grant.workload, "reason": reason})
    if grant.launched:
        for node in by_node(grant, list(range(len(grant.placements)))):
            pass_.order(node, {"order": "stop", "grant": grant.id})
    else:
        abandon(pass_, grant, _EVICTIONS.get(reason, "It was stopped."))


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


def abandon(pass_: Pass, grant: Grant, reason: str) -> None:
    """End a grant that has no process. Its tasks wait again."""
    if not grant.stopped:
        pass_.triggers.released(grant, pass_.cause)
    if grant.shape.two_phase:
        return_bundles(pass_, grant, [number for number, placement in enumerate(grant.placements) if placement], reason)
    [((workload_id, index), state)] = grant.tasks.items()  # Only a launched grant is handed more.
    pass_.record({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
    if state == "granted":
        requeue_tasks(pass_, pass_.cluster.workloads[workload_id], [index], reason, attempted=False)
    elif state == "started":
        _evicted(pass_, pass_.cluster.workloads[workload_id], [index], reason)


def return_bundles(pass_: Pass, grant: Grant, bundles: list[int], reason: str) -> None:
    if not bundles:
        return
    for node, numbers in by_node(grant, bundles).items():
        pass_.triggers.room_freed.setdefault(node, pass_.cause)
        pass_.order(node, {"order": "return", "grant": grant.id, "bundles": numbers})
    pass_.record(
        {"type": "bundle.returned", "grant": grant.id, "workload": grant.workload, "bundles": bundles, "reason": reason}
    )


def finish(pass_: Pass, event: log.TaskFinished) -> None:
    """Log the end of attempts, and decide what becomes of their tasks."""
    cluster = pass_.cluster
    grant, workload = cluster.grants[event["grant"]], cluster.workloads.get(event["workload"])
    indexes = [index for index in event["indexes"] if grant.tasks[event["workload"], index] != "void"]
    pass_.record(event)
    wake_after_release(pass_, grant, workload)
    if grant.ranks:
        if grant.failure:
            stop(pass_, grant, "failed")
        return
    if workload is None or not indexes:
        return
    last = grant.failure or event
    if last["exit_code"] == 0 and "ending" not in last:
        end_if_done(pass_, workload)
    elif grant.stopped in _EVICTIONS and (last.get("ending") == "stopped" or grant.shape.two_phase):
        _evicted(pass_, workload, indexes, _EVICTIONS[grant.stopped])
    else:
        _try_again(pass_, workload, indexes, last)


def finished_unseen(grant: Grant, workload: WorkloadId, indexes: list[int]) -> log.TaskFinished:
    """The end of tasks that nobody can report, and so have no exit code."""
    return {"type": "task.finished", "grant": grant.id, "workload": workload, "indexes": indexes, "exit_code": None}


def wake_after_release(pass_: Pass, grant: Grant, workload: Workload | None) -> None:
    """Wake what is helped by tasks having left a grant."""
    if not grant.tasks and not grant.stopped:
        pass_.triggers.released(grant, pass_.cause)
        pass_.triggers.expire_shields(grant.queue, pass_.cause)
    if workload and workload.throttle:
        pass_.agenda.wake(workload.shape, pass_.cause)


def _try_again(pass_: Pass, workload: Workload, indexes: list[int], last: log.TaskFinished) -> None:
    budget, reason = _SPENDS[last.get("ending")], _describe(workload, last)
    if budget == "nothing":
        if workload.shape.two_phase:  # Its other ranks have run.
            _evicted(pass_, workload, indexes, reason)
        else:
            requeue_tasks(pass_, workload, indexes, reason, attempted=False)
        return
    again: list[int] = []
    spent: list[int] = []
    for index in indexes:
        past = workload.attempts_of(index)
        left = workload.retries - past.retries if budget == "retry" else workload.restarts - past.restarts
        (again if left > 0 else spent).append(index)
    if again:
        requeue_tasks(pass_, workload, again, reason, attempted=True, spends=budget)
    if spent:
        reason += " It has no restart left." if budget == "restart" else ""
        end_tasks(pass_, workload, spent, "failed", last["exit_code"], reason)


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


def _evicted(pass_: Pass, workload: Workload, indexes: list[int], reason: str) -> None:
    if workload.restarts:
        requeue_tasks(pass_, workload, indexes, reason, attempted=True)
    else:
        end_tasks(pass_, workload, indexes, "failed", None, f"{reason} With restarts at 0, it never starts twice.")


def requeue_tasks(
    pass_: Pass, workload: Workload, indexes: list[int], reason: str, attempted: bool, spends: Budget = "nothing"
) -> None:
    event: log.TaskRequeued = {
        "type": "task.requeued",
        "workload": workload.id,
        "indexes": indexes,
        "reason": reason,
        "attempted": attempted,
    }
    if spends != "nothing":
        event["spends"] = spends
    pass_.triggers.leaving_line(workload, pass_.cause)
    pass_.record(event)
    pass_.agenda.wake(workload.shape, pass_.cause)


def end_tasks(
    pass_: Pass, workload: Workload, indexes: list[int], outcome: log.Outcome, exit_code: int | None, reason: str
) -> None:
    pass_.triggers.leaving_line(workload, pass_.cause)
    pass_.record(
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
        _stop_void_tasks(pass_, workload, indexes)
    end_if_done(pass_, workload)


def end_if_done(pass_: Pass, workload: Workload) -> None:
    if not workload.unfinished:
        end_workload(pass_, workload, *(workload.failure or ("succeeded", 0, "")))


def end_workload(pass_: Pass, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str) -> None:
    """A group takes its work along, and a workload that didn't succeed its dependants."""
    workloads = pass_.cluster.workloads
    ending = deque([(workload, outcome, exit_code, reason)])
    while ending:
        workload, outcome, exit_code, reason = ending.popleft()
        if workload.id not in workloads:
            continue
        for member in list(workload.members or ()):
            if member in workloads:
                end_workload(pass_, workloads[member], "failed", None, f"Its group {workload.label} was removed.")
        if workload.id in workloads:
            _end_one(pass_, workload, outcome, exit_code, reason)
        for dependant in filter(None, map(workloads.get, workload.dependants or ())):
            if outcome == "succeeded":
                pass_.agenda.wake(dependant.shape, pass_.cause)
            else:
                ending.append((dependant, "failed", None, dependency_failure(workload.label, outcome)))


def dependency_failure(label: str, outcome: log.Outcome) -> str:
    return f"It was to run after {label}, which {'failed' if outcome == 'failed' else 'was cancelled'}."


def _end_one(pass_: Pass, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str) -> None:
    event: log.WorkloadEnded = {
        "type": "workload.ended",
        "workload": workload.id,
        "outcome": outcome,
        "exit_code": exit_code,
    }
    if reason:
        event["reason"] = reason
    pass_.triggers.leaving_line(workload, pass_.cause)
    pass_.record(event)
    if workload.grants:
        _stop_void_tasks(pass_, workload, None)


def _stop_void_tasks(pass_: Pass, workload: Workload, indexes: list[int] | None) -> None:
    """A lease goes on with the tasks of others."""
    for grant in list((workload.grants or {}).values()):
        if all(state == "void" for state in grant.tasks.values()):
            stop(pass_, grant, "cancelled")
        elif not grant.stopped:
            void = grant.indexes_by_workload("void").get(workload.id, [])
            if void := void if indexes is None else sorted(set(void).intersection(indexes)):
                for node in by_node(grant, [0]):
                    pass_.order(node, {"order": "stop", "grant": grant.id, "workload": workload.id, "indexes": void})
