"""The records of nodes and queues."""

from collections.abc import Mapping

from ...events.values.amounts import GPU, MILLI, all_in_units, in_units
from ..state.cluster import Cluster
from ..state.nodes import Node
from ..state.quotas import FlavorResource
from ..state.workloads import Queue
from .records import DeathRecord, Gpu, NodeRecord, QueueRecord, QuotaUse, WorkloadState
from .text import clauses


def node_record(cluster: Cluster, node: Node, death: DeathRecord | None = None) -> NodeRecord:
    record: NodeRecord = {
        "name": node.name,
        "state": node.state,
        "reason": cordon_reason(node),
        "incarnation": node.incarnation,
        "address": node.address,
        "capacity": all_in_units(node.capacity),
        "free": {name: in_units(name, max(0, node.free[name]) * node.alive) for name in node.capacity},
        "gpus": _gpus(cluster, node),
        "running": len(node.grants),
        "labels": node.labels,
        "taints": node.taints,
    }
    if node.alive and node.silent_since is not None:
        grants = map(cluster.grants.__getitem__, sorted(node.grants))
        record["silent_since"] = node.silent_since
        record["awaited"] = {each.workload: each.awaited_until for each in grants if each.awaited_until is not None}
    if death and not node.alive:
        record["death"] = death
    if node.gpu_fault and node.alive:
        record["gpu_fault"] = node.gpu_fault
    if node.only_for and cluster.shared:
        record["only_for"] = node.only_for
    if users := cluster.nodes.missing_accounts.get(node.name):
        record["missing_accounts"] = sorted(users)
    if node.windows:
        record["maintenance"] = [
            {
                "starts_at": window.starts_at,
                "ends_at": window.end_if_any,
                "reason": window.reason,
                "begun": node.in_maintenance and window is node.windows[0],
            }
            for window in node.windows
        ]
    return record


def cordon_reason(node: Node) -> str | None:
    """Why a node is cordoned. What its worker said, such as that it is draining, is out of date once it is dead."""
    reasons = (
        reason or "maintenance" if by == "maintenance" else reason
        for by, reason in node.cordons.items()
        if node.alive or by != "node"
    )
    return clauses(reasons) or ("Its worker has stopped." if "node" in node.cordons and not node.alive else None)


def _gpus(cluster: Cluster, node: Node) -> list[Gpu]:
    holders: dict[int, dict[str, None]] = {
        device: {} for device in range(node.installed_gpus) if device not in node.failed_gpus
    }
    for grant in map(cluster.grants.__getitem__, sorted(node.grants) if holders else ()):
        for placement in grant.placements:
            if placement and placement.node is node:
                for device in holders.keys() & placement.devices:
                    holders[device][grant.workload] = None
    return [
        {
            "device": device,
            "free": in_units(GPU, max(0, node.devices[device]) * node.alive),
            "occupied": device in node.occupied,
            "jobs": list(jobs),
        }
        for device, jobs in holders.items()
    ]


def queue_record(queue: Queue, local_queues: list[str], counts: Mapping[tuple[str, WorkloadState], int]) -> QueueRecord:
    """A queue's record. `counts` has the number of workloads, by the queue that they name and by their state."""
    names = {queue.name, *local_queues}
    flavor_resources = dict.fromkeys([*queue.quota, *sorted(queue.used)])
    return {
        "name": queue.name,
        "cohort": queue.parent.name if queue.parent else None,
        "root": queue.tree.root.name if queue.parent else None,
        "strategy": queue.spec["strategy"],
        "weight": queue.weight / MILLI,
        "inactive": queue.inactive or None,
        "local_queues": local_queues,
        "pending": sum(counts.get((name, "pending"), 0) for name in names),
        "running": sum(counts.get((name, "running"), 0) for name in names),
        "quotas": [_quota_use(queue, flavor_resource) for flavor_resource in flavor_resources],
        "default_time_s": queue.spec["default_time_s"],
        "max_time_s": queue.spec["max_time_s"],
    }


def _quota_use(queue: Queue, flavor_resource: FlavorResource) -> QuotaUse:
    flavor, resource = flavor_resource
    nominal, used, kept = (
        queue.quota.get(flavor_resource, 0),
        queue.used.get(flavor_resource, 0),
        queue.kept.get(flavor_resource, 0),
    )
    limited = resource in queue.group_of
    shares = limited and queue.parent is not None
    return {
        "flavor": flavor,
        "resource": resource,
        "nominal": in_units(resource, nominal) if limited else None,
        "used": in_units(resource, used),
        "borrowed": in_units(resource, max(0, used - nominal) * shares),
        "lendable": in_units(resource, max(0, nominal - max(used, kept)) * shares),
        "borrow_limit": in_units(resource, queue.ceiling[flavor_resource] - nominal)
        if flavor_resource in queue.ceiling
        else None,
        "lend_limit": in_units(resource, nominal - kept) if flavor_resource in queue.kept else None,
    }
