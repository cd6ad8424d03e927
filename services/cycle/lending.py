"""Nested calls that found no quota or room start on the CPUs of what waits for them, as `lenders` finds that.

A caller may be waiting for its calls, so they don't wait their turn for that: whatever is before them might be waiting
for the caller. A lender never needs its CPUs back in order to go on. So each CPU is either used by a call that needs no
other, or can be lent, and no calls wait for CPUs in a circle.

For whatever a loan doesn't cover, such as GPUs, they do wait their turn: see `admission.loan_turns`.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from ...events import log
from ...events.ids import GrantId
from ...events.values.amounts import CPU
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import caller_of, drawn, shares_quota, takes_nested_calls, waiters_for
from ...projections.state.nodes import Node, Room
from ...projections.state.workloads import Grant, Loan, Shape
from ..admission.assess import Fits, assess
from ..admission.backfill import Reservations
from ..admission.flavor_choice import Choice
from ..admission.hypothetical import Hypothesis
from ..admission.loan_turns import waits_its_turn
from ..lifecycle.groups import placement_beside, placement_in_group
from ..lifecycle.launch import admit
from ..passes.current import Decider
from ..placement.flavors import combinations, options_by_group
from ..placement.gpus import pick_devices
from ..placement.place import ProposedPlacement, node_request_of
from .lenders import Offer, likeness, may_need_others, offers_of_waiters, user_of, with_other_offers

# Every pass tries all nested work that waits. So once a user's tries have cost this much in vain, each of their other
# callers gets only one, with no offers but those of what waits for it.
VAIN_WORK_OF_USER = 10_000


class _Start(NamedTuple):
    """In which flavors nested work would start, and where."""

    flavors: dict[str, str]
    spot: log.LoggedPlacement
    room: Room
    fits: Fits | None = None  # None in a group, whose work takes no turn in a queue.

    @classmethod
    def of(cls, fits: Fits) -> "_Start":
        return cls(fits.choice.option.flavors, fits.proposals[0].logged(), fits.proposals[0].node, fits)


def lend_cpus(decider: Decider, reservations: Reservations) -> bool:
    """Start the nested work that loans let start, and say whether there was any. Call it once the cycles rest."""
    cluster, has_lent = decider.cluster, False
    waiting = [shape for shape in cluster.waiting.nested if shape.waiting and _has_quota_but_for_cpus(shape)]
    cluster.meter.work += len(cluster.waiting.nested) // 4
    tried_in_vain: set[Hashable] = set()
    callers_tried: set[Grant] = set()
    vain_work: Counter[str | None] = Counter()
    for shape in sorted(waiting, key=lambda shape: shape.waiting.first().submitted):
        if has_lent and decider.pass_.has_spent():
            break
        if (caller := caller_of(cluster, shape)) is None:
            continue
        user, work_before = user_of(cluster, caller), cluster.meter.work
        has_budget = vain_work[user] < VAIN_WORK_OF_USER
        if has_budget or caller not in callers_tried:
            callers_tried.add(caller)
            if _try(decider, shape, caller, has_budget, reservations, tried_in_vain):
                has_lent = True
            else:
                vain_work[user] += cluster.meter.work - work_before
    return has_lent


def _try(
    decider: Decider, shape: Shape, caller: Grant, has_budget: bool, reservations: Reservations, in_vain: set[Hashable]
) -> bool:
    """Start a shape's first work on loan, unless a like try was in vain, and say whether it did."""
    cluster = decider.cluster
    if not (offers := offers_of_waiters(cluster, shape, caller)):
        return False
    asks_others = has_budget and may_need_others(shape, caller)
    if (alike := (likeness(cluster, shape, offers), user_of(cluster, caller), asks_others)) in in_vain:
        return False
    if _start_on_loan(
        decider, shape, with_other_offers(cluster, caller, offers) if asks_others else offers, reservations
    ):
        return True
    in_vain.add(alike)
    return False


def _has_quota_but_for_cpus(shape: Shape) -> bool:
    """A quick check, which spares each pass a try of all the calls that wait for GPUs."""
    return not shape.queue or all(name == CPU or shape.queue.has_some(name) for name in shape.request)


def _start_on_loan(decider: Decider, shape: Shape, offers: dict[Grant, Offer], reservations: Reservations) -> bool:
    for start in _starts(decider.cluster, shape, offers):
        loans = _loans(shape, offers, start)
        borrowed = Loan.total(loans.values())
        if _has_the_rest(shape, borrowed, start.flavors, start.room) and not (
            start.fits and waits_its_turn(reservations, shape, start.fits, borrowed)
        ):
            _admit_on_loan(decider, shape, start, loans)
            return True
    return False


