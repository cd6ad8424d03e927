"""How loans of CPUs to nested calls, and jobs' waits for actors, begin and end."""

from ...events import log
from ...events.ids import GrantId
from ...events.values.amounts import CPU
from ..state.cluster import Cluster
from ..state.nesting import drawn
from ..state.workloads import Grant, Loan, Workload
from .ledgers import count_grant


def actor_awaited(cluster: Cluster, event: log.ActorAwaited) -> None:
    actor, client = cluster.workloads[event["workload"]], event["client"]
    _end_wait(cluster, actor, client)
    if "caller" in event:
        begin_wait(actor, client, cluster.grants[event["caller"]])


def begin_wait(actor: Workload, client: str, waiter: Grant) -> None:
    actor.awaited_by, waiter.awaits = actor.awaited_by or {}, waiter.awaits or set()
    actor.awaited_by[client] = waiter.id
    waiter.awaits.add((actor.id, client))


def end_waits_of(cluster: Cluster, waiter: Grant) -> None:
    for actor, client in list(waiter.awaits or ()):
        _end_wait(cluster, cluster.workloads[actor], client)


def end_waits_for(cluster: Cluster, actor: Workload) -> None:
    for client in list(actor.awaited_by or ()):
        _end_wait(cluster, actor, client)


def _end_wait(cluster: Cluster, actor: Workload, client: str) -> None:
    if actor.awaited_by and client in actor.awaited_by:
        waiter = cluster.grants[actor.awaited_by.pop(client)]
        assert waiter.awaits
        waiter.awaits.remove((actor.id, client))
        actor.awaited_by, waiter.awaits = actor.awaited_by or None, waiter.awaits or None


def borrow_cpus(cluster: Cluster, grant: Grant, loans: dict[GrantId, Loan]) -> None:
    """Lower what a grant is to be charged by these loans. Call it while the grant is out of the books."""
    set_borrowed(grant, loans)
    note_at_lenders(cluster, grant)


def set_borrowed(grant: Grant, loans: dict[GrantId, Loan]) -> None:
    grant.borrowed, asked, borrowed = loans or None, grant.shape.request, Loan.total(loans.values())
    grant.charge, grant.placement.bundle = grant.shape.charge(grant.flavors), grant.shape.bundles[0]
    if loans and CPU in asked:
        grant.placement.bundle = asked | {CPU: asked[CPU] - borrowed.of_room}
        if CPU in grant.flavors:
            grant.charge[grant.flavors[CPU], CPU] -= borrowed.of_quota


def note_at_lenders(cluster: Cluster, borrower: Grant) -> None:
    for lender_id, loan in (borrower.borrowed or {}).items():
        lender = cluster.grants[lender_id]
        lender.lent_cpus = (lender.lent_cpus or {}) | {borrower.id: loan}


def end_loans(cluster: Cluster, grant: Grant) -> None:
    """A grant has left the books. What it had borrowed goes back, but for what its own borrowers still run on.

    Those borrow that from its lenders from now on, and are charged for the rest, which it has just freed.
    """
    left = dict(grant.borrowed or {})
    for lender in map(cluster.grants.__getitem__, left):
        lender.lent_cpus = {each: loan for each, loan in (lender.lent_cpus or {}).items() if each != grant.id} or None
    for borrower_id, lent in sorted((grant.lent_cpus or {}).items()):
        borrower = cluster.grants[borrower_id]
        loans = {each: loan for each, loan in (borrower.borrowed or {}).items() if each != grant.id}
        for lender_id, loan in drawn(lent, left).items():
            left[lender_id] = left[lender_id].less(loan)
            loans[lender_id] = Loan.total([loans.get(lender_id, Loan()), loan])
        borrower.outlived_lender |= Loan.total(loans.values()) != Loan.total((borrower.borrowed or {}).values())
        _count(cluster, borrower, -1)
        borrow_cpus(cluster, borrower, loans)
        _count(cluster, borrower, 1)
    grant.lent_cpus = None


def _count(cluster: Cluster, grant: Grant, sign: int) -> None:
    grant.occupy(sign)
    if grant.queue:
        count_grant(cluster, grant.queue, grant, sign)
