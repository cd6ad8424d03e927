"""What follows when a node joins, changes, is cordoned or is lost."""

from collections.abc import Container

from ...events import log
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Decider, Pass
from .attempts import finish, finished_unseen, wake_after_release
from .endings import abandon, requeue_tasks, stop, work_in
from .groups import give_up_bundles
from .time_limits import resend_limits


def on_node_changed(pass_: Pass, fact: log.NodeCapacityChanged | log.NodeJoined | log.NodeUncordoned) -> None:
    decider = pass_.log_fact(fact)
    node = decider.cluster.nodes.by_name[fact["node"]]
    _note_change(decider, node)
    if fact["type"] == "node.joined":
        pass_.order(node, {"order": "welcome", "keep": sorted(node.grants)})
        resend_limits(decider, node)
    elif fact["type"] == "node.uncordoned" or "labels" in fact:
        wake_work_for(decider, node)


def wake_work_for(decider: Decider, node: Node) -> None:
    """Wake the work that a node may take now and didn't before, also in the groups that have bundles on it."""
    _note_change(decider, node)
    for grant in _grants_on(decider.cluster, node):
        if grant.shape.kind == "group":
            decider.pass_.triggers.bundle_freed.setdefault(grant.workload, decider.cause)


def _note_change(decider: Decider, node: Node) -> None:
    decider.pass_.triggers.node_changed.setdefault(node, decider.cause)
    decider.cluster.meter.work += len(decider.cluster.quotas.trees) // 16
    for tree in decider.cluster.quotas.trees.values():
        if tree.shielded_tasks:
            decider.pass_.triggers.expire_shields(tree.queues[0], decider.cause)


def on_node_cordoned(pass_: Pass, fact: log.NodeCordoned) -> None:
    decider = pass_.log_fact(fact)
    node = pass_.cluster.nodes.by_name[fact["node"]]
    _note_change(decider, node)
    vacate(decider, node, fact["drain"])
    if fact["by"] == "node":
        pass_.order(node, {"order": "cordoned"})


def vacate(decider: Decider, node: Node, drain: bool, spared: Container[Grant] = ()) -> None:
    """Send back what hadn't started on a node. A drain also stops what runs there, unless it may never restart."""
    cluster = decider.cluster
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants or grant.stopped:
            continue
        if grant.awaiting_exit and not grant.shape.two_phase and "group" not in grant.shape.requirements:
            abandon(decider, grant, f"Node {node.name} was cordoned.")
        elif not drain or grant in spared:
            continue
        elif grant.shape.kind == "group":
            bundles = _bundles_on(grant, node)
            if all(_may_restart(cluster, member) for member in work_in(cluster, grant, bundles)):
                give_up_bundles(decider, grant, bundles, f"Node {node.name} was drained.")
        elif "group" not in grant.shape.requirements and _may_restart(cluster, grant):
            stop(decider, grant, "drained")


def on_gpus_failed(pass_: Pass, fact: log.NodeGpusFailed) -> None:
    """Take back what was promised on a failed GPU. A job that runs on it is left to fail or finish by itself."""
    cluster = pass_.cluster
    decider = pass_.log_fact(fact)
    node, reason = cluster.nodes.by_name[fact["node"]], f"A GPU of node {fact['node']} failed."
    _note_change(decider, node)
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants or grant.stopped:
            continue
        bundles = [
            number
            for number, placement in enumerate(grant.placements)
            if placement and placement.node is node and node.failed_gpus.intersection(placement.devices)
        ]
        if bundles and grant.shape.kind == "group":
            if all(_may_restart(cluster, member) for member in work_in(cluster, grant, bundles)):
                give_up_bundles(decider, grant, bundles, reason)
        elif bundles and not grant.launched:
            abandon(decider, grant, reason)


def _may_restart(cluster: Cluster, grant: Grant) -> bool:
    workload = cluster.workloads.get(grant.workload)
    return workload is None or workload.restarts > 0


def on_node_lost(pass_: Pass, fact: log.NodeLost) -> None:
    cluster = pass_.cluster
    node, reason = cluster.nodes.by_name[fact["node"]], f"Node {fact['node']} was lost: {fact['reason']}."
    pass_.order(node, {"order": "dismissed"})
    decider = pass_.log_fact(fact)
    _note_change(decider, node)
    for grant in _grants_on(cluster, node):
        if grant.id not in cluster.grants:
            continue
        if grant.shape.kind == "group":
            give_up_bundles(decider, grant, _bundles_on(grant, node), reason)
        elif grant.launched:
            _lose_processes(decider, grant, node, reason)
        else:
            abandon(decider, grant, reason)


def _lose_processes(decider: Decider, grant: Grant, node: Node, reason: str) -> None:
    """End what a grant ran on a lost node.

    Only a lease's first task spends a restart. The others may have begun too, so they count an attempt.
    """
    (workload_id, index), *leased = grant.tasks
    first = finished_unseen(grant, workload_id, [index])
    first |= {"node": node.name, "ending": "lost" if grant.stopped in (None, "failed") else "stopped", "reason": reason}
    if grant.ranks is not None:
        for rank in sorted(grant.ranks.intersection(_bundles_on(grant, node))):
            finish(decider, {**first, "rank": rank})
        return
    finish(decider, first)
    if leased and grant.id in decider.cluster.grants:
        unfinished = grant.indexes_by_workload("granted", "started")
        decider.decide({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
        wake_after_release(decider, grant, None)
        for workload_id, indexes in unfinished.items():
            requeue_tasks(decider, decider.cluster.workloads[workload_id], indexes, reason, attempted=True)


def _grants_on(cluster: Cluster, node: Node) -> list[Grant]:
    """The grants on a node, oldest first. Groups come last, so that the work in them is dealt with before them."""
    cluster.meter.work += len(node.grants)
    grants = (cluster.grants[number] for number in node.grants)
    return sorted(grants, key=lambda grant: (grant.shape.kind == "group", grant.id))


def _bundles_on(grant: Grant, node: Node) -> list[int]:
    return [number for number, placement in enumerate(grant.placements) if placement and placement.node is node]
