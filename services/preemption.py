"""Which running work gives way to a workload. No victim is needless."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

from ..projections.cluster import Cluster
from ..projections.quotas import Charge, Cohort, Member, Queue, Slot
from ..projections.workloads import Grant, Workload
from .shares import borrows, is_over, share
from .suppose import Lifted, charged

Victims = dict[Grant, str]  # Each with the rule that allows it.


@dataclass(slots=True)
class Claim:
    workload: Workload
    queue: Queue
    request: Charge  # The part that quotas limit.
    short: Collection[Slot]  # The part of that which it lacks.
    contended: Collection[Slot]  # A victim uses some of these.
    has_room: Callable[[], bool] = lambda: True

    def fits(self) -> bool:
        return self.queue.fits(self.request) and self.has_room()


def find_victims(cluster: Cluster, claim: Claim) -> Victims:
    """Empty if no allowed victims would let the claim start."""
    candidates = _candidates(claim) if claim.queue.preempts else None
    if not candidates:
        return {}
    return (_by_shares if cluster.quotas.fair_sharing else _by_priority)(claim, candidates)


def _candidates(claim: Claim) -> dict[Queue, list[Grant]]:
    """By queue, each in victim order."""
    ours, candidates = claim.queue, {}
    for queue in ours.tree.queues if ours.spec["reclaim"] != "Never" else (ours,):
        policy = ours.spec["within_queue"] if queue is ours else ours.spec["reclaim"]
        if policy != "Never" and not queue.inactive and (queue is ours or is_over(queue, claim.short)):
            grants = [grant for grant in queue.grants.values() if _is_candidate(claim, grant, policy)]
            if grants:
                candidates[queue] = sorted(grants, key=lambda grant: _victim_order(claim, grant))
    return candidates


def _is_candidate(claim: Claim, grant: Grant, policy: str) -> bool:
    theirs, ours = grant.shape.priority, claim.workload.shape.priority
    newer_equal = theirs == ours and int(grant.workload) > claim.workload.submitted
    if not (policy == "Any" or theirs < ours or (policy == "LowerOrNewerEqualPriority" and newer_equal)):
        return False
    if grant.deadlines and "min_run" in grant.deadlines:
        return False
    return not grant.charge.keys().isdisjoint(claim.contended) and claim.queue.tree.evicted.isdisjoint(grant.tasks)


def _victim_order(claim: Claim, grant: Grant) -> tuple[bool, int, int]:
    return grant.queue is claim.queue, grant.shape.priority, -grant.id


def _sides(ours: Queue, theirs: Queue) -> tuple[list[Member], list[Member]]:
    """The members from each queue up to, but without, the lowest cohort above both."""
    shared = set(ours.lineage()) & set(theirs.lineage())
    our_side, their_side = (list(takewhile(lambda each: each not in shared, q.lineage())) for q in (ours, theirs))
    return our_side, their_side


def _by_priority(claim: Claim, candidates: dict[Queue, list[Grant]]) -> Victims:
    ours, spec = claim.queue, claim.queue.spec
    sides = {queue: _sides(ours, queue) for queue in candidates}

    def counts(queue: Queue) -> bool:
        return all(is_over(member, claim.short) for member in sides[queue][1])

    queues = list(filter(counts, candidates))
    with charged(ours, claim.request):
        outranked = {q for q in queues if any(not is_over(member, claim.request) for member in sides[q][0])}
    lined_up = sorted(
        ((queue, grant) for queue in queues for grant in candidates[queue]),
        key=lambda pair: (pair[0] not in outranked, _victim_order(claim, pair[1])),
    )

    def rule(queue: Queue, grant: Grant, borrowing: bool) -> str | None:
        if queue is ours:
            return "withinClusterQueue"
        if queue in outranked or not borrowing:
            return "reclaimWithinCohort"
        threshold, priority = spec["max_priority_threshold"], grant.shape.priority
        low = priority < claim.workload.shape.priority and (threshold is None or priority <= threshold)
        return "borrowWithinCohort" if spec["borrow_within_cohort"] and low else None

    def attempt(borrowing: bool) -> Victims:
        def enough() -> bool:
            return (borrowing or ours.fits_own_quota(claim.request)) and claim.fits()

        rules = {}
        with Lifted() as gone:
            for queue, grant in lined_up:
                if counts(queue) and (allowed_by := rule(queue, grant, borrowing)):
                    gone.lift(grant)
                    rules[grant] = allowed_by
                    if enough():
                        return {victim: rules[victim] for victim in gone.spare(enough)}
        return {}

    if not spec["borrow_within_cohort"]:
        if any(ours.used.get(slot, 0) >= ours.quota.get(slot, 0) for slot in claim.short):
            return attempt(borrowing=True)
        if not outranked and any(queue is not ours for queue in queues):
            return attempt(borrowing=False) or attempt(borrowing=True)
    return attempt(borrowing=True) or attempt(borrowing=False)


def _by_shares(claim: Claim, candidates: dict[Queue, list[Grant]]) -> Victims:
    rules = {}
    with Lifted() as gone:
        for grant, rule in _fair_victims(claim, candidates):
            gone.lift(grant)
            rules[grant] = rule
            if claim.fits():
                return {victim: rules[victim] for victim in gone.spare(claim.fits)}
    return {}


def _fair_victims(claim: Claim, candidates: dict[Queue, list[Grant]]) -> Iterator[tuple[Grant, str]]:
    """Shares are taken afresh for each victim, with the request counted as used and the earlier victims gone."""
    ours = claim.queue
    remaining = {queue: deque(grants) for queue, grants in candidates.items()}
    set_aside: dict[Queue, deque[Grant]] = {}
    with charged(ours, claim.request):
        reclaiming = not is_over(ours, claim.short)

    def leaves_them_no_worse_off() -> tuple[Grant, str] | None:
        while queue := _richest(claim, ours.tree.root, remaining):
            if queue is ours or reclaiming:
                return remaining[queue].popleft(), "withinClusterQueue" if queue is ours else "reclaimWithinCohort"
            our_side, their_side = _sides(ours, queue)
            our_share = share(our_side[-1])
            while remaining[queue]:
                grant = remaining[queue].popleft()
                with Lifted([grant]):
                    if our_share <= share(their_side[-1]):
                        return grant, "LessThanOrEqualToFinalShare"
                set_aside.setdefault(queue, deque()).append(grant)
        return None

    def takes_from_the_better_off() -> tuple[Grant, str] | None:
        while queue := _richest(claim, ours.tree.root, set_aside):
            grant, (our_side, their_side) = set_aside.pop(queue)[0], _sides(ours, queue)
            if share(our_side[-1]) < share(their_side[-1]):
                return grant, "LessThanInitialShare"
        return None

    for next_victim in (leaves_them_no_worse_off, takes_from_the_better_off):
        while True:
            with charged(ours, claim.request):
                victim = next_victim()
            if victim is None:
                break
            yield victim


def _richest(claim: Claim, member: Member, remaining: dict[Queue, deque[Grant]]) -> Queue | None:
    """Go down to the child with the highest share that still has candidates. On a tie, a cohort goes first."""
    if isinstance(member, Queue):
        return member if remaining.get(member) else None
    assert isinstance(member, Cohort)
    ours = set(claim.queue.lineage())
    picks = [
        (child, queue)
        for child in member.children
        if (queue := _richest(claim, child, remaining)) and (child in ours or borrows(child))
    ]
    picks.sort(key=lambda pick: (pick[0] is pick[1], _victim_order(claim, remaining[pick[1]][0])))
    return max(picks, key=lambda pick: share(pick[0]))[1] if picks else None
