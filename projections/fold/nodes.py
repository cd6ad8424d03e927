"""How events change nodes."""

from ...events import log
from ..state.cluster import Cluster
from ..state.nodes import Node
from .grants import stop_awaiting_if_heard
from .maintenance import end_first_window, move_windows


def node_joined(cluster: Cluster, event: log.NodeJoined) -> None:
    if node := cluster.nodes.taken_over_by(event):
        _hear(cluster, node, event["incarnation"])
        node.address, node.labels, node.taints = event["address"], event["labels"], event["taints"]
        node.cordons.pop("node", None)  # The new worker reports its own troubles.
        node.occupied, node.gpu_fault = frozenset(), ""
        node.set_failed_gpus(())
        cluster.nodes.set_missing_accounts(node.name, ())
        node.resize(dict.fromkeys(node.capacity, 0) | event["capacity"])
    else:
        node = _add_node(cluster, event)
    node.slots, node.protocol, node.boot = event.get("slots"), event.get("protocol", 1), event.get("boot")
    node.only_for = event.get("only_for")


def _add_node(cluster: Cluster, event: log.NodeJoined) -> Node:
    earlier = cluster.nodes.by_name.get(event["node"])
    node = cluster.nodes.add(
        event["node"], event["seq"], event["incarnation"], event["address"], event["labels"], event["taints"]
    )
    node.resize(event["capacity"])
    if earlier and "user" in earlier.cordons:
        node.cordons["user"] = earlier.cordons["user"]
    if earlier:
        move_windows(cluster, earlier, node)
    return node


def node_unreachable(cluster: Cluster, event: log.NodeUnreachable) -> None:
    cluster.nodes.mark_silent(cluster.nodes.by_name[event["node"]], round(cluster.now - event["silent_s"], 3))


def node_reachable(cluster: Cluster, event: log.NodeReachable) -> None:
    node = cluster.nodes.by_name[event["node"]]
    _hear(cluster, node, node.incarnation)


def _hear(cluster: Cluster, node: Node, incarnation: str) -> None:
    cluster.nodes.mark_heard(node, incarnation)
    node.down_since_maintenance = False
    for grant_id in node.grants:
        stop_awaiting_if_heard(cluster, cluster.grants[grant_id])


def capacity_changed(cluster: Cluster, event: log.NodeCapacityChanged) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.resize(event["capacity"])
    node.labels = event.get("labels", node.labels)
    node.taints = event.get("taints", node.taints)
    cluster.nodes.invalidate(node)


def gpus_occupied(cluster: Cluster, event: log.NodeGpusOccupied) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.occupied = frozenset(event["devices"])
    node.touch()


def gpus_failed(cluster: Cluster, event: log.NodeGpusFailed) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.set_failed_gpus(event["devices"])
    node.gpu_fault = event["reason"]
    cluster.nodes.invalidate(node)


def accounts_missing(cluster: Cluster, event: log.NodeAccountsMissing) -> None:
    cluster.nodes.set_missing_accounts(event["node"], event["users"])


def node_cordoned(cluster: Cluster, event: log.NodeCordoned) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.cordons[event["by"]] = event["reason"]
    if event["drain"]:
        node.lost_tasks.clear()
    cluster.nodes.invalidate(node)


def node_uncordoned(cluster: Cluster, event: log.NodeUncordoned) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.cordons.pop(event["by"], None)
    if event["by"] == "user" and node.in_maintenance:
        end_first_window(cluster, node)
    cluster.nodes.invalidate(node)


def node_lost(cluster: Cluster, event: log.NodeLost) -> None:
    cluster.nodes.mark_dead(node := cluster.nodes.by_name[event["node"]])
    cluster.nodes.forget_one_if_too_many_are_dead(latest=node)