def _admit_on_loan(decider: Decider, shape: Shape, start: _Start, loans: dict[GrantId, Loan]) -> None:
    grants = decider.cluster.grants
    logged: list[log.CpuLoan] = [
        {"grant": lender, "workload": grants[lender].present_workload, "of_quota": of_quota, "of_room": of_room}
        for lender, (of_quota, of_room) in loans.items()
    ]
    decider.pass_.triggers.leaving_line(shape.waiting.first(), decider.cause)
    admit(decider, shape, start.flavors, [start.spot], cpu_loans=logged)
    decider.wake(shape)


def _starts(cluster: Cluster, shape: Shape, offers: dict[Grant, Offer]) -> Iterator[_Start]:
    if anywhere := _start_if_all_lent(cluster, shape, offers):
        yield anywhere
    waiters = (each for each in waiters_for(cluster, shape) if each.shape.request.get(CPU))
    for room, node in {each.room: each.node for waiter in waiters for each in waiter.placements if each}.items():
        yield from _starts_beside(cluster, shape, node, room)


def _start_if_all_lent(cluster: Cluster, shape: Shape, offers: dict[Grant, Offer]) -> _Start | None:
    """How it could start with no preemption, if all that is offered were free."""
    with Hypothesis(cluster) as suppose:
        for lender, offer in offers.items():
            _suppose_lent(suppose, lender, offer, shape)
        if "group" in shape.requirements:
            spot = placement_in_group(cluster, shape)
            group = cluster.workloads[shape.requirements["group"]].own_grant()
            bundle = spot and group and group.placements[spot["bundle"]]
            return _Start({}, spot, bundle.inside) if spot and bundle and bundle.inside else None
        if shape.queue is None or shape.queue.inactive:
            return None
        fits = assess(cluster, shape.queue, shape)
        return _Start.of(fits) if isinstance(fits, Fits) and not fits.victims else None


def _starts_beside(cluster: Cluster, shape: Shape, node: Node, room: Room) -> Iterator[_Start]:
    """How it could start beside something that waits for it, given the CPUs.

    That has its place already, so it doesn't matter that the node is cordoned, or that CPU quota was lowered.
    """
    queue, others = shape.queue, {name: amount for name, amount in shape.request.items() if name != CPU}
    if not (takes_nested_calls(node) and room.fits(others)):
        return
    if "group" in shape.requirements:
        if spot := placement_beside(cluster, shape, room):
            yield _Start({}, spot, room)
        return
    if room is not node or queue is None or queue.inactive or set(queue.over_user_limit(shape)) - {CPU}:
        return
    for option in combinations(options_by_group(cluster, queue, shape)):
        cluster.meter.work += 10
        node_request = node_request_of(cluster, shape, option.flavors)._replace(needed_until=0)
        if node_request.allows(node) and queue.fits({key: n for key, n in option.charge.items() if key[1] != CPU}):
            proposal = ProposedPlacement(node, pick_devices(node, shape.request, node.occupied))
            choice = Choice(option, level=int(not queue.fits_own_quota(option.charge)))
            yield _Start.of(Fits(shape.waiting.first(), choice, node_request, [proposal]))


def _suppose_lent(suppose: Hypothesis, lender: Grant, offer: Offer, shape: Shape) -> None:
    amount, queue = offer.of_quota, lender.queue
    if shape.slot:
        for take_slot in (partial(node.take_slot, shape.slot) for node in lender.nodes()):
            suppose.change(partial(take_slot, -1), undo=take_slot)
    for room, cpus in offer.by_room.items():
        suppose.take(room, {CPU: -cpus}, ())
    if queue and CPU in lender.flavors:
        suppose.charge(queue, {(lender.flavors[CPU], CPU): -amount})
    if queue and CPU in (held := queue.held_by(lender.shape.user)):
        suppose.change(partial(held.update, {CPU: held[CPU] - amount}), undo=partial(held.update, {CPU: held[CPU]}))


def _loans(shape: Shape, offers: dict[Grant, Offer], start: _Start) -> dict[GrantId, Loan]:
    """What each lends, the nearest first. Its caller is named in any case, as that lends the slot."""
    available = {
        lender.id: Loan(
            offer.of_quota * shares_quota(lender, shape.queue, start.flavors), offer.by_room.get(start.room, 0)
        )
        for lender, offer in offers.items()
    }
    cpus = shape.request.get(CPU, 0)
    return {shape.requirements["caller"]: Loan()} | drawn(Loan(cpus, cpus), available)


def _has_the_rest(shape: Shape, borrowed: Loan, flavors: dict[str, str], room: Room) -> bool:
    """Whether the CPUs that its loans don't cover are free."""
    asked, queue = shape.request.get(CPU, 0), shape.queue
    if asked > borrowed.of_room and not room.fits({CPU: asked - borrowed.of_room}):
        return False
    if queue is None or not (rest := asked - borrowed.of_quota):
        return True
    most = queue.spec.get("per_user", {}).get(CPU)
    if most is not None and queue.held_by(shape.user).get(CPU, 0) + rest > most:
        return False
    return CPU not in flavors or queue.fits(queue.limited({(flavors[CPU], CPU): rest}))
