"""How tasks and workloads get their outcome, and how grants are stopped. Either can lead to the other."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Literal

from ...events import log
from ...events.ids import GrantId, WorkloadId
from ...projections.state.cluster import Cluster, PendingEnding
from ...projections.state.nesting import with_waiters
from ...projections.state.nodes import Node
from ...projections.state.task_sets import TaskSet
from ...projections.state.workloads import Grant, Queue, Workload
from ..passes.current import Decider, Pass
from .dependencies import Stranded, stranded_by, stranded_in_lease
from .launch import by_node

# The stops after which work runs again at no cost to it, and what its owner is told.
EVICTIONS: dict[log.StopReason | None, str] = {
    "preempted": "It was preempted.",
    "drained": "Its node or queue was drained.",
    "returned": "Its group gave up its bundle.",
    "requeued": "It was requeued on request.",
    "lender_stopped": "The job that had lent it CPUs ended, or was stopped.",
}
_INDEXES_LISTED = 1000  # When more tasks than this fail on a dependency at once, their event has spans.


def stop(decider: Decider, grant: Grant, reason: log.StopReason, by: Workload | None = None, rule: str = "") -> None:
    """Take a grant out of the books, and have its processes ended.

    For a preemption, `by` is the preemptor, and `rule` is the rule that allowed it.
    """
    if grant.stopped or grant.id not in decider.cluster.grants:  # An earlier stop may have taken it along.
        return
    decider.cluster.meter.work += 5 + 3 * len(grant.placements)
    for member in work_in(decider.cluster, grant):
        stop(decider, member, "returned")
    for borrower in _running_on_loan_from(decider.cluster, grant):
        stop(decider, borrower, "lender_stopped")
    if by or grant.launched:
        note_release(decider, grant)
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
        for node in grant.nodes():
            order_stops(decider.pass_, grant, node)
    else:
        abandon(decider, grant, EVICTIONS.get(reason, "It was stopped."))


def note_release(decider: Decider, grant: Grant) -> None:
    """Note all that a grant's leaving the books may help. Call it while the grant still has its placements."""
    decider.pass_.triggers.released(grant, decider.cause)
    note_end_of_wait(decider, grant, woken=grant.queue)


def note_end_of_wait(decider: Decider, waiter: Grant, woken: Queue | None = None) -> None:
    """Nested work never preempts what waits for it. So it may have new victims now, which `woken` knows already."""
    for each in with_waiters(decider.cluster, [waiter]) if decider.cluster.waiting.nested else ():
        if each.queue and each.queue is not woken:
            decider.pass_.triggers.admitted.setdefault(each.queue, decider.cause)


def _running_on_loan_from(cluster: Cluster, lender: Grant) -> list[Grant]:
    """Its borrowers, theirs, and so on. Each comes before its lenders, or a long chain would fill the stack."""
    found, due = set[GrantId](), [*(lender.lent_cpus or ())]
    while due:
        if (borrower := due.pop()) not in found:
            found.add(borrower)
            due += cluster.grants[borrower].lent_cpus or ()
    return [cluster.grants[each] for each in sorted(found, reverse=True)]


def order_stops(pass_: Pass, grant: Grant, node: Node) -> None:
    """Order a node to stop a grant if that was stopped, or else those of its tasks that were cancelled or requeued."""
    if grant.stopped in EVICTIONS and grant.stopped != "requeued":  # A job may ask for that when it is warned.
        pass_.order(node, {"order": "stop", "grant": grant.id, "warn": True})
    elif grant.stopped:
        pass_.order(node, {"order": "stop", "grant": grant.id})
    else:
        unwanted = grant.indexes_by_workload("void")
        for workload_id, index in filter(grant.tasks.__contains__, grant.requeued_tasks):
            unwanted.setdefault(workload_id, []).append(index)
        for workload_id, indexes in unwanted.items():
            pass_.order(node, {"order": "stop", "grant": grant.id, "workload": workload_id, "indexes": indexes})


def work_in(cluster: Cluster, group: Grant, bundles: list[int] | None = None) -> list[Grant]:
    """The grants that run in a group, or in some of its bundles."""
    workload = cluster.workloads.get(group.workload)
    if not (workload and workload.members):
        return []
    cluster.meter.work += len(workload.members) // 4
    numbers = set(bundles or ())
    grants = {grant: None for member in workload.members for grant in (cluster.workloads[member].grants or {}).values()}
    return [
        grant
        for grant in grants
        if not grant.stopped
        and (bundles is None or any(each and each.in_bundle in numbers for each in grant.placements))
    ]


