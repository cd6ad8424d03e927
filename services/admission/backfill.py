"""Backfill's reservations: others may pass a blocked workload only if they can't delay it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, takewhile
from math import inf

from ...projections.state.cluster import Cluster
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
from .hypothetical import Hypothesis

UNTIMED_PASSING_S = 600.0  # How long anything may pass a workload for which no start time can be named.
FOREIGN_RESERVATIONS = 8  # The oldest that bind other queues. The rest bind once they are among these.
_ALTERNATIVES_WORK = 20_000  # A reservation has only as many choices of flavors as this much work checks.

Alternative = tuple[Charge, NodeRequest | None]  # What it needs, in one choice of flavors.


@dataclass
class ReservedStart:
    """When the running work's time limits let the reserved workload start."""

    time: float
    ended: list[Grant]  # The grants that will have ended by then.
    spare: dict[Node, Room]  # What it leaves free then, on the nodes that it takes.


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

    @property
    def has_waited_long(self) -> bool:
        return self.now >= self.since + UNTIMED_PASSING_S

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
        """Its earliest start, which is when enough of the running work has ended. None if time limits give none."""
        ending = (grant for _, grant in self.cluster.grants_by_end.in_order())
        time, fits_now = self.now, self.fits_now
        with Hypothesis(self.cluster) as suppose:
            if not fits_now:
                if not suppose.remove_until(ending, self.fits):
                    return None
                time = max(time, *(grant.ends_at or 0 for grant in suppose.removed))
            due = takewhile(lambda end: end[0][0] <= time, self.cluster.grants_by_end.in_order())
            suppose.remove([grant for _, grant in due if grant not in suppose.removed])
            if (alternative := self._first_that_fits()) is None:
                return None
            spare: dict[Node, Room] = {}
            if node_request := alternative[1]:
                proposals = place(self.cluster, node_request, best=False) or []
                spare = {node: node.copy() for node in dict.fromkeys(proposal.node for proposal in proposals)}
                for proposal, bundle in zip(proposals, node_request.bundles, strict=False):
                    spare[proposal.node].take(bundle, proposal.devices)
            return ReservedStart(time, list(suppose.removed), spare)

    def could_use(self, node: Node) -> bool:
        return any(node_request.could_use(node) for _, node_request in self.alternatives if node_request)

    def leaves_open(self, node: Node, shape: Shape) -> bool:
        """Whether work of this shape can take room on the node and surely not delay it."""
        if self.start is None:
            return not self.could_use(node)
        return node not in self.start.spare or self.start.spare[node].fits(shape.request)

    def is_delayed_by(self, shape: Shape, fits: Fits, proposals: Sequence[ProposedPlacement]) -> bool:
        assert shape.queue
        if not (self.cluster.grants_by_end or self.has_waited_long or self.fits_now):
            return False  # No start time can be named, as nothing that runs has a limit.
        own = shape.queue is self.queue
        entitled = any(self.queue.fits_own_quota(charge) for charge, _ in self.alternatives)
        borrows_from_it = entitled and shape.queue.tree is self.queue.tree and fits.choice.level > 0
        charge = fits.choice.option.charge if own or borrows_from_it else {}
        return self._is_delayed(shape, charge, proposals) and (
            own or entitled or not self._has_room_after_its_own_work(shape, proposals)
        )

    def _is_delayed(self, shape: Shape, charge: Charge, proposals: Sequence[ProposedPlacement]) -> bool:
        assert shape.queue
        takes_quota = not self.lacks_quota.isdisjoint(charge)
        if not (self.fits_now or takes_quota or (proposals and not self.lacks_room.isdisjoint(shape.request))):
            return False
        if self.start is None:
            return self.has_waited_long and (
                takes_quota or any(self.could_use(proposal.node) for proposal in proposals)
            )
        if self.now + shape.requirements.get("time_s", inf) <= self.start.time:
            return False
        with Hypothesis(self.cluster) as suppose:
            suppose.remove(self.start.ended)
            suppose.charge(shape.queue, charge)
            _take_room(suppose, shape, proposals)
            return not self.fits()

    def _has_room_after_its_own_work(self, shape: Shape, proposals: Sequence[ProposedPlacement]) -> bool:
        """Whether the nodes would hold it beside the passer, once its own queue's work has ended.

        It lacks quota until then in any case, so no other room has to be kept for it.
        """
        with Hypothesis(self.cluster) as suppose:
            _take_room(suppose, shape, proposals)
            has_room = partial(self.fits, quota_too=False)
            return has_room() or suppose.remove_until(self.queue.grants.values(), has_room)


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
        self._books_version = cluster.books_version

    def of(self, holder: Shape | Grant) -> Reservation:
        if self._books_version is not self.cluster.books_version:
            self._books_version, self._known = self.cluster.books_version, {}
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

    def binding(self, shape: Shape, passing: bool, preempting: bool) -> Iterator[Reservation]:
        """The reservations that a shape must not delay.

        They are those of lost bundles, its own queue's if it is passing, and other queues' that are older than its own.
        """
        queue, cluster = shape.queue, self.cluster
        assert queue
        for grant in cluster.incomplete_groups.values():
            if grant.queue and grant.queue.spec["strategy"] == "Backfill" and (grant.queue is queue or not preempting):
                yield self.of(grant)
        if passing and queue.reserver:
            yield self.of(queue.reserver)
        for _, holder in islice(cluster.waiting.reservers.in_order(), FOREIGN_RESERVATIONS) if shape.on_nodes else ():
            if preempting or holder is shape:
                break
            if holder.queue is not queue:
                yield self.of(holder)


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


def placements_clear_of(
    cluster: Cluster, shape: Shape, fits: Fits, reservations: Sequence[Reservation]
) -> list[ProposedPlacement] | Reservation:
    """Placements that delay none of the reservations, or else the reservation that stands in the way."""
    proposals = fits.proposals
    avoided: list[Reservation] = []
    while delayed := next((each for each in reservations if each.is_delayed_by(shape, fits, proposals)), None):
        if delayed in avoided or fits.node_request is None:
            return delayed
        avoided.append(delayed)
        node_request = fits.node_request._replace(
            only_if=lambda node: all(each.leaves_open(node, shape) for each in avoided)
        )
        _ = delayed.start  # Work it out first, as that edits the index of nodes which `place` walks.
        if not (elsewhere := place(cluster, node_request)):
            return delayed
        proposals = elsewhere
    return proposals
