"""Checking requests that take a node out of service, now or for a window, and that put it back."""

from collections.abc import Iterator

from ...events import limits, log, requests
from ...events.errors import Refused
from ...events.moments import format_time, format_window, parse_time_ahead
from ...events.orders import Receipt
from ...projections.state.calendar import Window, with_window
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ..explain.findings import listed
from ..lifecycle.losses import grants_on
from .node_reports import known_node


def cordon_fact(cluster: Cluster, now: float, request: requests.Cordon, receipt: Receipt) -> log.Fact:
    node, reason = known_node(cluster, request.node), request.reason[: limits.REASON_LENGTH]
    if request.starts is None and request.lasts is None:
        return {"type": "node.cordoned", "node": node.name, "by": "user", "reason": reason, "drain": request.drain}
    starts_at = now if request.starts is None else parse_time_ahead(request.starts, now)
    ends_at = None if request.lasts is None else starts_at + request.lasts
    if ends_at is not None and ends_at <= now:
        raise Refused(f"That window ended at {format_time(ends_at)}. Give one that ends in the future.")
    starts_at = max(starts_at, now)
    windows = with_window(node.windows, Window.of(starts_at, ends_at, reason))
    if len(windows) > limits.WINDOWS_OF_NODE:
        raise Refused(
            f"Node {node.name} has {limits.WINDOWS_OF_NODE} windows, which is the limit. "
            f"`cohortq uncordon {node.name}` cancels them."
        )
    window = next(each for each in reversed(windows) if each.starts_at <= starts_at)
    receipt["notices"] = [
        f"{node.name} is out for maintenance {_when(window)}.",
        *_work_in_the_way(cluster, node, window),
    ]
    return {
        "type": "node.maintenance_planned",
        "node": node.name,
        "starts_at": starts_at,
        "ends_at": ends_at,
        "reason": reason,
    }


def _work_in_the_way(cluster: Cluster, node: Node, window: Window) -> Iterator[str]:
    """Say what becomes of the work that runs on a node now, and that no time limit ends before a window."""
    grants = (grant for grant in grants_on(cluster, node) if not grant.stopped and grant.bundles_on(node))
    late = {grant.workload: None for grant in grants if grant.ends_at is None or grant.ends_at > window.starts_at}
    workloads = list(filter(None, map(cluster.workloads.get, late)))
    if drained := listed(each.label for each in workloads if each.restarts):
        yield f"If still running on {node.name} at its start, these are stopped and start again: {drained}."
    if left := listed(each.label for each in workloads if not each.restarts):
        yield f"These may never start twice, so they are left running on {node.name}: {left}."


def uncordon_fact(cluster: Cluster, request: requests.Uncordon, receipt: Receipt) -> log.Fact:
    """Lift a user's cordon and a window that is under way. Only if there is neither, cancel the planned windows."""
    node = known_node(cluster, request.node)
    planned = listed(map(_when, node.windows[node.in_maintenance :]))
    if planned and not (node.in_maintenance or "user" in node.cordons):
        receipt["notices"] = [f"The maintenance of {node.name} is cancelled: {planned}."]
        return {"type": "node.maintenance_cancelled", "node": node.name}
    receipt["notices"] = [f"{node.name} is uncordoned{', which ends its maintenance' if node.in_maintenance else ''}."]
    if planned:
        receipt["notices"].append(f"Maintenance of {node.name} is still planned {planned}. Uncordon again to cancel.")
    if node.alive and "node" in node.cordons:
        receipt["notices"].append(f"The worker of {node.name} still takes no work: {node.cordons['node']}")
    return {"type": "node.uncordoned", "node": node.name, "by": "user"}


def _when(window: Window) -> str:
    return format_window(window.starts_at, window.end_if_any)
