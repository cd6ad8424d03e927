"""Which running work gives way to a workload. No victim is needless."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from heapq import merge
from itertools import takewhile

from ...projections.state.cluster import Cluster
from ...projections.state.quotas import Charge, Cohort, FlavorResource, Member
from ...projections.state.workloads import Grant, Queue, Workload
from .fair_share import borrows, is_over, share
from .hypothetical import Hypothesis

Victims = dict[Grant, str]  # Each with the rule that allows it.


@dataclass(slots=True)
class Preemptor:
    """A workload that looks for victims, and what they must free."""

    cluster: Cluster
    workload: Workload
    queue: Queue
    request: Charge  # The quota that it asks for,
    short: Collection[FlavorResource]  # and the part of which too little is free.
    contended: Collection[FlavorResource]  # Only work that uses some of these can be a victim.
    has_room: Callable[[], bool] = lambda: True

    def fits(self) -> bool:
        return self.queue.fits(self.request) and self.has_room()


def find_victims(preemptor: Preemptor) -> Victims:
    """The grants that must stop for it to start. It is empty if no victims that the rules allow would be enough."""
    queues = _queues_with_candidates(preemptor) if preemptor.queue.preempts else None
    if not queues:
        return {}
    return (_by_shares if preemptor.cluster.quotas.fair_sharing else _by_priority)(preemptor, queues)


def _queues_with_candidates(preemptor: Preemptor) -> list[Queue]:
    ours = preemptor.queue
    return [
        queue
        for queue in (ours.tree.queues if ours.spec["reclaim"] != "Never" else (ours,))
        if not queue.inactive
        and (queue is ours or is_over(queue, preemptor.short))
        and any(_candidates(preemptor, queue))
    ]


def _candidates(preemptor: Preemptor, queue: Queue) -> Iterator[Grant]:
    """A queue's grants that it may preempt, in victim order. Lazily, so that a few cost little however much runs."""
    ours, spec = preemptor.workload.shape.priority, preemptor.queue.spec
    policy = spec["within_queue"] if queue is preemptor.queue else spec["reclaim"]
    for grant in queue.in_victim_order() if policy != "Never" else ():
        if policy != "Any" and grant.shape.priority >= ours:
            if grant.shape.priority > ours or policy != "LowerOrNewerEqualPriority":
                return
            if int(grant.workload) <= preemptor.workload.submitted:
                continue
        protected = "min_run" in (grant.deadlines or ()) or not queue.tree.shielded_tasks.isdisjoint(grant.tasks)
        if not (protected or grant.charge.keys().isdisjoint(preemptor.contended)):
            yield grant


def _victim_order(preemptor: Preemptor, grant: Grant) -> tuple[bool, int, int]:
    return grant.queue is preemptor.queue, grant.shape.priority, -grant.id


def _sides(ours: Queue, theirs: Queue) -> tuple[list[Member], list[Member]]:
    """The members from each queue up to, but without, the lowest cohort above both."""
    shared = set(ours.lineage()) & set(theirs.lineage())
    our_side, their_side = (list(takewhile(lambda each: each not in shared, q.lineage())) for q in (ours, theirs))
    return our_side, their_side


def _by_priority(preemptor: Preemptor, queues: list[Queue]) -> Victims:
    """Choose victims as Kueue does with no fair sharing: borrowers first, and then by priority and age."""
    ours, spec = preemptor.queue, preemptor.queue.spec
    sides = {queue: _sides(ours, queue) for queue in queues}

    def is_borrower(queue: Queue) -> bool:
        return all(is_over(member, preemptor.short) for member in sides[queue][1])

    queues = list(filter(is_borrower, queues))
    with Hypothesis(preemptor.cluster) as suppose:
        suppose.charge(ours, preemptor.request)
        outranked = {q for q in queues if any(not is_over(member, preemptor.request) for member in sides[q][0])}

    def order(grant: Grant) -> tuple[bool, tuple[bool, int, int]]:
        return grant.queue not in outranked, _victim_order(preemptor, grant)

    def rule(queue: Queue, borrowing: bool, grant: Grant) -> str | None:
        """The rule that allows this victim. If none does, none allows a later one of that queue either."""
        if not is_borrower(queue):
            return None
        if queue is ours:
            return "withinClusterQueue"
        if queue in outranked or not borrowing:
            return "reclaimWithinCohort"
        threshold, priority = spec["max_priority_threshold"], grant.shape.priority
        low = priority < preemptor.workload.shape.priority and (threshold is None or priority <= threshold)
        return "borrowWithinCohort" if spec["borrow_within_cohort"] and low else None

    def attempt(borrowing: bool) -> Victims:
        def enough() -> bool:
            return (borrowing or ours.fits_own_quota(preemptor.request)) and preemptor.fits()

        rules = {}
        lines = [takewhile(partial(rule, queue, borrowing), _candidates(preemptor, queue)) for queue in queues]
        with Hypothesis(preemptor.cluster) as suppose:
            for grant in merge(*lines, key=order):
                if grant.queue and (allowed_by := rule(grant.queue, borrowing, grant)):
                    suppose.remove([grant])
                    rules[grant] = allowed_by
                    if enough():
                        return {victim: rules[victim] for victim in suppose.keep_only_needed(enough)}
        return {}

    if not spec["borrow_within_cohort"]:
        if any(
            ours.used.get(flavor_resource, 0) >= ours.quota.get(flavor_resource, 0)
            for flavor_resource in preemptor.short
        ):
            return attempt(borrowing=True)
        if not outranked and any(queue is not ours for queue in queues):
            return attempt(borrowing=False) or attempt(borrowing=True)
    return attempt(borrowing=True) or attempt(borrowing=False)


