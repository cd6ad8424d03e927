"""Waits for nodes that are out of service, or about to be, in words."""

from ...events.moments import format_window
from ...events.values.durations import format_duration
from ...projections.state.calendar import UNTIMED_LEAD_S
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node, room_of
from ...projections.state.workloads import Shape
from ...projections.views.cluster import cordon_reason
from ..lifecycle.groups import needed_until_in_group, usable_bundles
from ..placement.place import NodeRequest


def outage(cluster: Cluster, shape: Shape, node_request: NodeRequest) -> str | None:
    """Name the maintenance that keeps work off a node which could hold it, or say that its own node is out."""
    node = node_request.preferred
    if node and node_request.pinned and not node.ready and not node.in_maintenance:
        reasons = (cordon_reason(node) or "").removesuffix(".")
        if not reasons and node.down_since_maintenance:
            reasons = "since its maintenance"
        state = node.state if node.alive else "down"
        text = f"It waits for its node {node.name}, which is {state}{f' ({reasons})' if reasons else ''}."
        is_due = node.is_due_before(node_request.needed_until)
        return f"{text} {_maintenance_in_the_way(shape, [node])}" if is_due else text
    if not cluster.nodes.calendar.starts:
        return None
    cluster.meter.work += len(cluster.nodes.by_name) * node_request.work_per_node
    at_any_time = node_request._replace(needed_until=0)
    due = [
        node
        for node in cluster.nodes.by_name.values()
        if node.is_due_before(node_request.needed_until)
        and (node.ready or node.in_maintenance)
        and at_any_time.allows(node)
        and any(map(node.could_hold, node_request.distinct_bundles))
    ]
    return _maintenance_in_the_way(shape, due) if due else None


def outage_in_group(cluster: Cluster, shape: Shape) -> str | None:
    """Name the maintenance that keeps work in a group out of every bundle that is large enough for it."""
    if not cluster.nodes.calendar.starts:
        return None
    bundles, needed_until = usable_bundles(cluster, shape).values(), needed_until_in_group(cluster, shape)
    nodes = list({each.node: None for each in bundles if room_of(each.bundle).fits(shape.request)})
    if nodes and all(node.is_due_before(needed_until) for node in nodes):
        return _maintenance_in_the_way(shape, nodes)
    return None


def _maintenance_in_the_way(shape: Shape, nodes: list[Node]) -> str:
    """Say why work can't start on these nodes for their windows. The one that is back first is named."""
    node = min(nodes, key=lambda node: (node.windows[0].ends_at, node.name))
    window, others = node.windows[0], f" Maintenance keeps it off {len(nodes):,} nodes in all." * (len(nodes) > 1)
    maintenance = f"maintenance of {node.name} {format_window(window.starts_at, window.end_if_any)}"
    if node.in_maintenance:
        return f"It waits for the end of the {maintenance}.{others}"
    if time_s := shape.requirements.get("time_s"):
        why = f"With its time limit of {format_duration(time_s)}, it wouldn't end before"
    elif shape.requirements.get("uninterruptible"):
        why = "With no time limit and no restart, it doesn't start before"
    else:
        why = f"With no time limit, it doesn't start in the {UNTIMED_LEAD_S / 3600:g} hours before"
    return f"{why} the {maintenance}.{others} With a --time that ends before then, it could start there."
