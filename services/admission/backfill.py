"""Backfill's reservations: others may pass a blocked workload only if they aren't expected to delay it."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from heapq import merge, nsmallest
from itertools import islice, takewhile
from math import inf
from operator import attrgetter

from ...events.ids import WorkloadId
from ...projections.state.cluster import Cluster
from ...projections.state.expected_ends import EndKey
from ...projections.state.nesting import waiting_callers, with_waiters
from ...projections.state.nodes import Node, Room
from ...projections.state.quotas import Charge, FlavorResource
from ...projections.state.workloads import Grant, Queue, Shape, Workload
from ..placement.flavors import combinations, options_by_group
from ..placement.place import (
    NodeRequest,
    ProposedPlacement,
    RoomChecks,
    could_ever_place,
    lacking_on_nodes,
    node_request_of,
    place,
    request_for_lost_bundles,
)
from .assess import Fits
from .fair_share import share, sides
from .hypothetical import Hypothesis

UNTIMED_PASSING_S = 600.0  # How long anything may pass a workload that jobs with no time limit are in the way of.
LONG_WAIT_S = 48 * 3600.0  # After this, a workload is passed on time limits, or with none, on twice the expected time.
FOREIGN_RESERVATIONS = 8  # The oldest that bind other queues. The rest bind once they are among these.
_ALTERNATIVES_WORK = 20_000  # A reservation has only as many choices of flavors as this much work checks.
_OTHER_ENDS = 16  # Of the grants that are to end by its start and aren't in its way, a reservation counts on so many.
_AGE = attrgetter("reserved_seq")

Alternative = tuple[Charge, NodeRequest | None]  # What it needs, in one choice of flavors.


@dataclass
class ReservedStart:
    """When the expected ends of the running work let the reserved workload start."""

    time: float
    in_the_way: list[Grant]  # The grants that hold what it lacks, and that it waits for,
    ended: list[Grant]  # and with them others that will have ended by then.
    spare: dict[Node, Room]  # The nodes that it takes, and what it leaves free there.


@dataclass(eq=False)
class Reservation:
    """The claim of a blocked workload, or of a group's lost bundles. It is valid only for the books as they are."""

    cluster: Cluster
    now: float
    workload: Workload
    queue: Queue
    since: float
    alternatives: list[Alternative]

    def __post_init__(self) -> None:
        self._checks = RoomChecks(self.cluster)

    def fits(self, quota_too: bool = True) -> bool:
        return self._first_that_fits(quota_too) is not None

    def _first_that_fits(self, quota_too: bool = True) -> Alternative | None:
        for charge, node_request in self.alternatives:
            self.cluster.meter.work += 2
            if (not quota_too or self.queue.fits(charge)) and (
                not node_request or self._checks.can_place(node_request)
            ):
                return charge, node_request
        return None

    @cached_property
    def is_within_quota(self) -> bool:
        """Whether its queue's own quota has room for it now. Work that no quota lists counts as borrowing."""
        return any(charge and self.queue.fits_own_quota(charge) for charge, _ in self.alternatives)

    @property
    def is_unlisted(self) -> bool:
        return not any(charge for charge, _ in self.alternatives)

    @cached_property
    def fits_now(self) -> bool:
        return self.fits()

    @cached_property
    def lacks_quota(self) -> set[FlavorResource]:
        return {
            flavor_resource
            for charge, _ in self.alternatives
            for flavor_resource, amount in charge.items()
            if amount > self.queue.free(flavor_resource)
        }

    @cached_property
    def lacks_room(self) -> set[str]:
        return {
            name
            for _, node_request in self.alternatives
            if node_request
            for name in lacking_on_nodes(self.cluster, node_request)
        }

    @cached_property
    def start(self) -> ReservedStart | None:
        """Its earliest start, which is when enough of the running work is expected to have ended, if any is enough."""
        cluster, now = self.cluster, self.now
        lacks_quota, lacks_room = self.lacks_quota, self.lacks_room
        with Hypothesis(cluster) as suppose:
            if not (self.fits_now or self._end_enough(suppose)):
                return None
            awaited = list(suppose.removed)
            time = max([now, *(grant.expected_end(now) for grant in awaited)])
            due = takewhile(lambda end: end[0][0] <= time, cluster.ends_of().in_order(now))
            suppose.remove(list(islice(self._running(due), _OTHER_ENDS)))
            if (alternative := self._first_that_fits()) is None:
                return None
            spare = self._spare_room(suppose, alternative[1], time) if alternative[1] else {}
            in_the_way = [
                grant
                for grant in awaited
                if (grant.queue and grant.queue.tree is self.queue.tree and not lacks_quota.isdisjoint(grant.charge))
                or (not lacks_room.isdisjoint(grant.shape.request) and not spare.keys().isdisjoint(grant.nodes()))
            ]
            return ReservedStart(time, in_the_way or awaited, list(suppose.removed), spare)

    def _end_enough(self, suppose: Hypothesis) -> bool:
        """Suppose that running work had ended, the earliest first, until it fits. Only its own tree can free quota."""

        def has_quota() -> bool:
            return any(self.queue.fits(charge) for charge, _ in self.alternatives)

        if not has_quota():
            self.cluster.meter.work += len(self.queue.tree.queues)
            ends = [self.cluster.ends_of(each).in_order(self.now) for each in self.queue.tree.queues if each.grants]
            holders = (each for each in self._running(merge(*ends)) if not self.lacks_quota.isdisjoint(each.charge))
            if not suppose.remove_until(holders, has_quota):
                return False
        return self.fits() or suppose.remove_until(self._running(self.cluster.ends_of().in_order(self.now)), self.fits)

    def _running(self, ends: Iterable[tuple[EndKey, Grant]]) -> Iterator[Grant]:
        """Those that aren't supposed to have ended already. A group that lost bundles doesn't wait for its own end."""
        for _, grant in ends:
            self.cluster.meter.work += 2
            if grant.in_books and not (grant.workload == self.workload.id and None in grant.placements):
                yield grant

    def _spare_room(self, suppose: Hypothesis, node_request: NodeRequest, time: float) -> dict[Node, Room]:
        """Choose its nodes, and suppose that all which is due to end there by its start had ended."""
        proposals = place(self.cluster, node_request, best=False) or []
        spare: dict[Node, Room] = {}
        for node in dict.fromkeys(proposal.node for proposal in proposals):
            self.cluster.meter.work += len(node.grants)
            there = (self.cluster.grants[grant_id] for grant_id in node.grants)
            ends = (((grant.expected_end(self.now), grant.id), grant) for grant in there if grant.in_books)
            suppose.remove(self._running(end for end in ends if end[0][0] <= time))
            spare[node] = node.copy()
        for proposal, bundle in zip(proposals, node_request.bundles, strict=False):
            spare[proposal.node].take(bundle, proposal.devices)
        return spare

    @cached_property
    def is_open_to_all(self) -> bool:
        """Whether it is in its first minutes, with jobs in its way that have no time limit."""
        if self.now >= self.since + UNTIMED_PASSING_S or self.fits_now:
            return False
        return self.start is None or any(grant.ends_at is None for grant in self.start.in_the_way)

    @property
    def has_waited_long(self) -> bool:
        return self.now >= max(self.since, self.workload.waits_since) + LONG_WAIT_S

    def trusts_estimates_of(self, shape: Shape) -> bool:
        """Whether a shape's user may still pass on expected run times, and not only on time limits."""
        return not self.workload.was_delayed_by(shape.user, self.now)

    def leaves_open(self, node: Node, shape: Shape) -> bool:
        """Whether work of this shape can take room on the node and surely not delay it."""
        return self.start is None or node not in self.start.spare or self.start.spare[node].fits(shape.request)

    def lets_pass_on_estimate(self, passer: Workload) -> bool:
        assert self.start
        run_s = self.cluster.estimate(passer).seconds
        if self.has_waited_long:
            run_s = passer.shape.requirements.get("time_s", 2 * run_s)
        return self.now + run_s <= self.start.time and self.trusts_estimates_of(passer.shape)

    def could_be_delayed_by(self, shape: Shape, fits: Fits, proposals: Sequence[ProposedPlacement]) -> bool:
        """Whether it would start late if this work were admitted, and ran until its time limit."""
        assert shape.queue
        own = shape.queue is self.queue
        shares_quota = own or (shape.queue.tree is self.queue.tree and fits.choice.level > 0)
        charge = fits.choice.option.charge if shares_quota else {}
        takes_quota = not self.lacks_quota.isdisjoint(charge)
        if not (self.fits_now or takes_quota or (proposals and not self.lacks_room.isdisjoint(shape.request))):
            return False
        if self.start is None or self.is_open_to_all:
            return False
        if self.now + shape.requirements.get("time_s", inf) <= self.start.time:
            return False
        if not (charge or any(proposal.node in self.start.spare for proposal in proposals)):
            return False
        with Hypothesis(self.cluster) as suppose:
            suppose.remove(self.start.ended)
            suppose.charge(shape.queue, charge)
            _take_room(suppose, shape, proposals)
            if self.fits():
                return False
        both_borrow = self.queue.parent is not None and fits.choice.borrows
        if own or both_borrow or self.is_within_quota or self.is_unlisted:
            return True
        return not self._has_room_after_its_own_work(shape, proposals)

    def _has_room_after_its_own_work(self, shape: Shape, proposals: Sequence[ProposedPlacement]) -> bool:
        """Whether the nodes would hold it beside the passer, once its own queue's work has ended.

        It lacks quota until then in any case, so no other room has to be kept for it.
        """
        with Hypothesis(self.cluster) as suppose:
            _take_room(suppose, shape, proposals)
            has_room = partial(self.fits, quota_too=False)
            return has_room() or suppose.remove_until(
                (grant for grant in self.queue.grants.values() if grant.in_books), has_room
            )


