"""What follows when a node joins, changes, is cordoned or is lost."""

from ..events import log
from ..projections.cluster import Cluster
from ..projections.nodes import Node
from ..projections.workloads import Grant
from .endings import (
    abandon,
    after_letting_go,
    finish,
    finished_unseen,
    requeue_tasks,
    stop,
    work_in,
)
from .groups import give_up_bundles
from .passes import Pass


def changed(step: Pass, fact: log.NodeCapacityChanged | log.NodeJoined | log.NodeUncordoned) -> None:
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


def cordoned(step: Pass, fact: log.NodeCordoned) -> None:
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


def lost(step: Pass, fact: log.NodeLost) -> None:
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
    first = finished_unseen(grant, identity, [index])
    first |= {"node": node.name, "ending": "lost" if grant.stopped in (None, "failed") else "stopped", "reason": reason}
    if grant.ranks is not None:
        for rank in sorted(grant.ranks.intersection(_bundles_on(grant, node))):
            finish(step, {**first, "rank": rank})
        return
    finish(step, first)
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
