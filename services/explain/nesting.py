"""What `why` says of the CPUs that calls lend to their own calls."""

from collections.abc import Iterable

from ...events.ids import GrantId
from ...events.values.amounts import CPU
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import callers_of, takes_nested_calls
from ...projections.state.workloads import Shape, Workload
from .findings import listed


def loans_in_use(cluster: Cluster, workload: Workload) -> str:
    """A sentence on what a running workload has borrowed, and one on what it lends. Each starts with a space."""
    grants = [grant for grant in (workload.grants or {}).values() if not grant.stopped]
    lenders = _jobs(cluster, (each for grant in grants if grant.borrowed for each in grant.borrowed.lenders))
    borrowers = _jobs(cluster, (each for grant in grants for each in grant.lent_cpus or ()))
    borrows = f" It runs on CPUs lent by {lenders}." if lenders else ""
    return borrows + (f" It lends its CPUs to {borrowers}." if borrowers else "")


def loans_awaited(cluster: Cluster, shape: Shape) -> str | None:
    """For nested work that waits, why its caller's CPUs don't let it start."""
    if (caller := next(callers_of(cluster, shape), None)) is None:
        return None
    name = _jobs(cluster, [caller.id])
    if not caller.shape.request.get(CPU):
        return (
            f"Its caller, {name}, has no CPUs to lend it. If the work that holds the CPUs waits for {name}, this wait "
            f"never ends: give {name} a CPU with resources={{'cpu': 1}}."
        )
    if "group" in caller.shape.requirements and "group" not in shape.requirements:
        return (
            f"Its caller, {name}, is in a group, and lends only to work in that. If the group holds what it needs, "
            "this wait never ends: submit it with the option group=."
        )
    if not takes_nested_calls(node := caller.placement.node):
        return f"Its caller, {name}, can't lend it room, as the node {node.name} starts nothing."
    if caller.lent_cpus:
        return f"Its caller, {name}, can lend it CPUs after {_jobs(cluster, caller.lent_cpus)}."
    return f"Its caller, {name}, can lend it only CPUs. It waits its turn for all else."


def _jobs(cluster: Cluster, grants: Iterable[GrantId]) -> str:
    ids = dict.fromkeys(cluster.grants[grant].present_workload for grant in sorted(grants))
    return listed(cluster.workloads[each].label if each in cluster.workloads else f"job {each}" for each in ids)