def _take_room(suppose: Hypothesis, shape: Shape, proposals: Sequence[ProposedPlacement]) -> None:
    for proposal, bundle in zip(proposals, shape.bundles, strict=False):
        suppose.take(proposal.node, bundle, proposal.devices)
        if shape.slot:
            suppose.take_slot(proposal.node, shape.slot)


class Reservations:
    """The reservations in force. Each is worked out when it is first needed, and again once the books have changed."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self._known: dict[Shape | Grant, Reservation] = {}
        self._held_up: set[Grant] | None = None
        self._books_version = cluster.books_version

    def _forget_if_outdated(self) -> None:
        if self._books_version is not self.cluster.books_version:
            self._books_version, self._known, self._held_up = self.cluster.books_version, {}, None

    def held_up_by_calls(self) -> set[Grant]:
        """The grants that wait for nested calls which haven't started, and so may not end when they are expected to."""
        self._forget_if_outdated()
        if self._held_up is None:
            self._held_up = set(with_waiters(self.cluster, waiting_callers(self.cluster)))
        return self._held_up

    def of(self, holder: Shape | Grant) -> Reservation:
        self._forget_if_outdated()
        if holder not in self._known:
            cluster, queue = self.cluster, holder.queue
            assert queue
            alternatives: list[Alternative]
            if isinstance(holder, Grant):
                workload, since = cluster.workloads[holder.workload], holder.lost_bundle_at or 0
                alternatives = [({}, request_for_lost_bundles(cluster, holder))]
            else:
                workload, since = holder.waiting.first(), holder.waiting.first().since
                alternatives = [
                    (option.charge, node_request_of(cluster, holder, option.flavors) if holder.on_nodes else None)
                    for option in combinations(options_by_group(cluster, queue, holder))
                ]
            self._known[holder] = self._clear_of_windows(
                Reservation(cluster, self.now, workload, queue, since, _possible(cluster, alternatives)), holder
            )
        return self._known[holder]

    def _clear_of_windows(self, reservation: Reservation, holder: Shape | Grant) -> Reservation:
        """Leave out the nodes on which, by its reserved start, it would be too late to end before their maintenance.

        That can put its start off, which can rule out more nodes. With none left, it holds nobody back.
        """
        calendar = self.cluster.nodes.calendar
        if not calendar.starts or isinstance(holder, Grant) or not holder.on_nodes:
            return reservation
        ruled_out = calendar.nodes_due_before(self.now + holder.lead_s)
        while ruled_out < len(calendar.starts) and reservation.alternatives and reservation.start:
            needed_until = reservation.start.time + holder.lead_s
            if calendar.nodes_due_before(needed_until) <= ruled_out:
                break
            ruled_out = calendar.nodes_due_before(needed_until)
            later = [
                (charge, node_request and node_request._replace(needed_until=needed_until))
                for charge, node_request in reservation.alternatives
            ]
            reservation = replace(reservation, alternatives=_possible(self.cluster, later))
        return reservation

    def binding(self, shape: Shape, fits: Fits, passing: bool, awake: Container[Shape]) -> Iterator[Reservation]:
        """The reservations that a shape must not delay: those of lost bundles, its own queue's, and other queues'."""
        queue, cluster = shape.queue, self.cluster
        assert queue
        for grant in cluster.incomplete_groups.values():
            reserves = grant.queue and grant.queue.spec["strategy"] == "Backfill"
            applies = reserves and (grant.queue is queue or not fits.victims)
            if applies and self._is_in_force(grant, grant.lost_bundle_at or 0, is_awake=False):
                yield self.of(grant)
        holders = [queue.reserver] if passing and queue.reserver else []
        for holder in holders if fits.victims else [*holders, *self._foreign_holders(shape, fits)]:
            is_in_force = self._is_in_force(holder, holder.waiting.first().since, holder in awake)
            if is_in_force and (holder.queue is queue or self._goes_before(holder, shape, fits)):
                yield self.of(holder)

    def _is_in_force(self, holder: Shape | Grant, since: float, is_awake: bool) -> bool:
        """One that fits and yet is parked is itself held back by an older one, so it binds nobody."""
        if not self.cluster.grants_with_limit and self.now < since + UNTIMED_PASSING_S:
            return is_awake and self.of(holder).fits_now  # It is open to all, whichever jobs are in its way.
        return bool(self.of(holder).alternatives) and (is_awake or not self.of(holder).fits_now)

    def _foreign_holders(self, shape: Shape, fits: Fits) -> list[Shape]:
        """The oldest holders of other queues' reservations that may bind a shape, oldest first."""
        queue, waiting, holders = shape.queue, self.cluster.waiting, []
        assert queue
        if shape.on_nodes:
            holders += [holder for _, holder in islice(waiting.reservers.in_order(), FOREIGN_RESERVATIONS)]
        if shape.on_nodes and fits.choice.borrows and waiting.other_reservers:
            others = (holder for _, holder in islice(waiting.other_reservers.in_order(), FOREIGN_RESERVATIONS))
            holders += [holder for holder in others if holder.parking and holder.parking.reason == "nodes"]
        if queue.parent and fits.choice.borrows:
            self.cluster.meter.work += len(queue.tree.queues) // 8
            peers = [peer.reserver for peer in queue.tree.queues if peer.reserver and not peer.inactive]
            holders += nsmallest(FOREIGN_RESERVATIONS, peers, key=_AGE)
        return sorted({holder: None for holder in holders if holder.queue is not queue}, key=_AGE)

    def _goes_before(self, holder: Shape, shape: Shape, fits: Fits) -> bool:
        """Whether another queue's reservation binds a shape."""
        queue, reservation = shape.queue, self.of(holder)
        assert queue
        is_older = queue.reserver is not shape or holder.reserved_seq < shape.reserved_seq
        if not fits.choice.borrows:
            return is_older and not reservation.is_unlisted
        if reservation.is_within_quota:
            return True
        if is_older and self.cluster.quotas.fair_sharing and queue.tree is reservation.queue.tree:
            # Among borrowers, the weights still count: a queue with a higher share holds nothing from the others.
            our_side, their_side = sides(queue, reservation.queue)
            self.cluster.meter.work += 10
            with Hypothesis(self.cluster) as suppose:
                suppose.charge(queue, fits.choice.option.charge)
                return not fits.choice.option.charge or share(their_side[-1]) < share(our_side[-1])
        return is_older


