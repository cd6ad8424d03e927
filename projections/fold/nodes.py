"""How events change nodes."""

from ...events import log
from ..state.cluster import Cluster
from .maintenance import end_first_window, move_windows


def node_joined(cluster: Cluster, event: log.NodeJoined) -> None:
    earlier = cluster.nodes.by_name.get(event["node"])
    node = cluster.nodes.add(
        event["node"], event["seq"], event["incarnation"], event["address"], event["labels"], event["taints"]
    )
    node.resize(event["capacity"])
    node.slots = event.get("slots")
    if earlier and "user" in earlier.cordons:
        node.cordons["user"] = earlier.cordons["user"]
    if earlier:
        move_windows(cluster, earlier, node)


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


def node_cordoned(cluster: Cluster, event: log.NodeCordoned) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.cordons[event["by"]] = event["reason"]
    cluster.nodes.invalidate(node)


def node_uncordoned(cluster: Cluster, event: log.NodeUncordoned) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.cordons.pop(event["by"], None)
    if event["by"] == "user" and node.in_maintenance:
        end_first_window(cluster, node)
    cluster.nodes.invalidate(node)


def node_lost(cluster: Cluster, event: log.NodeLost) -> None:
    node = cluster.nodes.by_name[event["node"]]
    node.overdue = False
    cluster.nodes.mark_dead(node)