def _by_shares(preemptor: Preemptor, queues: list[Queue]) -> Victims:
    """Choose victims as Kueue does with fair sharing: from whoever has the highest share."""
    rules = {}
    with Hypothesis(preemptor.cluster) as suppose:
        for grant, rule in _fair_victims(preemptor, queues):
            suppose.remove([grant])
            rules[grant] = rule
            if preemptor.fits():
                return {victim: rules[victim] for victim in suppose.keep_only_needed(preemptor.fits)}
    return {}


def _fair_victims(preemptor: Preemptor, queues: list[Queue]) -> Iterator[tuple[Grant, str]]:
    """Victims in order. Shares are taken afresh for each, with the request as used and the earlier victims gone."""
    ours = preemptor.queue
    lines = {queue: _candidates(preemptor, queue) for queue in queues}
    upcoming = {queue: next(line) for queue, line in lines.items()}
    set_aside: dict[Queue, Grant] = {}  # The first of each queue that the first rule spared.
    with Hypothesis(preemptor.cluster) as suppose:
        suppose.charge(ours, preemptor.request)
        reclaiming = not is_over(ours, preemptor.short)

    def take(queue: Queue) -> Grant:
        grant = upcoming.pop(queue)
        if following := next(lines[queue], None):
            upcoming[queue] = following
        return grant

    def leaves_them_no_worse_off() -> tuple[Grant, str] | None:
        while queue := _highest_share(preemptor, ours.tree.root, upcoming):
            if queue is ours or reclaiming:
                return take(queue), "withinClusterQueue" if queue is ours else "reclaimWithinCohort"
            our_side, their_side = _sides(ours, queue)
            our_share = share(our_side[-1])
            while queue in upcoming:
                grant = take(queue)
                with Hypothesis(preemptor.cluster) as suppose:
                    suppose.remove([grant])
                    if our_share <= share(their_side[-1]):
                        return grant, "LessThanOrEqualToFinalShare"
                set_aside.setdefault(queue, grant)
        return None

    def takes_from_the_better_off() -> tuple[Grant, str] | None:
        while queue := _highest_share(preemptor, ours.tree.root, set_aside):
            grant, (our_side, their_side) = set_aside.pop(queue), _sides(ours, queue)
            if share(our_side[-1]) < share(their_side[-1]):
                return grant, "LessThanInitialShare"
        return None

    for next_victim in (leaves_them_no_worse_off, takes_from_the_better_off):
        while True:
            with Hypothesis(preemptor.cluster) as suppose:
                suppose.charge(ours, preemptor.request)
                victim = next_victim()
            if victim is None:
                break
            yield victim


def _highest_share(preemptor: Preemptor, member: Member, firsts: dict[Queue, Grant]) -> Queue | None:
    """The queue to take from next: at each level, the child with the highest share that still has candidates.

    On a tie, a cohort goes first.
    """
    if isinstance(member, Queue):
        return member if member in firsts else None
    assert isinstance(member, Cohort)
    ours = set(preemptor.queue.lineage())
    picks = [
        (child, queue)
        for child in member.children
        if (queue := _highest_share(preemptor, child, firsts)) and (child in ours or borrows(child))
    ]
    picks.sort(key=lambda pick: (pick[0] is pick[1], _victim_order(preemptor, firsts[pick[1]])))
    return max(picks, key=lambda pick: share(pick[0]))[1] if picks else None
