"""What follows at once from each fact. Admissions come later, in the cycle."""

from collections.abc import Callable
from typing import Any

from ...events import log
from ..passes.current import Pass
from . import nodes, quotas
from .endings import dependency_failure, end_tasks, end_workload, finish, finished_unseen, wake_after_release
from .groups import give_up_bundles
from .launch import commit


def record_fact(pass_: Pass, fact: log.Event) -> None:
    """Log a fact that is known to be valid, and react to it."""
    pass_.cause = 0
    _REACTIONS[fact["type"]](pass_, fact)


def _submitted(pass_: Pass, fact: log.WorkloadSubmitted) -> None:
    cluster = pass_.cluster
    pass_.record(fact)
    workload = cluster.workloads[fact["workload"]]
    pass_.triggers.expire_shields(workload.shape.queue, pass_.cause)
    for workload_id in fact.get("after", ()):
        if (ended := cluster.ended.get(workload_id)) and ended.outcome != "succeeded":
            reason = dependency_failure(ended.name or f"job {workload_id}", ended.outcome)
            end_workload(pass_, workload, "failed", None, reason)
            return
    if workload.turn and workload.shape.waiting.first() is workload:
        pass_.agenda.wake(workload.shape, pass_.cause)


def _updated(pass_: Pass, fact: log.WorkloadUpdated) -> None:
    workload, cause = pass_.cluster.workloads[fact["workload"]], pass_.cluster.seq + 1
    pass_.triggers.leaving_line(workload, cause)
    pass_.record(fact)
    pass_.agenda.wake(workload.shape, cause)
    for grant in (workload.grants or {}).values():
        if grant.queue:
            pass_.triggers.admitted.setdefault(grant.queue, cause)  # At its new priority, it may be a victim.


def _cancelled(pass_: Pass, fact: log.WorkloadCancelled) -> None:
    workload = pass_.cluster.workloads[fact["workload"]]
    pass_.record(fact)
    pass_.triggers.expire_shields(workload.shape.queue, pass_.cause)
    reason = f"It was cancelled by {fact['user']}." if "user" in fact else "It was cancelled."
    if "indexes" in fact:
        end_tasks(pass_, workload, fact["indexes"], "cancelled", None, reason)
    else:
        end_workload(pass_, workload, "cancelled", None, reason)


def _client_left(pass_: Pass, fact: log.ClientLeft) -> None:
    pass_.record(fact)
    for workload_id in list(pass_.cluster.clients.get(fact["client"], ())):
        if workload := pass_.cluster.workloads.get(workload_id):
            end_workload(pass_, workload, "cancelled", None, "Its client left.")


def _lease_returned(pass_: Pass, fact: log.LeaseReturned) -> None:
    grant, workload = pass_.cluster.grants[fact["grant"]], pass_.cluster.workloads.get(fact["workload"])
    pass_.record(fact)
    wake_after_release(pass_, grant, workload)
    if workload:
        pass_.agenda.wake(workload.shape, pass_.cause)


def _prepared(pass_: Pass, fact: log.BundlesPrepared) -> None:
    pass_.record(fact)
    grant = pass_.cluster.grants[fact["grant"]]
    # From the end, as nodes tend to answer in order.
    if not any(placement and placement.phase == "placed" for placement in reversed(grant.placements)):
        commit(pass_, grant)


def _refused(pass_: Pass, fact: log.BundlesRefused) -> None:
    pass_.record(fact)
    reason = f"Node {fact['node']} refused a bundle: {fact.get('reason', 'it gave no reason').rstrip('.')}."
    give_up_bundles(pass_, pass_.cluster.grants[fact["grant"]], [], reason)


def _deadline_reached(pass_: Pass, fact: log.DeadlineReached) -> None:
    due = []
    for (time, _, purpose), grant in pass_.cluster.deadlines.in_order():
        if time > pass_.now:
            break
        due.append((purpose, grant))
    pass_.record(fact)
    for purpose, grant in due:
        if grant.id not in pass_.cluster.grants or grant.stopped:
            continue
        if purpose == "prepare":
            give_up_bundles(pass_, grant, [], "A node didn't prepare its bundles in time.")
        elif purpose == "min_run" and grant.queue:
            pass_.triggers.admitted.setdefault(grant.queue, pass_.cause)  # It can be a victim from now on.
        elif grant.shape.kind == "group":
            end_workload(pass_, pass_.cluster.workloads[grant.workload], "failed", None, "It passed its time limit.")
        else:
            finish(
                pass_,
                {**finished_unseen(grant, grant.workload, [index for _, index in grant.tasks]), "ending": "timeout"},
            )


def _nothing_follows(pass_: Pass, fact: log.Event) -> None:
    pass_.record(fact)


_REACTIONS: dict[str, Callable[[Pass, Any], None]] = {
    "term.started": _nothing_follows,
    "deadline.reached": _deadline_reached,
    "event.rejected": _nothing_follows,
    "client.left": _client_left,
    "quotas.applied": quotas.on_quotas_changed,
    "quotas.deleted": quotas.on_quotas_changed,
    "node.joined": nodes.on_node_changed,
    "node.capacity_changed": nodes.on_node_changed,
    "node.gpus_occupied": _nothing_follows,
    "node.cordoned": nodes.on_node_cordoned,
    "node.uncordoned": nodes.on_node_changed,
    "node.lost": nodes.on_node_lost,
    "workload.submitted": _submitted,
    "workload.updated": _updated,
    "workload.cancelled": _cancelled,
    "bundle.prepared": _prepared,
    "bundle.refused": _refused,
    "task.started": _nothing_follows,
    "task.finished": finish,
    "lease.returned": _lease_returned,
}
