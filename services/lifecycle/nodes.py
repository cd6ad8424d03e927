"""What follows when a node joins, changes, is cordoned or is lost."""

from ...events import log
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Pass
from .endings import abandon, finish, finished_unseen, requeue_tasks, stop, wake_after_release, work_in
from .groups import give_up_bundles


def on_node_changed(pass_: Pass, fact: log.NodeCapacityChanged | log.NodeJoined | log.NodeUncordoned) -> None:
    pass_.record(fact)
    node = pass_.cluster.nodes.by_name[fact["node"]]
    _note_change(pass_, node)
    if fact["type"] == "node.joined":
        pass_.order(node, {"order": "welcome"})
    elif fact["type"] == "node.uncordoned" or "labels" in fact:
        for grant in _grants_on(pass_.cluster, node):
            if grant.shape.kind == "group":
                pass_.triggers.bundle_freed.setdefault(grant.workload, pass_.cause)


def _note_change(pass_: Pass, node: Node) -> None:
    pass_.triggers.node_changed.setdefault(node, pass_.cause)
    for tree in pass_.cluster.quotas.trees.values():
        if tree.shielded_tasks:
            pass_.triggers.expire_shields(tree.queues[0], pass_.cause)


def on_node_cordoned(pass_: Pass, fact: log.NodeCordoned) -> None:
    """Draining spares work that must never start twice."""
    cluster = pass_.cluster
    pass_.record(fact)
    node = cluster.nodes.by_name[fact["node"]]
    _note_change(pass_, node)
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants or grant.stopped:
            continue
        if grant.awaiting_exit and not grant.shape.two_phase and "group" not in grant.shape.requirements:
            abandon(pass_, grant, f"Node {node.name} was cordoned.")
        elif fact["drain"] and grant.shape.kind == "group":
            bundles = _bundles_on(grant, node)
            if all(_may_restart(cluster, member) for member in work_in(cluster, grant, bundles)):
                give_up_bundles(pass_, grant, bundles, f"Node {node.name} was drained.")
        elif fact["drain"] and "group" not in grant.shape.requirements and _may_restart(cluster, grant):
            stop(pass_, grant, "drained")
    if fact["by"] == "node":
        pass_.order(node, {"order": "cordoned"})


def _may_restart(cluster: Cluster, grant: Grant) -> bool:
    workload = cluster.workloads.get(grant.workload)
    return workload is None or workload.restarts > 0


def on_node_lost(pass_: Pass, fact: log.NodeLost) -> None:
    cluster = pass_.cluster
    node, reason = cluster.nodes.by_name[fact["node"]], f"Node {fact['node']} was lost: {fact['reason']}."
    pass_.order(node, {"order": "dismissed"})
    pass_.record(fact)
    _note_change(pass_, node)
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants:
            continue
        if grant.shape.kind == "group":
            give_up_bundles(pass_, grant, _bundles_on(grant, node), reason)
        elif grant.launched:
            _lose_processes(pass_, grant, node, reason)
        else:
            abandon(pass_, grant, reason)


def _lose_processes(pass_: Pass, grant: Grant, node: Node, reason: str) -> None:
    """Only a lease's first task spends a restart. The others may have begun too, so they count an attempt."""
    (workload_id, index), *leased = grant.tasks
    first = finished_unseen(grant, workload_id, [index])
    first |= {"node": node.name, "ending": "lost" if grant.stopped in (None, "failed") else "stopped", "reason": reason}
    if grant.ranks is not None:
        for rank in sorted(grant.ranks.intersection(_bundles_on(grant, node))):
            finish(pass_, {**first, "rank": rank})
        return
    finish(pass_, first)
    if leased and grant.id in pass_.cluster.grants:
        unfinished = grant.indexes_by_workload("granted", "started")
        pass_.record({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
        wake_after_release(pass_, grant, None)
        for workload_id, indexes in unfinished.items():
            requeue_tasks(pass_, pass_.cluster.workloads[workload_id], indexes, reason, attempted=True)


def _grants_on(cluster: Cluster, node: Node) -> list[Grant]:
    """Groups come last, after the work in them."""
    grants = (cluster.grants[number] for number in node.grants)
    return sorted(grants, key=lambda grant: (grant.shape.kind == "group", grant.id))


def _bundles_on(grant: Grant, node: Node) -> list[int]:
    return [number for number, placement in enumerate(grant.placements) if placement and placement.node is node]
