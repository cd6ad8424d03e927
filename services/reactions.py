"""What follows at once from each fact. Admissions come later, in the cycle."""

from collections.abc import Callable
from typing import Any

from ..events import log
from . import reactions_nodes, reactions_quotas
from .endings import (
    after_letting_go,
    dependency_failure,
    end_tasks,
    end_workload,
    finish,
    finished_unseen,
)
from .groups import give_up_bundles
from .launch import commit
from .passes import Pass


def accept(step: Pass, fact: log.Event) -> None:
    """Log a fact that is known to be valid, and react to it."""
    step.cause = 0
    _REACTIONS[fact["type"]](step, fact)


def _submitted(step: Pass, fact: log.WorkloadSubmitted) -> None:
    cluster = step.cluster
    step.record(fact)
    workload = cluster.workloads[fact["workload"]]
    step.triggers.from_outside(workload.shape.queue, step.cause)
    for identity in fact.get("after", ()):
        if (ended := cluster.ended.get(identity)) and ended.outcome != "succeeded":
            reason = dependency_failure(ended.name or f"job {identity}", ended.outcome)
            end_workload(step, workload, "failed", None, reason)
            return
    if workload.turn and workload.shape.waiting.first() is workload:
        step.agenda.wake(workload.shape, step.cause)


def _updated(step: Pass, fact: log.WorkloadUpdated) -> None:
    workload, cause = step.cluster.workloads[fact["workload"]], step.cluster.seq + 1
    step.triggers.leaving_line(workload, cause)
    step.record(fact)
    step.agenda.wake(workload.shape, cause)
    for grant in (workload.grants or {}).values():
        if grant.queue:
            step.triggers.admitted.setdefault(grant.queue, cause)  # At its new priority, it may be a victim.


def _cancelled(step: Pass, fact: log.WorkloadCancelled) -> None:
    workload = step.cluster.workloads[fact["workload"]]
    step.record(fact)
    step.triggers.from_outside(workload.shape.queue, step.cause)
    reason = f"It was cancelled by {fact['user']}." if "user" in fact else "It was cancelled."
    if "indexes" in fact:
        end_tasks(step, workload, fact["indexes"], "cancelled", None, reason)
    else:
        end_workload(step, workload, "cancelled", None, reason)


def _client_left(step: Pass, fact: log.ClientLeft) -> None:
    step.record(fact)
    for identity in list(step.cluster.clients.get(fact["client"], ())):
        if workload := step.cluster.workloads.get(identity):
            end_workload(step, workload, "cancelled", None, "Its client left.")


def _lease_returned(step: Pass, fact: log.LeaseReturned) -> None:
    grant, workload = step.cluster.grants[fact["grant"]], step.cluster.workloads.get(fact["workload"])
    step.record(fact)
    after_letting_go(step, grant, workload)
    if workload:
        step.agenda.wake(workload.shape, step.cause)


def _prepared(step: Pass, fact: log.BundlesChanged) -> None:
    step.record(fact)
    grant = step.cluster.grants[fact["grant"]]
    # From the end, as nodes tend to answer in order.
    if not any(place and place.phase == "placed" for place in reversed(grant.places)):
        commit(step, grant)


def _refused(step: Pass, fact: log.BundlesChanged) -> None:
    step.record(fact)
    reason = f"Node {fact['node']} refused a bundle: {fact.get('reason', 'it gave no reason').rstrip('.')}."
    give_up_bundles(step, step.cluster.grants[fact["grant"]], [], reason)


def _deadline_reached(step: Pass, fact: log.DeadlineReached) -> None:
    due = []
    for (time, _, purpose), grant in step.cluster.deadlines.in_order():
        if time > step.now:
            break
        due.append((purpose, grant))
    step.record(fact)
    for purpose, grant in due:
        if grant.id not in step.cluster.grants or grant.stopped:
            continue
        if purpose == "prepare":
            give_up_bundles(step, grant, [], "A node didn't prepare its bundles in time.")
        elif purpose == "min_run" and grant.queue:
            step.triggers.admitted.setdefault(grant.queue, step.cause)  # It can be a victim from now on.
        elif grant.shape.kind == "group":
            end_workload(step, step.cluster.workloads[grant.workload], "failed", None, "It passed its time limit.")
        else:
            finish(
                step,
                {**finished_unseen(grant, grant.workload, [index for _, index in grant.tasks]), "ending": "timeout"},
            )


def _nothing_follows(step: Pass, fact: log.Event) -> None:
    step.record(fact)


_REACTIONS: dict[str, Callable[[Pass, Any], None]] = {
    "term.started": _nothing_follows,
    "deadline.reached": _deadline_reached,
    "event.rejected": _nothing_follows,
    "client.left": _client_left,
    "quotas.applied": reactions_quotas.changed,
    "quotas.deleted": reactions_quotas.changed,
    "node.joined": reactions_nodes.changed,
    "node.capacity_changed": reactions_nodes.changed,
    "node.gpus_occupied": _nothing_follows,
    "node.cordoned": reactions_nodes.cordoned,
    "node.uncordoned": reactions_nodes.changed,
    "node.lost": reactions_nodes.lost,
    "workload.submitted": _submitted,
    "workload.updated": _updated,
    "workload.cancelled": _cancelled,
    "bundle.prepared": _prepared,
    "bundle.refused": _refused,
    "task.started": _nothing_follows,
    "task.finished": finish,
    "lease.returned": _lease_returned,
}
