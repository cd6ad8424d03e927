"""The scheduling cycle: admit what fits, and park the rest with its reason."""

from typing import assert_never

from ...events import log
from ...projections.state.parked import Parking
from ..admission.assess import Blocked, Fits
from ..admission.backfill import Reservations
from ..admission.hypothetical import Hypothesis
from ..lifecycle.endings import carry_out_pending_endings, postponed_endings, stop
from ..lifecycle.groups import replace_lost_bundles
from ..lifecycle.launch import admit, commit_postponed_gangs, launch_those_that_waited
from ..lifecycle.leases import extend_leases
from ..lifecycle.parking import park
from ..passes.current import Decider, Pass
from .head_order import Head
from .heads import next_heads, sort_the_woken
from .lending import lend_cpus
from .skipped_turns import SkippedTurns
from .turns import HeldBack, Outdated, Outrun, take_turns
from .wakeups import wake_after_admissions, wake_for_time, wake_parked, wake_reordered


def schedule(pass_: Pass) -> None:
    """Run cycles until every waiting shape is admitted or parked, or the pass is full."""
    agenda, decider = pass_.agenda, pass_.because_of(pass_.last_fact)
    reservations, skipped_turns = Reservations(pass_.cluster, pass_.now), SkippedTurns(pass_)
    if pass_.is_review_due:
        wake_for_time(pass_)
    pass_.begin_scheduling()
    if pass_.cluster.pending_endings or pass_.uncommitted_gangs:
        carry_out_pending_endings(pass_)
        commit_postponed_gangs(decider)
    while not (pass_.pending_endings or pass_.cluster.pending_endings):  # Or work that is to end could be admitted.
        if pass_.triggers or agenda.unoffered:
            replace_lost_bundles(pass_)
            wake_parked(pass_)
        if pass_.cluster.waiting.reordered:
            wake_reordered(pass_)
        if agenda.unsorted:
            sort_the_woken(pass_)
        if pass_.is_full:
            break
        if agenda.queues and not (pass_.turns or pass_.has_moved_work):  # Waking must leave a budget for trying.
            pass_.renew_budget()
        if agenda.queues and (heads := next_heads(pass_, skipped_turns)):
            _cycle(pass_, reservations, heads)
        elif not (
            pass_.triggers or agenda.unsorted or agenda.unoffered or agenda.queues or wake_after_admissions(pass_)
        ):
            if pass_.cluster.waiting.nested and lend_cpus(decider, reservations):
                continue
            launch_those_that_waited(decider)
            extend_leases(decider)
            if pass_.has_postponed:
                break
            if not (pass_.triggers or agenda.unsorted or pass_.cluster.waiting.reordered):
                return
    _pause(decider)


def _cycle(pass_: Pass, reservations: Reservations, heads: list[Head]) -> None:
    """Give each queue's head one turn. The last heads lose theirs only if the pass is far past its budget."""
    outrun, progressed, unserved = [], False, dict.fromkeys(heads)
    with Hypothesis(pass_.cluster) as kept_quota:
        for head, verdict in take_turns(heads, kept_quota, reservations, pass_.agenda.awake):
            match verdict:
                case Fits():
                    _preempt_and_admit(pass_.because_of(head.cause), head, verdict)
                    progressed = True
                case Blocked() | HeldBack():
                    progressed |= _park(pass_.because_of(head.cause), head, verdict.parking)
                case Outrun():
                    outrun.append((head, verdict.parking))
                case Outdated():
                    progressed = True
                case _:
                    assert_never(verdict)
            del unserved[head]
            pass_.turns += 1
            if progressed and unserved and pass_.has_spent(budgets=2):
                break
    for head in unserved:
        pass_.agenda.put_back(head.queue)
    # A head that was outrun is tried again in the next cycle, unless that would only repeat this one.
    for head, parking in outrun if not progressed else ():
        _park(pass_.because_of(head.cause), head, parking)


def _preempt_and_admit(decider: Decider, head: Head, fits: Fits) -> None:
    agenda, shape, workload = decider.pass_.agenda, head.shape, head.shape.waiting.first()
    for victim, rule in fits.victims.items():
        stop(decider, victim, "preempted", workload, rule)
    if shape.waiting:
        borrows = not head.queue.fits_own_quota(fits.choice.option.charge)
        spots = [each.logged() for each in fits.proposals]
        admit(decider, shape, fits.choice.option.flavors, spots, borrows, fits.passes)
    agenda.queues.setdefault(head.queue, head.cause)
    if shape.queue_position:
        agenda.file(shape, head.queue, head.cause)


def _park(decider: Decider, head: Head, parking: Parking) -> bool:
    """Park a head, and say whether that makes the next cycle differ from this one."""
    agenda, shape, queue = decider.pass_.agenda, head.shape, head.queue
    if (tried := agenda.tried_up_to.get(queue)) is not None:
        agenda.tried_up_to[queue] = max(tried, head.queue_position)
    if head.asleep:
        return True
    if queue.spec["strategy"] == "Backfill" and not (head.passing or parking.never or parking.per_user):
        parking = parking.reserving(True)
    changed, was_awake = parking != shape.parking, shape in agenda.awake
    if changed and (queue.spec["strategy"] == "StrictFIFO" or parking.reserves or queue.reserver is shape):
        decider.pass_.triggers.order_changed.setdefault(queue, head.cause)
    park(decider, shape, parking)
    return changed or was_awake


def _pause(decider: Decider) -> None:
    """End a full pass by logging all that is still to be tried. The next pass goes on from there."""
    pass_, agenda = decider.pass_, decider.pass_.agenda
    replace_lost_bundles(pass_)
    wake_parked(pass_)
    wake_after_admissions(pass_)
    launch_those_that_waited(decider)
    # The next pass starts each queue's cursor anew. That is cheap, but gets no further unless something has moved.
    all_woken = not pass_.has_moved_work
    if all_woken:
        while agenda.unoffered:
            wake_parked(pass_)
        agenda.wake_all_at_once()
    wake_reordered(pass_)
    paused: log.PassPaused = {
        "type": "pass.paused",
        "workloads": sorted(shape.waiting.first().id for shape in agenda.awake if shape.waiting),
        "queues": sorted(queue.name for queue in agenda.queues),
        "nodes": [] if all_woken else sorted(node.name for node in agenda.room),
    }
    if all_woken:
        paused["all_woken"] = True
    if pass_.uncommitted_gangs:
        paused["gangs"] = pass_.uncommitted_gangs
    if endings := postponed_endings(pass_):
        paused["endings"] = endings
    decider.decide(paused)
