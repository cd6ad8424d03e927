"""What follows when a node changes, is cordoned or is lost."""

from collections.abc import Container

from ...events import log
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Decider, Pass
from .endings import abandon, stop, work_in
from .groups import give_up_bundles
from .losses import grants_on, lose


def on_node_changed(pass_: Pass, fact: log.NodeCapacityChanged | log.NodeUncordoned | log.NodeAccountsMissing) -> None:
    decider = pass_.log_fact(fact)
    node = decider.cluster.nodes.by_name[fact["node"]]
    if fact["type"] == "node.uncordoned" or "labels" in fact:
        wake_work_for(decider, node)
    else:
        _note_change(decider, node)


def wake_work_for(decider: Decider, node: Node) -> None:
    """Wake the work that may now be able to use a node, or a group's bundle on it."""
    _note_change(decider, node)
    for grant in grants_on(decider.cluster, node):
        if grant.shape.kind == "group":
            decider.pass_.triggers.bundle_freed.setdefault(grant.workload, decider.cause)


def _note_change(decider: Decider, node: Node) -> None:
    """Note that a node has changed. That is an event from outside, so earlier victims may be preempted again."""
    nodes = decider.cluster.nodes
    # Those that lack accounts get the work which this change leaves nowhere else to go.
    for each in node, *map(nodes.by_name.__getitem__, sorted(nodes.missing_accounts)):
        decider.pass_.triggers.node_changed.setdefault(each, decider.cause)
    decider.cluster.meter.work += len(nodes.missing_accounts) + len(decider.cluster.quotas.trees) // 16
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
    """Send back what hadn't started on a node. A drain also stops what runs there, unless it may never restart.

    A drain leaves the grants in `spared` alone.
    """
    cluster = decider.cluster
    for grant in grants_on(cluster, node):
        bundles = grant.bundles_on(node)  # None are left of a gang whose ranks there have exited.
        if grant.id not in cluster.grants or grant.stopped or not bundles:
            continue
        if grant.awaiting_exit and not grant.shape.two_phase and "group" not in grant.shape.requirements:
            abandon(decider, grant, f"Node {node.name} was cordoned.")
        elif not drain or grant in spared:
            continue
        elif grant.shape.kind == "group":
            _move_bundles(decider, grant, bundles, f"Node {node.name} was drained.")
        elif "group" not in grant.shape.requirements and _may_restart(cluster, grant):
            stop(decider, grant, "drained")


def on_gpus_failed(pass_: Pass, fact: log.NodeGpusFailed) -> None:
    """Take back what was promised on a failed GPU. A job that runs on it is left to fail or finish by itself."""
    cluster = pass_.cluster
    decider = pass_.log_fact(fact)
    node, reason = cluster.nodes.by_name[fact["node"]], f"A GPU of node {fact['node']} failed."
    _note_change(decider, node)
    for grant in grants_on(cluster, node):
        if grant.id not in cluster.grants or grant.stopped:
            continue
        bundles = [
            number
            for number, placement in enumerate(grant.placements)
            if placement and placement.node is node and node.failed_gpus.intersection(placement.devices)
        ]
        if bundles and grant.shape.kind == "group":
            _move_bundles(decider, grant, bundles, reason)
        elif bundles and not grant.launched:
            abandon(decider, grant, reason)


def _move_bundles(decider: Decider, group: Grant, bundles: list[int], reason: str) -> None:
    """Have a group's bundles placed anew, unless work runs in them that may never start twice."""
    if all(_may_restart(decider.cluster, member) for member in work_in(decider.cluster, group, bundles)):
        give_up_bundles(decider, group, bundles, reason)


def _may_restart(cluster: Cluster, grant: Grant) -> bool:
    workload = cluster.workloads.get(grant.workload)
    return workload is None or workload.restarts > 0


def on_node_lost(pass_: Pass, fact: log.NodeLost) -> None:
    cluster = pass_.cluster
    node, reason = cluster.nodes.by_name[fact["node"]], f"Node {fact['node']} was lost: {fact['reason']}."
    if node.silent_since is None:
        pass_.order(node, {"order": "dismissed"})
    else:  # It may return. An empty batch is enough to have the commit let its orders expire.
        pass_.orders.setdefault(node.incarnation, [])
    decider = pass_.log_fact(fact)
    _note_change(decider, node)
    for grant in grants_on(cluster, node):
        lose(decider, grant, node, reason)
