"""The scheduling cycle: admit what fits, and park the rest with its reason."""

from operator import attrgetter

from ...projections.state.parked import Parking
from ...projections.state.quotas import UNLIMITED, Charge
from ...projections.state.workloads import Queue, Shape
from ..admission.assess import Blocked, Fits, assess
from ..admission.backfill import Reservation, Reservations, placements_clear_of
from ..admission.hypothetical import WithoutGrants
from ..lifecycle.endings import stop
from ..lifecycle.groups import fill_groups, replace_lost_bundles
from ..lifecycle.launch import admit, clear_held
from ..lifecycle.leases import extend_leases
from ..lifecycle.parking import fail_waiting, park
from ..passes.agenda import BEHIND_THE_HEAD
from ..passes.current import ADMISSIONS_IN_PASS, Pass
from ..placement.affinity import affinity_failure
from ..placement.place import ProposedPlacement, place
from .head_order import Head, in_order
from .pausing import pause
from .skipped_turns import SkippedTurns
from .wakeups import wake_after_admissions, wake_parked

QUEUE_IS_STOPPED = Parking("held")


def schedule(pass_: Pass) -> None:
    """Decide all that follows from the facts of a pass. Afterwards every waiting shape is parked, unless it paused."""
    if not pass_.cause:
        return  # Nothing was accepted, so nothing follows.
    agenda, last_fact = pass_.agenda, pass_.cause
    reservations, skipped_turns = Reservations(pass_.cluster, pass_.now), SkippedTurns(pass_)
    while True:
        if pass_.triggers or agenda.unoffered:
            reservations.forget()
            replace_lost_bundles(pass_)
            wake_parked(pass_)
        if agenda.unsorted:
            _file_the_woken(pass_)
        if pass_.admissions >= ADMISSIONS_IN_PASS:  # Only between cycles, or the last queues would lose their turn.
            pause(pass_, last_fact)
            return
        if heads := _heads(pass_, skipped_turns):
            _Cycle(pass_, reservations).run(heads)
        elif not (pass_.triggers or agenda.unsorted or agenda.unoffered or wake_after_admissions(pass_)):
            pass_.cause = last_fact
            clear_held(pass_)
            extend_leases(pass_)
            if not pass_.triggers:
                return


def _file_the_woken(pass_: Pass) -> None:
    agenda = pass_.agenda
    woken = sorted(
        (shape for shape in agenda.unsorted if shape.queue_position), key=lambda shape: shape.queue_position or ()
    )
    agenda.unsorted = {}
    in_groups = []
    for shape in woken:
        pass_.cause = agenda.awake[shape]
        if not shape.waiting:
            continue
        if "group" in shape.requirements:
            in_groups.append(shape)
        elif shape.queue is None or shape.queue.inactive:
            park(pass_, shape, QUEUE_IS_STOPPED)
        elif reason := affinity_failure(pass_.cluster, shape):
            fail_waiting(pass_, shape, reason)
        else:
            agenda.file(shape, shape.queue, pass_.cause)
    if in_groups:
        fill_groups(pass_, in_groups)


def _heads(pass_: Pass, skipped_turns: SkippedTurns) -> list[Head]:
    """One from each queue that has something to try, all assessed against the same state."""
    agenda, shapes = pass_.agenda, {}
    for queue in sorted(agenda.queues, key=attrgetter("name")):
        pass_.cause = agenda.queues[queue]
        if not queue.inactive and (shape := _viable_head(pass_, queue)):
            shapes[queue] = shape, agenda.awake.get(shape, pass_.cause)
            continue
        while follower := agenda.next_awake(queue):
            pass_.cause = agenda.awake[follower]
            park(pass_, follower, BEHIND_THE_HEAD)
        del agenda.queues[queue]
        agenda.wake_cursors.pop(queue, None)
    # A blocked StrictFIFO head takes part in every cycle of its tree, for the quota that it reserves.
    for tree, cause in {queue.tree: cause for queue, (_, cause) in shapes.items()}.items():
        for queue in tree.strict_queues:
            if queue.line and not queue.inactive:
                shapes.setdefault(queue, (queue.line.first(), cause))
    heads = list(skipped_turns.heads({queue: shape for queue, (shape, _) in shapes.items()}))
    for head in heads:
        shapes.pop(head.queue, None)
    for queue, (shape, cause) in shapes.items():
        if shape.queue_position:
            passing = queue.spec["strategy"] == "Backfill" and shape is not agenda.first_in_line(queue)
            heads.append(Head(queue, shape, shape.queue_position, cause, assess(pass_.cluster, queue, shape), passing))
    return heads


def _viable_head(pass_: Pass, queue: Queue) -> Shape | None:
    """An admission since it was woken may have made its preferred node busy."""
    while (shape := pass_.agenda.head(queue)) and (reason := affinity_failure(pass_.cluster, shape)):
        fail_waiting(pass_, shape, reason)
    return shape


