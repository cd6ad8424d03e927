"""The scheduling cycle: admit what fits, and park the rest with its reason."""

from operator import attrgetter

from ..projections.quotas import UNLIMITED, Charge, Queue
from ..projections.workloads import Parking, Shape
from .affinity import doom
from .agenda import BEHIND_THE_HEAD
from .assess import Blocked, Fits, assess
from .backfill import Reservation, Reservations, way_past
from .endings import stop
from .groups import fill_groups, mend_groups
from .heads import Head, in_order
from .idle_turns import IdleTurns
from .launch import admit, clear_held
from .leases import extend_leases
from .parking import fail_waiting, park
from .passes import ADMISSIONS_IN_PASS, Pass
from .pausing import pause
from .placement import Site, place
from .requeue import requeue, requeue_after_admissions
from .suppose import Lifted

QUEUE_IS_STOPPED = Parking("held")


def settle(step: Pass) -> None:
    """Decide all that follows from the facts of a pass. Afterwards every waiting shape is parked, unless it paused."""
    if not step.cause:
        return  # Nothing was accepted, so nothing follows.
    agenda, last_fact = step.agenda, step.cause
    reservations, idle_turns = Reservations(step.cluster, step.now), IdleTurns(step)
    while True:
        if step.triggers or agenda.unoffered:
            reservations.forget()
            mend_groups(step)
            requeue(step)
        if agenda.unsorted:
            _file_the_woken(step)
        if step.admissions >= ADMISSIONS_IN_PASS:  # Only between cycles, or the last queues would lose their turn.
            pause(step, last_fact)
            return
        if heads := _heads(step, idle_turns):
            _Cycle(step, reservations).run(heads)
        elif not (step.triggers or agenda.unsorted or agenda.unoffered or requeue_after_admissions(step)):
            step.cause = last_fact
            clear_held(step)
            extend_leases(step)
            if not step.triggers:
                return


def _file_the_woken(step: Pass) -> None:
    agenda = step.agenda
    woken = sorted((shape for shape in agenda.unsorted if shape.rank), key=lambda shape: shape.rank or ())
    agenda.unsorted = {}
    in_groups = []
    for shape in woken:
        step.cause = agenda.awake[shape]
        if not shape.waiting:
            continue
        if "group" in shape.needs:
            in_groups.append(shape)
        elif shape.queue is None or shape.queue.inactive:
            park(step, shape, QUEUE_IS_STOPPED)
        elif reason := doom(step.cluster, shape):
            fail_waiting(step, shape, reason)
        else:
            agenda.file(shape, shape.queue, step.cause)
    if in_groups:
        fill_groups(step, in_groups)


def _heads(step: Pass, idle_turns: IdleTurns) -> list[Head]:
    """One from each queue that has something to try, all assessed against the same state."""
    agenda, shapes = step.agenda, {}
    for queue in sorted(agenda.queues, key=attrgetter("name")):
        step.cause = agenda.queues[queue]
        if not queue.inactive and (shape := _viable_head(step, queue)):
            shapes[queue] = shape, agenda.awake.get(shape, step.cause)
            continue
        while follower := agenda.next_awake(queue):
            step.cause = agenda.awake[follower]
            park(step, follower, BEHIND_THE_HEAD)
        del agenda.queues[queue]
        agenda.stirred.pop(queue, None)
    # A blocked StrictFIFO head takes part in every cycle of its tree, for the quota that it reserves.
    for tree, cause in {queue.tree: cause for queue, (_, cause) in shapes.items()}.items():
        for queue in tree.strict_queues:
            if queue.line and not queue.inactive:
                shapes.setdefault(queue, (queue.line.first(), cause))
    heads = list(idle_turns.heads({queue: shape for queue, (shape, _) in shapes.items()}))
    for head in heads:
        shapes.pop(head.queue, None)
    for queue, (shape, cause) in shapes.items():
        if shape.rank:
            passing = queue.spec["strategy"] == "Backfill" and shape is not agenda.first_in_line(queue)
            heads.append(Head(queue, shape, shape.rank, cause, assess(step.cluster, queue, shape), passing))
    return heads


