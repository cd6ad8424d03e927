"""Nested calls that found no quota or room start on CPUs that their callers lend them.

A caller may be waiting for its calls, so they don't wait their turn for that: whatever is before them might be waiting
for the caller. A lender never needs its CPUs back in order to go on. So each CPU is either used by a call that needs no
other, or can be lent, and no calls wait for CPUs in a circle.

For whatever a loan doesn't cover, such as GPUs, they do wait their turn: see `admission.loan_turns`.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from ...events import log
from ...events.values.amounts import CPU, MILLI
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import borrowed_from, callers_of, cpus_to_lend, takes_nested_calls
from ...projections.state.nodes import Room
from ...projections.state.workloads import BorrowedCpus, Grant, Shape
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
    waiting = [shape for shape in cluster.waiting.nested if shape.waiting]
    cluster.meter.work += len(cluster.waiting.nested) // 4
    for shape in sorted(waiting, key=lambda shape: shape.waiting.first().submitted):
        if has_lent and decider.pass_.has_spent():
            break
        has_lent |= _start_on_loan(decider, shape, reservations)
    return has_lent


def _start_on_loan(decider: Decider, shape: Shape, reservations: Reservations) -> bool:
    cluster = decider.cluster
    if not (lenders := _lenders(cluster, shape)):
        return False
    anywhere = _start_if_all_lent(cluster, shape, lenders)
    for start in chain([anywhere] if anywhere else [], _starts_beside(cluster, shape, lenders[0])):
        loans = _loans(shape, lenders, start.flavors, start.room)
        borrowed = borrowed_from(loans, shape.queue, start.flavors, start.room)
        if _has_the_rest(shape, borrowed, start.flavors, start.room) and not (
            start.fits and waits_its_turn(reservations, shape, start.fits, borrowed)
        ):
            _admit_on_loan(decider, shape, start, loans)
            return True
    return False


def _admit_on_loan(decider: Decider, shape: Shape, start: _Start, loans: dict[Grant, int]) -> None:
    logged: list[log.CpuLoan] = [
        {"grant": lender.id, "workload": lender.present_workload, "cpu": loans[lender]}
        for lender in sorted(loans, key=lambda lender: lender.id)
    ]
    decider.pass_.triggers.leaving_line(shape.waiting.first(), decider.cause)
    admit(decider, shape, start.flavors, [start.spot], cpu_loans=logged)
    decider.wake(shape)


def _lenders(cluster: Cluster, shape: Shape) -> list[Grant]:
    """Its caller, and then the others that have CPUs to lend it. There are none while its caller can't take it."""
    caller = next(callers_of(cluster, shape), None)
    if caller is None or not _takes_another(cluster, caller, shape):
        return []
    others = [*callers_of(cluster, caller.shape)]
    if shape.request.get(CPU, 0) > caller.shape.request.get(CPU, 0):
        others += _other_callers(cluster, caller)
    cluster.meter.work += 5 + len(others)
    return [caller, *(each for each in dict.fromkeys(others) if cpus_to_lend(each))]