def _possible(cluster: Cluster, alternatives: list[Alternative]) -> list[Alternative]:
    """Those that the nodes could hold, if they were empty."""
    possible, give_up_at = [], cluster.meter.work + _ALTERNATIVES_WORK
    cluster.meter.work += 10 * len(alternatives)
    for charge, node_request in alternatives:
        if node_request is None or could_ever_place(cluster, node_request):
            possible.append((charge, node_request))
        if possible and cluster.meter.work > give_up_at:
            break
    return possible


def clear_of(cluster: Cluster, shape: Shape, fits: Fits, reservations: Sequence[Reservation]) -> Fits | Reservation:
    """How a shape can start and delay none of the reservations, or else the reservation that stands in the way.

    It keeps off reserved nodes if it can, and only otherwise passes on its expected run time.
    """
    proposals = fits.proposals
    avoided: list[Reservation] = []
    while at_risk := [each for each in reservations if each.could_be_delayed_by(shape, fits, proposals)]:
        delayed = next((each for each in at_risk if not each.lets_pass_on_estimate(fits.workload)), None)
        if (to_avoid := delayed or at_risk[0]) not in avoided and fits.node_request:
            avoided.append(to_avoid)
            node_request = fits.node_request._replace(
                only_if=lambda node: all(each.leaves_open(node, shape) for each in avoided)
            )
            if elsewhere := place(cluster, node_request):
                proposals = elsewhere
                continue
        if delayed:
            return delayed
        break
    passes: dict[WorkloadId, float] = {each.workload.id: each.start.time for each in at_risk if each.start}
    return replace(fits, proposals=proposals, passes=passes)
