"""Nested calls: what waits for them, and the arithmetic of its loans to them.

A lender stays charged for the CPUs that it lends, and the borrower is charged only for the rest of its request.
"""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from ...events.ids import GrantId
from ...events.reports import WORKER_IS_DRAINING
from ...events.values.amounts import CPU
from .cluster import Cluster
from .nodes import Node
from .workloads import Grant, Loan, Queue, Shape


def caller_of(cluster: Cluster, shape: Shape) -> Grant | None:
    """The grant of the job that submitted this work, while that runs."""
    caller = cluster.grants.get(shape.requirements["caller"]) if "caller" in shape.requirements else None
    return caller if caller and not caller.stopped else None


def waiting_callers(cluster: Cluster) -> list[Grant]:
    """The callers that have calls which are yet to start, oldest first."""
    cluster.meter.work += len(cluster.waiting.nested)
    callers = {caller_of(cluster, shape) for shape in cluster.waiting.nested if shape.waiting}
    return sorted(filter(None, callers), key=attrgetter("id"))


def awaiting(cluster: Cluster, actor: Grant) -> list[Grant]:
    """The running jobs that have said that they wait for this actor."""
    workload = cluster.workloads.get(actor.workload)
    if not (workload and workload.awaited_by):
        return []
    cluster.meter.work += len(workload.awaited_by) // 8
    return [cluster.grants[each] for each in dict.fromkeys(workload.awaited_by.values())]


def waiters_for(cluster: Cluster, shape: Shape) -> list[Grant]:
    """All that waits for this work to start, its caller first. Nothing does unless it has one."""
    return with_waiters(cluster, [caller]) if (caller := caller_of(cluster, shape)) else []


def with_waiters(cluster: Cluster, grants: Iterable[Grant]) -> list[Grant]:
    """These grants, and then all that waits for them, the nearest first.

    Work is waited for by its caller and by its group, and an actor also by the jobs that it has yet to answer.
    """
    found = list(seen := dict.fromkeys(grants))
    for grant in found:
        group = (
            cluster.workloads.get(grant.shape.requirements["group"]) if "group" in grant.shape.requirements else None
        )
        for waiter in caller_of(cluster, grant.shape), group and group.own_grant(), *awaiting(cluster, grant):
            if waiter and waiter not in seen:
                seen[waiter] = None
                found.append(waiter)
    cluster.meter.work += len(found)
    return found


def takes_nested_calls(node: Node) -> bool:
    """A cordon lets running work finish, which may take the calls that it makes. Only a node's own trouble doesn't."""
    is_able = node.cordons.get("node", WORKER_IS_DRAINING) == WORKER_IS_DRAINING
    return node.alive and node.silent_since is None and is_able


def cpus_to_lend(grant: Grant) -> Loan:
    """It can lend on what it has borrowed, too."""
    cpus = grant.shape.request.get(CPU, 0)
    return Loan(cpus, cpus).less(Loan.total((grant.lent_cpus or {}).values()))


def shares_quota(lender: Grant, queue: Queue | None, flavors: Mapping[str, str]) -> bool:
    """Whether its CPUs are charged where those of work in this queue and these flavors would be."""
    return queue is not None and lender.queue is queue and lender.flavors.get(CPU) == flavors.get(CPU)


def drawn(wanted: Loan, available: Mapping[GrantId, Loan]) -> dict[GrantId, Loan]:
    """What each lends towards what is wanted, the first as much as it can."""
    loans = {}
    for lender, most in available.items():
        if any(loan := Loan(*map(min, wanted, most))):
            loans[lender], wanted = loan, wanted.less(loan)
    return loans
