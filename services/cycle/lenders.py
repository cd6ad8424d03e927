"""Whose CPUs nested work may borrow, and how many. The rule is that whatever waits for it lends to it."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import orjson

from ...events import limits
from ...events.values.amounts import CPU, MILLI
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import awaiting, cpus_to_lend, waiting_callers, with_waiters
from ...projections.state.nodes import Room
from ...projections.state.workloads import Grant, Loan, Shape

_WHERE = "queue", "group", "bundle", "selector", "affinity"


class Offer(NamedTuple):
    """The CPUs that one grant can lend. Those of a gang or a group may be in several rooms."""

    of_quota: int
    by_room: dict[Room, int]


def offers_of_waiters(cluster: Cluster, shape: Shape, caller: Grant) -> dict[Grant, Offer]:
    """That of its caller, and then of what waits for that. There are none while its caller can't take it."""
    waiters = with_waiters(cluster, [caller])
    return _offers(cluster, waiters) if _takes_another(cluster, caller, waiters, shape) else {}


def with_other_offers(cluster: Cluster, caller: Grant, offers: dict[Grant, Offer]) -> dict[Grant, Offer]:
    """Those, and the offers of the same user's other callers whose calls wait, and of what waits for them.

    Two whose calls need each other's CPUs would otherwise wait for ever.
    """
    user = user_of(cluster, caller)
    others = [each for each in waiting_callers(cluster) if user_of(cluster, each) == user]
    return _offers(cluster, with_waiters(cluster, [*offers, *others]))


def likeness(cluster: Cluster, shape: Shape, offers: dict[Grant, Offer]) -> Hashable:
    """What a try with these offers depends on. Each caller's calls have a shape, but this is equal for like callers."""
    cluster.meter.work += 5
    lenders = [
        (each.queue, each.flavors.get(CPU), *each.nodes(), offer.of_quota, *offer.by_room.items())
        for each, offer in offers.items()
    ]
    reserves = shape.queue and shape.queue.reserver is shape
    return orjson.dumps({**shape.requirements, "caller": None}), reserves, *lenders


def _takes_another(cluster: Cluster, caller: Grant, waiters: list[Grant], shape: Shape) -> bool:
    """Borrowers take none of a node's slots. So a caller has one of each kind for each of its CPUs, or at least one.

    An actor has more for the jobs that wait for it, as its own borrowers may be among those.
    """
    served = [*{each: None for waiter in waiters for each in awaiting(cluster, waiter)}][: limits.NESTED_CALLS]
    most = sum(max(1, each.shape.request.get(CPU, 0) // MILLI) for each in (caller, *served))
    cluster.meter.work += 2 + len(caller.lent_cpus or ()) // 4
    return sum(cluster.grants[each].shape.kind == shape.kind for each in caller.lent_cpus or ()) < most


def may_need_others(shape: Shape, caller: Grant) -> bool:
    """Whether it asks for more CPUs than its caller has, or for them elsewhere."""
    is_larger = shape.request.get(CPU, 0) > caller.shape.bundles[0].get(CPU, 0)
    return is_larger or any(shape.requirements.get(key) != caller.shape.requirements.get(key) for key in _WHERE)


def user_of(cluster: Cluster, grant: Grant) -> str | None:
    workload = cluster.workloads.get(grant.present_workload)
    return grant.shape.requirements.get("owner") or (workload.user if workload else None)


def _offers(cluster: Cluster, lenders: list[Grant]) -> dict[Grant, Offer]:
    return {lender: _offer(cluster, lender, lenders) for lender in lenders}


def _offer(cluster: Cluster, lender: Grant, waiters: list[Grant]) -> Offer:
    """All of its CPUs that it hasn't lent. A group keeps those of its work that isn't waiting."""
    loans = {cluster.grants[each]: loan for each, loan in (lender.lent_cpus or {}).items()}
    cluster.meter.work += 5 + len(lender.placements) + len(loans)
    unused = _of_members(with_waiters(cluster, [*waiters, *loans])) if lender.shape.kind == "group" else Counter()
    by_room: Counter[Room] = Counter()
    for placement, bundle in zip(lender.placements, lender.shape.bundles, strict=True):
        if placement and not placement.inside:
            by_room[placement.room] += bundle.get(CPU, 0)
        elif placement and placement.inside and placement.phase == "committed":
            by_room[placement.room] += placement.inside.free.get(CPU, 0) + unused[placement.inside]
    of_quota = by_room.total() - Loan.total(loans.values()).of_quota
    for borrower, loan in loans.items():
        by_room[borrower.placement.room] -= loan.of_room
    return Offer(max(0, of_quota), +by_room)


def _of_members(waiters: list[Grant]) -> Counter[Room]:
    """What those that run in groups have to lend, by bundle."""
    cpus: Counter[Room] = Counter()
    for waiter in waiters:
        if "group" in waiter.shape.requirements:
            cpus[waiter.placement.room] += cpus_to_lend(waiter).of_room
    return cpus
