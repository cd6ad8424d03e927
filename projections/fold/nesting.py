"""How loans of CPUs to nested calls begin and end."""

from collections import Counter

from ...events.ids import GrantId
from ...events.values.amounts import CPU
from ..state.cluster import Cluster
from ..state.nesting import borrowed_from
from ..state.workloads import BorrowedCpus, Grant
from .ledgers import count_grant


def borrow_cpus(cluster: Cluster, grant: Grant, loans: dict[GrantId, int]) -> None:
    """Lower what a grant is to be charged by what these loans cover. Call it while the grant is out of the books."""
    lenders = {cluster.grants[lender]: amount for lender, amount in loans.items()}
    set_borrowed(grant, borrowed_from(lenders, grant.queue, grant.flavors, grant.placement.room))
    note_at_lenders(cluster, grant)


def set_borrowed(grant: Grant, borrowed: BorrowedCpus | None) -> None:
    grant.borrowed, asked = borrowed, grant.shape.request
    grant.charge, grant.placement.bundle = grant.shape.charge(grant.flavors), grant.shape.bundles[0]
    if borrowed and CPU in asked:
        grant.placement.bundle = asked | {CPU: asked[CPU] - borrowed.of_room}
        if CPU in grant.flavors:
            grant.charge[grant.flavors[CPU], CPU] -= borrowed.of_quota


def note_at_lenders(cluster: Cluster, borrower: Grant) -> None:
    for lender_id, amount in borrower.borrowed.lenders.items() if borrower.borrowed else ():
        lender = cluster.grants[lender_id]
        lender.lent_cpus = (lender.lent_cpus or {}) | {borrower.id: amount}


def end_loans(cluster: Cluster, grant: Grant) -> None:
    """A grant has left the books. What it had borrowed goes back, but for what its own borrowers still run on.

    Those borrow that from its lenders from now on, and are charged for the rest, which it has just freed.
    """
    left = Counter(grant.borrowed.lenders if grant.borrowed else {})
    for lender in map(cluster.grants.__getitem__, left):
        lender.lent_cpus = {
            each: amount for each, amount in (lender.lent_cpus or {}).items() if each != grant.id
        } or None
    for borrower_id, amount in sorted((grant.lent_cpus or {}).items()):
        taken: Counter[GrantId] = Counter()
        for lender_id in sorted(left):
            taken[lender_id] = min(left[lender_id], amount - taken.total())
        left.subtract(taken)
        _replace_lender(cluster, cluster.grants[borrower_id], grant.id, +taken)
    grant.lent_cpus = None


def _replace_lender(cluster: Cluster, borrower: Grant, gone: GrantId, others: Counter[GrantId]) -> None:
    before = borrower.borrowed
    assert before
    loans = Counter(before.lenders)
    del loans[gone]
    loans.update(others)
    lenders = {cluster.grants[lender]: loans[lender] for lender in sorted(loans)}
    after = borrowed_from(lenders, borrower.queue, borrower.flavors, borrower.placement.room)
    # Its charge never falls, as nothing would wake the work that could use what that frees.
    after = BorrowedCpus(after.lenders, min(before.of_quota, after.of_quota), min(before.of_room, after.of_room))
    _count(cluster, borrower, -1)
    set_borrowed(borrower, after if lenders else None)
    _count(cluster, borrower, 1)
    note_at_lenders(cluster, borrower)


def _count(cluster: Cluster, grant: Grant, sign: int) -> None:
    grant.occupy(sign)
    if grant.queue:
        count_grant(cluster, grant.queue, grant, sign)
