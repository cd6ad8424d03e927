"""What follows at once from each fact. Admissions come later, in the cycle."""

from collections.abc import Callable
from typing import Any

from ..events import log
from ..projections.cluster import Cluster
from ..projections.nodes import Node
from ..projections.quotas import Queue
from ..projections.workloads import Grant
from .endings import (
    abandon,
    after_letting_go,
    dependency_failure,
    end_tasks,
    end_workload,
    finish,
    requeue_tasks,
    stop,
    work_in,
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
            finish(step, {**_finished(grant, grant.workload, [index for _, index in grant.tasks]), "ending": "timeout"})


def _finished(grant: Grant, workload: str, indexes: list[int]) -> log.TaskFinished:
    return {"type": "task.finished", "grant": grant.id, "workload": workload, "indexes": indexes, "exit_code": None}


def _node_changed(step: Pass, fact: log.NodeCapacityChanged | log.NodeJoined | log.NodeUncordoned) -> None:
    step.record(fact)
    node = step.cluster.nodes.by_name[fact["node"]]
    _note_change(step, node)
    if fact["type"] == "node.joined":
        step.order(node, {"order": "welcome"})
    elif fact["type"] == "node.uncordoned" or "labels" in fact:
        for grant in _grants_on(step.cluster, node):
            if grant.shape.kind == "group":
                step.triggers.bundle_freed.setdefault(grant.workload, step.cause)


def _note_change(step: Pass, node: Node) -> None:
    step.triggers.node_changed.setdefault(node, step.cause)
    for tree in step.cluster.quotas.trees:
        if tree.evicted:
            step.triggers.from_outside(tree.queues[0], step.cause)


def _cordoned(step: Pass, fact: log.NodeCordoned) -> None:
    """Draining spares work that must never start twice."""
    cluster = step.cluster
    step.record(fact)
    node = cluster.nodes.by_name[fact["node"]]
    _note_change(step, node)
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants or grant.stopped:
            continue
        if grant.held and not grant.shape.two_phase and "group" not in grant.shape.needs:
            abandon(step, grant, f"Node {node.name} was cordoned.")
        elif fact["drain"] and grant.shape.kind == "group":
            bundles = _bundles_on(grant, node)
            if all(_may_restart(cluster, member) for member in work_in(cluster, grant, bundles)):
                give_up_bundles(step, grant, bundles, f"Node {node.name} was drained.")
        elif fact["drain"] and "group" not in grant.shape.needs and _may_restart(cluster, grant):
            stop(step, grant, "drained")
    if fact["by"] == "node":
        step.order(node, {"order": "cordoned"})


def _may_restart(cluster: Cluster, grant: Grant) -> bool:
    workload = cluster.workloads.get(grant.workload)
    return workload is None or workload.restarts > 0


def _node_lost(step: Pass, fact: log.NodeLost) -> None:
    cluster = step.cluster
    node, reason = cluster.nodes.by_name[fact["node"]], f"Node {fact['node']} was lost: {fact['reason']}."
    step.order(node, {"order": "dismissed"})
    step.record(fact)
    _note_change(step, node)
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants:
            continue
        if grant.shape.kind == "group":
            give_up_bundles(step, grant, _bundles_on(grant, node), reason)
        elif grant.launched:
            _lose_processes(step, grant, node, reason)
        else:
            abandon(step, grant, reason)


def _lose_processes(step: Pass, grant: Grant, node: Node, reason: str) -> None:
    """Only a lease's first task spends a restart. The others may have begun too, so they count an attempt."""
    (identity, index), *leased = grant.tasks
    lost = _finished(grant, identity, [index])
    lost |= {"node": node.name, "ending": "lost" if grant.stopped in (None, "failed") else "stopped", "reason": reason}
    if grant.ranks is not None:
        for rank in sorted(grant.ranks.intersection(_bundles_on(grant, node))):
            finish(step, {**lost, "rank": rank})
        return
    finish(step, lost)
    if leased and grant.id in step.cluster.grants:
        unfinished = grant.indexes_by_workload("granted", "started")
        step.record({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
        after_letting_go(step, grant, None)
        for identity, indexes in unfinished.items():
            requeue_tasks(step, step.cluster.workloads[identity], indexes, reason, attempted=True)


def _grants_on(cluster: Cluster, node: Node) -> list[Grant]:
    """Groups come last, after the work in them."""
    grants = (cluster.grants[number] for number in node.grants)
    return sorted(grants, key=lambda grant: (grant.shape.kind == "group", grant.id))


def _bundles_on(grant: Grant, node: Node) -> list[int]:
    return [number for number, place in enumerate(grant.places) if place and place.node is node]


def _quotas_changed(step: Pass, fact: log.QuotasApplied | log.QuotasDeleted) -> None:
    """Wake the trees that it touches, as they were and as they are."""
    cluster, book = step.cluster, step.cluster.quotas
    pardoned = [queue for tree in book.trees if tree.evicted for queue in tree.queues]
    before = {shape: (shape.queue, shape.priority) for shape in cluster.shapes.values()}
    touched = _touched_queues(cluster, fact)
    step.record(fact)
    touched += _touched_queues(cluster, fact)
    for shape, (queue, priority) in before.items():
        if (shape.queue, shape.priority) != (queue, priority):
            step.agenda.wake(shape, step.cause)
            touched += [peer for each in (queue, shape.queue) if each for peer in each.tree.queues]
    for queue in sorted({*touched, *pardoned}, key=lambda queue: queue.name):
        step.triggers.quotas_changed.setdefault(queue, step.cause)
        for grant in list(queue.grants.values()):
            local = book.local_queues.get(grant.shape.needs["queue"])
            if grant.id in cluster.grants and "HoldAndDrain" in (queue.spec["stop"], local and local["stop"]):
                stop(step, grant, "drained")


def _touched_queues(cluster: Cluster, fact: log.QuotasApplied | log.QuotasDeleted) -> list[Queue]:
    book = cluster.quotas
    named: Any = {fact["kind"]: [fact["name"]]} if fact["type"] == "quotas.deleted" else fact
    members = [
        *map(book.queues.get, named.get("queues", ())),
        *map(book.cohorts.get, named.get("cohorts", ())),
        *map(book.queue_behind, named.get("local_queues", ())),
    ]
    trees = {member.tree for member in members if member}
    if "fair_sharing" in named or named.get("flavors") or not book.declared:
        trees.update(book.trees)
    return [queue for tree in trees for queue in tree.queues]


def _nothing_follows(step: Pass, fact: log.Event) -> None:
    step.record(fact)


_REACTIONS: dict[str, Callable[[Pass, Any], None]] = {
    "term.started": _nothing_follows,
    "deadline.reached": _deadline_reached,
    "event.rejected": _nothing_follows,
    "client.left": _client_left,
    "quotas.applied": _quotas_changed,
    "quotas.deleted": _quotas_changed,
    "node.joined": _node_changed,
    "node.capacity_changed": _node_changed,
    "node.gpus_occupied": _nothing_follows,
    "node.cordoned": _cordoned,
    "node.uncordoned": _node_changed,
    "node.lost": _node_lost,
    "workload.submitted": _submitted,
    "workload.updated": _updated,
    "workload.cancelled": _cancelled,
    "bundle.prepared": _prepared,
    "bundle.refused": _refused,
    "task.started": _nothing_follows,
    "task.finished": finish,
    "lease.returned": _lease_returned,
}