def _takes_another(cluster: Cluster, caller: Grant, shape: Shape) -> bool:
    """Borrowers take none of a node's slots, so a caller has only one of each kind for each of its CPUs."""
    borrowers = sum(cluster.grants[each].shape.kind == shape.kind for each in caller.lent_cpus or ())
    return borrowers < max(1, caller.shape.request.get(CPU, 0) // MILLI)


def _other_callers(cluster: Cluster, caller: Grant) -> Iterator[Grant]:
    """The other callers of the same user. Two whose calls each need more than their own CPUs would wait for ever."""
    cluster.meter.work += len(cluster.waiting.nested)
    user = _user_of(cluster, caller)
    waiting = {shape.requirements["caller"] for shape in cluster.waiting.nested if shape.waiting}
    for other in filter(None, map(cluster.grants.get, sorted(waiting))):
        if other is not caller and not other.stopped and _user_of(cluster, other) == user:
            yield other


def _user_of(cluster: Cluster, grant: Grant) -> str | None:
    workload = cluster.workloads.get(grant.present_workload)
    return grant.shape.requirements.get("owner") or (workload.user if workload else None)


def _start_if_all_lent(cluster: Cluster, shape: Shape, lenders: list[Grant]) -> _Start | None:
    """How it could start with no preemption, if all that these can lend were free."""
    with Hypothesis(cluster) as suppose:
        for lender in lenders:
            _suppose_lent(suppose, lender, shape)
        if "group" in shape.requirements:
            spot = placement_in_group(cluster, shape)
            group = cluster.workloads[shape.requirements["group"]].own_grant()
            bundle = spot and group and group.placements[spot["bundle"]]
            return _Start({}, spot, bundle.inside) if spot and bundle and bundle.inside else None
        if shape.queue is None or shape.queue.inactive:
            return None
        fits = assess(cluster, shape.queue, shape)
        return _Start.of(fits) if isinstance(fits, Fits) and not fits.victims else None


def _starts_beside(cluster: Cluster, shape: Shape, caller: Grant) -> Iterator[_Start]:
    """How it could start where its caller runs, given the CPUs.

    The caller has its place already, so it doesn't matter that the node is cordoned, or that CPU quota was lowered.
    """
    node, room, queue = caller.placement.node, caller.placement.room, shape.queue
    others = {name: amount for name, amount in shape.request.items() if name != CPU}
    if not (caller.shape.request.get(CPU) and takes_nested_calls(node) and room.fits(others)):
        return
    if shape.requirements.get("group") != caller.shape.requirements.get("group"):
        return
    if "group" in shape.requirements:
        if spot := placement_beside(cluster, shape, room):
            yield _Start({}, spot, room)
        return
    if queue is None or queue.inactive or any(name != CPU for name in queue.over_user_limit(shape)):
        return
    for option in combinations(options_by_group(cluster, queue, shape)):
        cluster.meter.work += 10
        node_request = node_request_of(cluster, shape, option.flavors)._replace(needed_until=0)
        if node_request.allows(node) and queue.fits({key: n for key, n in option.charge.items() if key[1] != CPU}):
            proposal = ProposedPlacement(node, pick_devices(node, shape.request, node.occupied))
            choice = Choice(option, level=int(not queue.fits_own_quota(option.charge)))
            yield _Start.of(Fits(shape.waiting.first(), choice, node_request, [proposal]))


def _suppose_lent(suppose: Hypothesis, lender: Grant, shape: Shape) -> None:
    amount, placement, queue = cpus_to_lend(lender), lender.placement, lender.queue
    if shape.slot:
        take_slot = partial(placement.node.take_slot, shape.slot)
        suppose.change(partial(take_slot, -1), undo=take_slot)
    if not amount:
        return
    suppose.take(placement.room, {CPU: -amount}, ())
    if queue and CPU in lender.flavors:
        suppose.charge(queue, {(lender.flavors[CPU], CPU): -amount})
    if queue and CPU in (held := queue.held_by(lender.shape.user)):
        suppose.change(partial(held.update, {CPU: held[CPU] - amount}), undo=partial(held.update, {CPU: held[CPU]}))


def _loans(shape: Shape, lenders: list[Grant], flavors: dict[str, str], room: Room) -> dict[Grant, int]:
    """How much each lends: first those whose CPUs cover both quota and room. Its caller is named even with none."""

    def worth(lender: Grant) -> int:
        covered = borrowed_from({lender: 1}, shape.queue, flavors, room)
        return covered.of_room + (covered.of_quota if shape.queue else 0)

    loans, wanted = {lenders[0]: 0}, shape.request.get(CPU, 0)
    for lender in sorted(filter(worth, lenders), key=worth, reverse=True):
        if amount := min(wanted, cpus_to_lend(lender)):
            loans[lender] = amount
            wanted -= amount
    return loans


def _has_the_rest(shape: Shape, borrowed: BorrowedCpus, flavors: dict[str, str], room: Room) -> bool:
    """Whether the CPUs that its loans don't cover are free. A lender elsewhere covers only quota, or only room."""
    asked, queue = shape.request.get(CPU, 0), shape.queue
    if asked > borrowed.of_room and not room.fits({CPU: asked - borrowed.of_room}):
        return False
    if queue is None or not (rest := asked - borrowed.of_quota):
        return True
    most = queue.spec.get("per_user", {}).get(CPU)
    if most is not None and queue.held_by(shape.user).get(CPU, 0) + rest > most:
        return False
    return CPU not in flavors or queue.fits(queue.limited({(flavors[CPU], CPU): rest}))
