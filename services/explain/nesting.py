"""What `why` says of the CPUs that are lent to nested calls."""

from collections.abc import Iterable

from ...events.ids import GrantId
from ...events.values.amounts import CPU
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import takes_nested_calls, waiters_for
from ...projections.state.workloads import Loan, Shape, Workload
from .findings import listed


def loans_in_use(cluster: Cluster, workload: Workload) -> str:
    """A sentence on what a running workload has borrowed, and one on what it lends. Each starts with a space."""
    grants = [grant for grant in (workload.grants or {}).values() if not grant.stopped]
    lenders = _jobs(cluster, (each for grant in grants for each in _some(grant.borrowed)))
    borrowers = _jobs(cluster, (each for grant in grants for each in _some(grant.lent_cpus)))
    borrows = f" It runs on CPUs lent by {lenders}." if lenders else ""
    return borrows + (f" It lends its CPUs to {borrowers}." if borrowers else "")


def loans_awaited(cluster: Cluster, shape: Shape) -> str | None:
    """For nested work that waits, why its caller's CPUs don't let it start."""
    if not (waiters := {each.id: each for each in waiters_for(cluster, shape)}):
        return None
    caller = waiters[shape.requirements["caller"]]
    name = _jobs(cluster, [caller.id])
    lenders = [each for each in waiters.values() if each.shape.request.get(CPU)]
    if not lenders:
        return f"Its caller, {name}, has no CPUs to lend it, and no job that has some waits for {name}."
    who = f"Its caller, {name},"
    if others := _jobs(cluster, (each.id for each in lenders if each is not caller)):
        who += f" and what waits for that ({others})"
    nodes = [node for lender in lenders for node in lender.nodes()]
    if not any(map(takes_nested_calls, nodes)):
        return f"{who} can't lend it room, as the node {nodes[0].name} starts nothing."
    if borrowers := [each for lender in (caller, *lenders) for each in lender.lent_cpus or () if each not in waiters]:
        return f"{who} can lend it CPUs after {_jobs(cluster, borrowers)}."
    return f"{who} can lend it only CPUs. It waits its turn for all else."


def _some(loans: dict[GrantId, Loan] | None) -> list[GrantId]:
    """The grants of those loans that aren't only of a slot."""
    return [grant for grant, loan in (loans or {}).items() if any(loan)]


def _jobs(cluster: Cluster, grants: Iterable[GrantId]) -> str:
    ids = dict.fromkeys(cluster.grants[grant].present_workload for grant in sorted(grants))
    return listed(cluster.workloads[each].label if each in cluster.workloads else f"job {each}" for each in ids)
