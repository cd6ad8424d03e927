"""What becomes of each head in its turn, given the turns before it.

Nothing is logged here. The cycle acts on these verdicts, and `why` reports them, so the two can't disagree.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from ...projections.state.cluster import Cluster
from ...projections.state.parked import Parking
from ...projections.state.quotas import UNLIMITED, Charge
from ...projections.state.workloads import Queue, Shape, Workload
from ..admission.assess import Blocked, Fits, assess
from ..admission.backfill import Reservation, Reservations, clear_of
from ..admission.hypothetical import Hypothesis
from ..placement.place import place
from .head_order import Head, in_order

# Heads that preempt tend to choose the same victim, so that each cycle admits only one of them. Where there are more
# than this, one that has lost its victim chooses again in its turn.
FEW_PREEMPTORS = 8


@dataclass(slots=True)
class HeldBack:
    """It fits, but must wait for work that goes first and can't start yet."""

    parking: Parking
    reservation: Reservation | None  # The one that it would delay. In StrictFIFO, it is behind a group's lost bundles.


@dataclass(slots=True)
class Outrun:
    """It fitted when the cycle began, but another head has taken what it needs, or is about to."""

    parking: Parking
    quota_kept_for: list[Shape]  # The blocked heads of this cycle for which quota is set aside.


class Outdated:
    """An earlier turn has changed its shape's line, so it has to be assessed again."""


Verdict = Fits | Blocked | HeldBack | Outrun | Outdated


def take_turns(
    heads: list[Head], kept_quota: Hypothesis, reservations: Reservations, awake: Container[Shape]
) -> Iterator[tuple[Head, Verdict]]:
    """Each head in order, with its verdict. Act on one before you take the next, which depends on what you did.

    As in Kueue, a blocked head keeps its quota from the later heads of the cycle: it is charged to `kept_quota`.
    """
    cluster, assessed_version, contested = kept_quota.cluster, kept_quota.cluster.books_version, len(heads) > 1
    kept_for: list[Shape] = []
    preemptors = [head for head in heads if isinstance(head.assessment, Fits) and head.assessment.victims]
    for head in in_order(cluster, heads) if contested else heads:
        if head.is_outdated:
            yield head, Outdated()
        elif isinstance(head.assessment, Blocked):
            yield head, head.assessment
            if (choice := head.assessment.choice) and contested and head.queue.spec["reclaim"] != "Any":
                kept_quota.charge(head.queue, _borrowable(head.queue, choice.option.charge))
                kept_for.append(head.shape)
        else:
            books_changed = cluster.books_version is not assessed_version
            verdict = _confirm(head, head.assessment, books_changed, reservations, awake)
            if verdict is None and head.assessment.victims and len(preemptors) > FEW_PREEMPTORS:
                afresh = assess(cluster, head.queue, head.shape)
                if isinstance(afresh, Fits) and afresh.choice.level <= head.assessment.choice.level:
                    head.assessment = afresh
                    verdict = _confirm(head, afresh, False, reservations, awake)
            yield head, verdict or Outrun(_held_back(head.shape), kept_for)


def _confirm(
    head: Head, fits: Fits, books_changed: bool, reservations: Reservations, awake: Container[Shape]
) -> Fits | HeldBack | None:
    """Check that a head which fitted still does, and that it delays nobody. None means that it was outrun."""
    cluster = reservations.cluster
    if any(victim.stopped or victim.id not in cluster.grants for victim in fits.victims):
        return None
    with Hypothesis(cluster) as suppose:
        suppose.remove(fits.victims)
        if not head.queue.fits(fits.choice.option.charge):
            return None
        if books_changed and fits.node_request:
            if not (proposals := place(cluster, fits.node_request)):
                return None
            fits.proposals = proposals
        if not (cluster.waiting.reservers or cluster.waiting.other_reservers or cluster.incomplete_groups):
            return fits
        if incomplete_groups_ahead(cluster, head.queue):
            return HeldBack(_held_back(head.shape), None)
        binding = list(reservations.binding(head.shape, fits, head.passing, awake))
        found = clear_of(cluster, head.shape, fits, binding) if binding else fits
        if isinstance(found, Reservation):
            return None if found.fits_now else HeldBack(_held_back(head.shape), found)
        return found


def incomplete_groups_ahead(cluster: Cluster, queue: Queue) -> list[Workload]:
    """In StrictFIFO, nothing starts while a group of the same queue has lost bundles. These are those groups."""
    groups = cluster.incomplete_groups.values() if queue.spec["strategy"] == "StrictFIFO" else ()
    return [cluster.workloads[group.workload] for group in groups if group.queue is queue]


def _held_back(shape: Shape) -> Parking:
    return Parking("order", ("quota", "admission", "order") if shape.on_nodes else ("quota", "admission"))


def _borrowable(queue: Queue, charge: Charge) -> Charge:
    """A request, cut to what the queue's borrowing limits allow."""
    return {
        key: max(0, min(amount, queue.ceiling.get(key, UNLIMITED) - queue.used.get(key, 0)))
        for key, amount in charge.items()
    }