def abandon(decider: Decider, grant: Grant, reason: str) -> None:
    """End a grant that has no process. Its tasks wait again."""
    if not grant.stopped:
        note_release(decider, grant)
    if grant.shape.two_phase:
        return_bundles(
            decider, grant, [number for number, placement in enumerate(grant.placements) if placement], reason
        )
    [((workload_id, index), state)] = grant.tasks.items()  # It has one task, as only a launched grant becomes a lease.
    decider.decide({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
    if grant.queue and grant.queue.deleted:
        decider.pass_.triggers.left_deleted_queue(grant.queue, decider.cause)
    if state == "granted":
        requeue_tasks(decider, decider.cluster.workloads[workload_id], [index], reason, attempted=False)
    elif state == "started":
        requeue_evicted(decider, decider.cluster.workloads[workload_id], [index], reason)
    if (workload := decider.cluster.workloads.get(workload_id)) and workload.throttle:
        decider.wake(workload.shape)  # Even a task that doesn't wait again held a place under the throttle until now.


def return_bundles(decider: Decider, grant: Grant, bundles: list[int], reason: str) -> None:
    """Free these bundles of a group or gang, and tell their nodes."""
    if not bundles:
        return
    for node, numbers in by_node(grant, bundles).items():
        decider.pass_.triggers.room_freed.setdefault(node, decider.cause)
        decider.pass_.order(node, {"order": "return", "grant": grant.id, "bundles": numbers})
    decider.decide(
        {"type": "bundle.returned", "grant": grant.id, "workload": grant.workload, "bundles": bundles, "reason": reason}
    )


def requeue_evicted(decider: Decider, workload: Workload, indexes: list[int], reason: str) -> None:
    """Have tasks that were preempted or drained wait again, at no cost. With `restarts` at 0 they fail instead.

    A requeue that was asked for goes through even then.
    """
    if workload.restarts or reason == EVICTIONS["requeued"]:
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
    """Have tasks wait again. `attempted` says whether they may have begun, and `spends` what their next try costs."""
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
    wait_again(decider, workload, indexes)


def wait_again(decider: Decider, workload: Workload, indexes: list[int]) -> None:
    """Have tasks tried that are back from a grant, and end those whose dependencies have failed meanwhile."""
    decider.wake(workload.shape)
    if workload.unmet:
        end_stranded(decider, stranded_in_lease(decider.cluster, workload, indexes))


def end_tasks(
    decider: Decider, workload: Workload, indexes: list[int], outcome: log.Outcome, exit_code: int | None, reason: str
) -> None:
    """Fail or cancel tasks for good, and what waits for them. End their workload if they were its last."""
    end_stranded(decider, _end_some(decider, workload, TaskSet.of(indexes), outcome, exit_code, reason, indexes))


def _end_some(
    decider: Decider,
    workload: Workload,
    tasks: TaskSet,
    outcome: log.Outcome,
    exit_code: int | None,
    reason: str,
    indexes: list[int],
) -> list[Stranded]:
    """End tasks, and return what that strands. With no `indexes`, they are logged as spans."""
    event: log.TaskEnded = {
        "type": "task.ended",
        "workload": workload.id,
        "indexes": indexes,
        "outcome": outcome,
        "exit_code": exit_code,
        "reason": reason,
    }
    if not indexes:
        event["spans"] = tasks.spans()
    decider.pass_.triggers.leaving_line(workload, decider.cause)
    decider.decide(event)
    decider.cluster.meter.work += len(indexes or tasks) // 2 + len(workload.unstarted) // 8
    decider.pass_.has_moved_work = True
    if outcome == "cancelled":
        _stop_void_tasks(decider, workload, indexes)
    stranded = list(stranded_by(decider.cluster, workload, outcome, tasks))
    if workload.failure and not workload.unfinished:
        stranded += _end_whole(decider, workload, *workload.failure)
    return stranded


def end_if_done(decider: Decider, workload: Workload) -> None:
    if not workload.unfinished:
        end_workload(decider, workload, *(workload.failure or ("succeeded", 0, "")))


def end_workload(
    decider: Decider, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str
) -> None:
    """End a workload. The work in a group ends before it, and what waited for another outcome ends after it."""
    if stranded := _end_whole(decider, workload, outcome, exit_code, reason):
        end_stranded(decider, stranded)


def _end_whole(
    decider: Decider, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str
) -> list[Stranded]:
    """End a workload, and return what that strands. A group whose work the pass couldn't end yet is postponed."""
    if workload.members:
        end_workloads(decider, workload.members, "failed", f"Its group {workload.label} was removed.")
    if workload.members:
        decider.pass_.pending_endings.setdefault(workload.id, PendingEnding(outcome, reason, decider.cause))
    elif workload.id in decider.cluster.workloads:
        _end_one(decider, workload, outcome, exit_code, reason)
        if workload.dependants:
            return list(stranded_by(decider.cluster, workload, outcome, None))
    return []


def end_stranded(decider: Decider, stranded: Iterable[Stranded]) -> None:
    """End work whose dependencies can't be met, and in turn what waits for that.

    Whole workloads that the pass has no budget left for are postponed. The next passes end those before all else.
    """
    pass_, queue = decider.pass_, deque(stranded)
    while queue:
        workload_id, tasks, outcome, reason = queue.popleft()
        if (workload := decider.cluster.workloads.get(workload_id)) is None:
            continue
        if tasks is None and pass_.has_spent():
            _postpone(pass_, [(workload_id, PendingEnding(outcome, reason, decider.cause))])
        elif tasks is None:
            queue += _end_whole(decider, workload, outcome, None, reason)
        elif workload.blocked and (tasks := workload.blocked.within(tasks)):  # Another dependency may have ended some.
            indexes = list(tasks.indexes()) if tasks.size <= _INDEXES_LISTED else []
            queue += _end_some(decider, workload, tasks, outcome, None, reason, indexes)


def end_workloads(decider: Decider, workload_ids: Iterable[WorkloadId], outcome: log.Outcome, reason: str) -> None:
    """End any number of workloads for one reason, and postpone those that the pass has no budget left for."""
    pass_, rest = decider.pass_, iter(list(workload_ids))
    for workload_id in rest:
        if pass_.has_spent():
            _postpone(pass_, zip(chain([workload_id], rest), repeat(PendingEnding(outcome, reason, decider.cause))))
            return
        if workload := decider.cluster.workloads.get(workload_id):
            end_workload(decider, workload, outcome, None, reason)


def _postpone(pass_: Pass, endings: Iterable[tuple[WorkloadId, PendingEnding]]) -> None:
    known = pass_.cluster.pending_endings
    for workload_id, ending in endings:
        if workload_id not in known:
            pass_.pending_endings.setdefault(workload_id, ending)


def carry_out_pending_endings(pass_: Pass) -> None:
    """End what earlier passes had to leave, as far as the budget goes."""
    cluster = pass_.cluster
    while cluster.pending_endings and not pass_.has_spent():
        workload_id, ending = next(iter(cluster.pending_endings.items()))
        end_workload(
            pass_.because_of(ending.cause), cluster.workloads[workload_id], ending.outcome, None, ending.reason
        )


def postponed_endings(pass_: Pass) -> list[log.PostponedEndings]:
    """What this pass has postponed, as its pause logs it."""
    cluster = pass_.cluster
    new = (
        each
        for each in pass_.pending_endings.items()
        if each[0] in cluster.workloads and each[0] not in cluster.pending_endings
    )
    return [
        {
            "workloads": [each for each, _ in alike],
            "outcome": ending.outcome,
            "reason": ending.reason,
            "cause": ending.cause,
        }
        for ending, alike in groupby(new, itemgetter(1))
    ]


def _end_one(decider: Decider, workload: Workload, outcome: log.Outcome, exit_code: int | None, reason: str) -> None:
    event: log.WorkloadEnded = {
        "type": "workload.ended",
        "workload": workload.id,
        "outcome": outcome,
        "exit_code": exit_code,
    }
    if reason:
        event["reason"] = reason
    _repeat_submission(event, workload)
    if workload.labels:
        decider.cluster.meter.work += 4 * len(workload.labels)  # So that a pass that ends many has a small commit.
    decider.pass_.triggers.leaving_line(workload, decider.cause)
    decider.decide(event)
    decider.pass_.has_moved_work = True
    if workload.grants:
        _stop_void_tasks(decider, workload, None)


def _repeat_submission(event: log.WorkloadEnded, workload: Workload) -> None:
    """Add what a consumer would otherwise have to remember of the workload's submission."""
    event["queue"] = workload.shape.requirements["queue"]
    if workload.name:
        event["name"] = workload.name
    if workload.user:
        event["user"] = workload.user
    if workload.key:
        event["key"] = workload.key
    if workload.labels:
        event["labels"] = workload.labels


def _stop_void_tasks(decider: Decider, workload: Workload, indexes: list[int] | None) -> None:
    """Have the nodes stop a workload's cancelled tasks. A lease that also holds other tasks goes on with those."""
    cancelled = None if indexes is None else set(indexes)
    for grant in list((workload.grants or {}).values()):
        decider.cluster.meter.work += 3 + len(grant.tasks) // 3
        if all(state == "void" for state in grant.tasks.values()):
            stop(decider, grant, "cancelled")
        elif not grant.stopped:
            void = grant.indexes_by_workload("void").get(workload.id, [])
            if void := void if cancelled is None else sorted(cancelled.intersection(void)):
                for node in grant.nodes():
                    decider.pass_.order(
                        node, {"order": "stop", "grant": grant.id, "workload": workload.id, "indexes": void}
                    )