class _Cycle:
    def __init__(self, pass_: Pass, reservations: Reservations) -> None:
        self.pass_, self.cluster, self.reservations = pass_, pass_.cluster, reservations
        self.admitted = False
        self.progress = False

    def run(self, heads: list[Head]) -> None:
        losers = []
        reserved: list[tuple[Queue, Charge]] = []  # Counted as used for the rest of the cycle.
        for head in in_order(heads, self.cluster.quotas.fair_sharing) if len(heads) > 1 else heads:
            self.pass_.cause = head.cause
            match head.verdict:
                case _ if head.shape.queue_position != head.queue_position and not head.asleep:
                    self.progress = True  # An earlier turn changed its line.
                case Fits() as fits:
                    if not self._try(head, fits):
                        losers.append(head)
                case Blocked(parking, choice):
                    self._park(head, parking)
                    if choice and head.queue.spec["reclaim"] != "Any" and len(heads) > 1:
                        reserved.append((head.queue, charge := _borrowable(head.queue, choice.option.charge)))
                        head.queue.charge(charge)
                        self.reservations.forget()
        for queue, charge in reserved:
            queue.charge(charge, -1)
            self.reservations.forget()
        # A loser stays the head, unless the next cycle would only repeat this one.
        for head in losers if not self.progress else ():
            self.pass_.cause = head.cause
            self._park(head, _held_back(head.shape))

    def _try(self, head: Head, fits: Fits) -> bool:
        """False if it loses to an earlier head of this cycle, or to a reserved one whose turn is yet to come."""
        for victim in fits.victims:
            if victim.stopped or victim.id not in self.cluster.grants:
                return False
        with WithoutGrants(fits.victims):
            if not self._still_fits(head, fits):
                return False
            way = self._way_past_reservations(head, fits)
        if isinstance(way, list):
            self._admit(head, fits, way)
        elif way is None or not way.fits_now:
            self._park(head, _held_back(head.shape))
        else:
            return False
        return True

    def _still_fits(self, head: Head, fits: Fits) -> bool:
        if not head.queue.fits(fits.choice.option.charge):
            return False
        if self.admitted and fits.node_request:
            fits.proposals = place(self.cluster, fits.node_request) or []
            return bool(fits.proposals)
        return True

    def _way_past_reservations(self, head: Head, fits: Fits) -> list[ProposedPlacement] | Reservation | None:
        """None if it must wait for its StrictFIFO queue's lost bundles."""
        if head.queue.spec["strategy"] == "StrictFIFO" and any(
            group.queue is head.queue for group in self.cluster.incomplete_groups.values()
        ):
            return None
        if not (head.passing or self.cluster.waiting.reservers or self.cluster.incomplete_groups):
            return fits.proposals
        reservations = Reservations(self.cluster, self.pass_.now) if fits.victims else self.reservations
        binding = [
            each
            for each in reservations.binding(head.shape, head.passing, bool(fits.victims))
            # One that fits, and yet is parked, is itself held back by an older one.
            if each.alternatives and (each.workload.shape in self.pass_.agenda.awake or not each.fits_now)
        ]
        return placements_clear_of(self.cluster, head.shape, fits, binding)

    def _admit(self, head: Head, fits: Fits, proposals: list[ProposedPlacement]) -> None:
        pass_, workload = self.pass_, head.shape.waiting.first()
        for victim, rule in fits.victims.items():
            if victim.id in self.cluster.grants:
                stop(pass_, victim, "preempted", workload, rule)
        self.admitted = self.progress = True
        self.reservations.forget()
        if head.shape.waiting:
            borrows = not head.queue.fits_own_quota(fits.choice.option.charge)
            admit(pass_, head.shape, fits.choice.option.flavors, [proposal.spot() for proposal in proposals], borrows)
        pass_.agenda.queues.setdefault(head.queue, head.cause)
        if head.shape.queue_position:
            pass_.agenda.file(head.shape, head.queue, head.cause)

    def _park(self, head: Head, parking: Parking) -> None:
        pass_, shape, queue = self.pass_, head.shape, head.queue
        if (tried := pass_.agenda.tried_up_to.get(queue)) is not None:
            pass_.agenda.tried_up_to[queue] = max(tried, head.queue_position)
        if head.asleep:
            self.progress = True
            return
        if queue.spec["strategy"] == "Backfill" and not head.passing and not parking.never:
            parking = parking._replace(reserves=True)
        changed = parking != shape.parking
        self.progress |= changed or shape in pass_.agenda.awake
        if changed and (queue.spec["strategy"] == "StrictFIFO" or parking.reserves or queue.reserver is shape):
            pass_.triggers.order_changed.setdefault(queue, head.cause)
        park(pass_, shape, parking)


def _held_back(shape: Shape) -> Parking:
    return Parking("order", ("quota", "admission", "order") if shape.on_nodes else ("quota", "admission"))


def _borrowable(queue: Queue, charge: Charge) -> Charge:
    """A request, cut to what the queue's borrowing limits allow."""
    return {
        flavor_resource: max(
            0, min(amount, queue.ceiling.get(flavor_resource, UNLIMITED) - queue.used.get(flavor_resource, 0))
        )
        for flavor_resource, amount in charge.items()
    }
