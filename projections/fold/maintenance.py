"""How events change maintenance windows, and the deadlines that go with them."""

from collections.abc import Iterable

from ...events import log
from ..state.calendar import Window, with_window
from ..state.cluster import Cluster
from ..state.nodes import Node
from ..state.workloads import Shape
from .deadlines import set_deadline

_JUST_AFTER_S = 0.001  # At its last start itself, work is still in time.


def maintenance_planned(cluster: Cluster, event: log.MaintenancePlanned) -> None:
    node = cluster.nodes.by_name[event["node"]]
    new = Window.of(event["starts_at"], event["ends_at"], event["reason"])
    _change(cluster, node, with_window(node.windows, new), node.in_maintenance)


def maintenance_cancelled(cluster: Cluster, event: log.MaintenanceCancelled) -> None:
    _change(cluster, cluster.nodes.by_name[event["node"]], (), begun=False)


def maintenance_began(cluster: Cluster, event: log.MaintenanceBegan) -> None:
    node = cluster.nodes.by_name[event["node"]]
    _change(cluster, node, node.windows, begun=True)


def maintenance_ended(cluster: Cluster, event: log.MaintenanceEnded) -> None:
    end_first_window(cluster, cluster.nodes.by_name[event["node"]])


def end_first_window(cluster: Cluster, node: Node) -> None:
    node.down_since_maintenance |= node.in_maintenance and node.state in ("dead", "unreachable")
    _change(cluster, node, node.windows[1:], begun=False)


def move_windows(cluster: Cluster, earlier: Node, node: Node) -> None:
    """Give a node that joins anew the windows of the earlier one of its name."""
    if windows := earlier.windows:
        begun = earlier.in_maintenance
        set_windows(cluster, earlier, (), begun=False)
        set_windows(cluster, node, windows, begun)


def _change(cluster: Cluster, node: Node, windows: tuple[Window, ...], begun: bool) -> None:
    set_windows(cluster, node, windows, begun)
    review_last_start(cluster)


def set_windows(cluster: Cluster, node: Node, windows: tuple[Window, ...], begun: bool) -> None:
    """Set a node's windows, with its cordon and its deadline. `begun` says whether the first is under way."""
    cluster.nodes.calendar.replace(node.windows, windows)
    node.windows = windows
    if begun:
        node.cordons["maintenance"] = windows[0].reason
        set_deadline(cluster, node, "maintenance", windows[0].end_if_any)
    else:
        node.cordons.pop("maintenance", None)
        set_deadline(cluster, node, "maintenance", windows[0].starts_at if windows else None)
    cluster.nodes.invalidate(node)


def review_last_start(cluster: Cluster) -> None:
    """Set the deadline `last_start` anew, from all the shapes that hold a reservation."""
    set_deadline(cluster, cluster.nodes.calendar, "last_start", None)
    watch_last_start(cluster, (queue.reserver for queue in cluster.quotas.queues.values() if queue.reserver))


def watch_last_start(cluster: Cluster, reservers: Iterable[Shape]) -> None:
    """Have a deadline pass as soon as one of these shapes becomes too long to start before some node's window.

    A shape's last start on a node is the window's start less the time that the shape needs. No event marks that
    moment, so without a deadline its reservation would go on keeping that node idle.
    """
    calendar = cluster.nodes.calendar
    for shape in reservers if calendar.starts else ():
        # Last starts that have only just gone by count too, as their deadline may not have passed yet.
        missed = calendar.nodes_due_before(cluster.now + shape.lead_s - _JUST_AFTER_S)
        for starts_at in calendar.starts[missed:]:
            if (at := starts_at - shape.lead_s + _JUST_AFTER_S) > cluster.now:
                set_deadline(cluster, calendar, "last_start", min([at, *(calendar.deadlines or {}).values()]))
                break
