"""What a workload does about its preferred node.

| the node is | with no flag | with the flag |
|---|---|---|
| free enough | runs there | runs there |
| busy, cordoned, or due for maintenance | waits for it | `spill_on_busy`: runs anywhere. `fail_on_busy`: fails |
| dead, unknown, too small or barred | fails | `spill_on_failure`: runs anywhere |

A dead node that was cordoned or stopped cleanly is expected back. It counts as busy, except with `spill_on_failure`.
"""

from ...events.errors import suggestion
from ...events.values.amounts import GPU, format_amounts
from ...projections.state.cluster import Cluster
from ...projections.state.dependencies import ALL_TASKS
from ...projections.state.nodes import Node, room_of
from ...projections.state.workloads import Shape, Workload
from .constraints import unmatched_key, untolerated
from .flavors import matching_by_group, tolerations_in_any_flavor
from .gpus import share_out


def preference(cluster: Cluster, shape: Shape) -> tuple[Node | None, bool]:
    """The preferred node if it is of any use, and whether no other will do."""
    affinity = shape.requirements["affinity"]
    if _unusable(cluster, shape):
        return None, not affinity["spill_on_failure"]
    return cluster.nodes.by_name[affinity["node"]], not affinity["spill_on_busy"]


def node_of_input(cluster: Cluster, workload: Workload) -> Node | None:
    """Where the input of a batch's next call is, which it prefers to other nodes, but doesn't wait for.

    A call for GPUs is placed so as to waste none of those instead.
    """
    nodes, shape = workload.input_nodes or {}, workload.shape
    if "affinity" in shape.requirements or GPU in shape.request:
        return None
    node = cluster.nodes.by_name.get(nodes.get(workload.unstarted.first()) or nodes.get(ALL_TASKS, ""))
    return node if node and not node.exiting else None


def affinity_failure(cluster: Cluster, shape: Shape) -> str | None:
    """Why work of this shape must fail because of its preferred node, or None if it needn't."""
    affinity = shape.requirements.get("affinity")
    if affinity is None:
        return None
    if fault := _unusable(cluster, shape):
        if affinity["spill_on_failure"]:
            return None
        hint = ""
        if affinity["node"] not in cluster.nodes.by_name:
            cluster.meter.work += 30 * len(cluster.nodes.by_name)
            hint = suggestion(affinity["node"], cluster.nodes.by_name)
        return f"Its node {affinity['node']} {fault}.{hint}"
    node = cluster.nodes.by_name[affinity["node"]]
    has_slots = node.free_slots(shape.slot) >= len(shape.bundles)
    in_service = node.ready and not node.is_due_before(cluster.now + shape.lead_s)
    if affinity["fail_on_busy"] and not (
        in_service and has_slots and share_out(node, shape.bundles, (), cluster.meter)
    ):
        return f"Its node {node.name} is busy, and it was told to fail then."
    return None


def _unusable(cluster: Cluster, shape: Shape) -> str | None:
    node = cluster.nodes.by_name.get(shape.requirements["affinity"]["node"])
    if node is None:
        return "is unknown"
    if not node.alive and (shape.requirements["affinity"]["spill_on_failure"] or not node.is_expected_back):
        return "is dead"
    if not node.can_run_as(shape.requirements.get("owner")):
        return f"is only for {node.only_for}, as its worker isn't root"
    if key := unmatched_key(shape.requirements.get("selector", {}), node.labels):
        return f"doesn't match its selector on {key}"
    for options in matching_by_group(cluster, shape.queue, shape) if shape.queue else ():
        flavors = [cluster.quotas.flavor(name) for option in options for name in option.flavors.values()]
        if flavors and not any(flavor["labels"].items() <= node.labels.items() for flavor in flavors):
            return "has the labels of no flavor that it can take"
    if taint := untolerated(node.taints, tolerations_in_any_flavor(cluster, shape)):
        return f"has the taint {taint['key']}, which it doesn't tolerate"
    if not share_out(room_of(node.capacity), shape.bundles, (), cluster.meter):
        has = {resource: node.capacity.get(resource, 0) for resource in shape.request}
        return f"is too small: it has {format_amounts(has)}, and {format_amounts(shape.request)} is asked"
    return None