def _viable_head(step: Pass, queue: Queue) -> Shape | None:
    """An admission since it was woken may have made its preferred node busy."""
    while (shape := step.agenda.head(queue)) and (reason := doom(step.cluster, shape)):
        fail_waiting(step, shape, reason)
    return shape


class _Cycle:
    def __init__(self, step: Pass, reservations: Reservations) -> None:
        self.step, self.cluster, self.reservations = step, step.cluster, reservations
        self.admitted = False
        self.progress = False

    def run(self, heads: list[Head]) -> None:
        losers = []
        reserved: list[tuple[Queue, Charge]] = []  # Counted as used for the rest of the cycle.
        for head in in_order(heads, self.cluster.quotas.fair_sharing) if len(heads) > 1 else heads:
            self.step.cause = head.cause
            match head.verdict:
                case _ if head.shape.rank != head.rank and not head.asleep:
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
            self.step.cause = head.cause
            self._park(head, _held_back(head.shape))

    def _try(self, head: Head, fits: Fits) -> bool:
        """False if it loses to an earlier head of this cycle, or to a reserved one whose turn is yet to come."""
        for victim in fits.victims:
            if victim.stopped or victim.id not in self.cluster.grants:
                return False
        with Lifted(fits.victims):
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
        if self.admitted and fits.ask:
            fits.sites = place(self.cluster, fits.ask) or []
            return bool(fits.sites)
        return True

    def _way_past_reservations(self, head: Head, fits: Fits) -> list[Site] | Reservation | None:
        """None if it must wait for its StrictFIFO queue's lost bundles."""
        if head.queue.spec["strategy"] == "StrictFIFO" and any(
            group.queue is head.queue for group in self.cluster.broken.values()
        ):
            return None
        if not (head.passing or self.cluster.reservers or self.cluster.broken):
            return fits.sites
        reservations = Reservations(self.cluster, self.step.now) if fits.victims else self.reservations
        binding = [
            each
            for each in reservations.binding(head.shape, head.passing, bool(fits.victims))
            # One that fits, and yet is parked, is itself held back by an older one.
            if each.ways and (each.workload.shape in self.step.agenda.awake or not each.fits_now)
        ]
        return way_past(self.cluster, head.shape, fits, binding)

    def _admit(self, head: Head, fits: Fits, sites: list[Site]) -> None:
        step, workload = self.step, head.shape.waiting.first()
        for victim, rule in fits.victims.items():
            if victim.id in self.cluster.grants:
                stop(step, victim, "preempted", workload, rule)
        self.admitted = self.progress = True
        self.reservations.forget()
        if head.shape.waiting:
            borrows = not head.queue.fits_own_quota(fits.choice.option.charge)
            admit(step, head.shape, fits.choice.option.flavors, [site.spot() for site in sites], borrows)
        step.agenda.queues.setdefault(head.queue, head.cause)
        if head.shape.rank:
            step.agenda.file(head.shape, head.queue, head.cause)

    def _park(self, head: Head, parking: Parking) -> None:
        step, shape, queue = self.step, head.shape, head.queue
        if (tried := step.agenda.tried_up_to.get(queue)) is not None:
            step.agenda.tried_up_to[queue] = max(tried, head.rank)
        if head.asleep:
            self.progress = True
            return
        if queue.spec["strategy"] == "Backfill" and not head.passing and not parking.never:
            parking = parking._replace(reserves=True)
        changed = parking != shape.parking
        self.progress |= changed or shape in step.agenda.awake
        if changed and (queue.spec["strategy"] == "StrictFIFO" or parking.reserves or queue.reserver is shape):
            step.triggers.order_changed.setdefault(queue, head.cause)
        park(step, shape, parking)


def _held_back(shape: Shape) -> Parking:
    return Parking("order", ("quota", "admission", "order") if shape.on_nodes else ("quota", "admission"))


def _borrowable(queue: Queue, charge: Charge) -> Charge:
    """A request, cut to what the queue's borrowing limits allow."""
    return {
        slot: max(0, min(amount, queue.ceiling.get(slot, UNLIMITED) - queue.used.get(slot, 0)))
        for slot, amount in charge.items()
    }
