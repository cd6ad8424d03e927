"""Which running work gives way to a workload. No victim is needless."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from heapq import merge
from itertools import chain, takewhile

from ...projections.state.cluster import Cluster
from ...projections.state.nesting import waiters_for
from ...projections.state.quotas import Charge, FlavorResource, Member
from ...projections.state.workloads import Grant, Queue, Workload
from .fair_share import NO_SHARE, Share, borrows, is_over, share, sides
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
    takes_unlisted: bool = False  # Whether it may take back the room of other queues' work that no quota lists.

    def fits(self) -> bool:
        return self.queue.fits(self.request) and self.has_room()


def find_victims(preemptor: Preemptor) -> Victims:
    """The grants that must stop for it to start. It is empty if no victims that the rules allow would be enough."""
    queues = _queues_with_candidates(preemptor) if preemptor.queue.preempts else []
    if not (queues or preemptor.takes_unlisted):
        return {}
    if preemptor.cluster.quotas.fair_sharing:
        return _fewest(preemptor, _fair_victims(preemptor, queues), preemptor.fits)
    return _by_priority(preemptor, queues)


def _queues_with_candidates(preemptor: Preemptor) -> list[Queue]:
    ours = preemptor.queue
    peers = ours.tree.queues if ours.spec["reclaim"] != "Never" else (ours,)
    busy = [queue for queue in peers if queue.grants and not queue.inactive]
    preemptor.cluster.meter.work += 5 + len(peers) // 16 + len(busy)
    return [
        queue
        for queue in busy
        if (queue is ours or is_over(queue, preemptor.short)) and any(_candidates(preemptor, queue))
    ]


def _candidates(preemptor: Preemptor, queue: Queue) -> Iterator[Grant]:
    """A queue's grants that it may preempt for what that queue borrows, or by its own queue's policy."""
    grants = _preemptible(preemptor, queue)
    if queue.unlisted and preemptor.takes_unlisted and queue is not preemptor.queue:
        return (grant for grant in grants if grant.id not in queue.unlisted)
    return grants


def _unlisted_victims(preemptor: Preemptor) -> Iterator[tuple[Grant, str]]:
    """Other queues' work that no quota lists. It counts as borrowing, but is spared if it can't start again."""
    ours, workloads = preemptor.queue, preemptor.cluster.workloads
    peers = (queue for queue in ours.tree.queues if queue.unlisted and queue is not ours and not queue.inactive)
    for grant in merge(*(_preemptible(preemptor, queue) for queue in peers), key=partial(_victim_order, preemptor)):
        workload = workloads.get(grant.present_workload)
        if grant.queue and grant.id in grant.queue.unlisted and workload and workload.restarts:
            yield grant, "reclaimWithinCohort"


def _preemptible(preemptor: Preemptor, queue: Queue) -> Iterator[Grant]:
    """A queue's grants that it may preempt, in victim order. Lazily, so that a few cost little however much runs."""
    ours, spec = preemptor.workload.shape.priority, preemptor.queue.spec
    policy = spec["within_queue"] if queue is preemptor.queue else spec["reclaim"]
    preemptor.cluster.meter.work += 3 + len(queue.grants) // 64  # For sorting its priorities.
    waiters = set(waiters_for(preemptor.cluster, preemptor.workload.shape))  # It would end along with those.
    for grant in queue.in_victim_order() if policy != "Never" else ():
        preemptor.cluster.meter.work += 1
        if policy != "Any" and grant.shape.priority >= ours:
            if grant.shape.priority > ours or policy != "LowerOrNewerEqualPriority":
                return
            if int(grant.workload) <= preemptor.workload.submitted:
                continue
        protected = "min_run" in (grant.deadlines or ()) or not queue.tree.shielded_tasks.isdisjoint(grant.tasks)
        if not (protected or grant in waiters or grant.charge.keys().isdisjoint(preemptor.contended)):
            yield grant


def _victim_order(preemptor: Preemptor, grant: Grant) -> tuple[bool, int, int]:
    return grant.queue is preemptor.queue, grant.shape.priority, -grant.id


def _by_priority(preemptor: Preemptor, queues: list[Queue]) -> Victims:
    """Choose victims as Kueue does with no fair sharing: borrowers first, and then by priority and age."""
    ours, spec = preemptor.queue, preemptor.queue.spec
    preemptor.cluster.meter.work += 20 + len(queues) * (10 + 2 * ours.tree.root.height)
    sides_with = {queue: sides(ours, queue) for queue in queues}

    def is_borrower(queue: Queue) -> bool:
        return all(is_over(member, preemptor.short) for member in sides_with[queue][1])

    queues = list(filter(is_borrower, queues))
    with Hypothesis(preemptor.cluster) as suppose:
        suppose.charge(ours, preemptor.request)
        outranked = {q for q in queues if any(not is_over(member, preemptor.request) for member in sides_with[q][0])}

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

        def allowed() -> Iterator[tuple[Grant, str]]:
            lines = [takewhile(partial(rule, queue, borrowing), _candidates(preemptor, queue)) for queue in queues]
            for grant in merge(*lines, key=order):
                preemptor.cluster.meter.work += 4 + 2 * ours.tree.root.height
                if grant.queue and (allowed_by := rule(grant.queue, borrowing, grant)):
                    yield grant, allowed_by

        return _fewest(preemptor, allowed(), enough)

    if not spec["borrow_within_cohort"]:
        if any(
            ours.used.get(flavor_resource, 0) >= ours.quota.get(flavor_resource, 0)
            for flavor_resource in preemptor.short
        ):
            return attempt(borrowing=True)
        if not outranked and any(queue is not ours for queue in queues):
            return attempt(borrowing=False) or attempt(borrowing=True)
    return attempt(borrowing=True) or attempt(borrowing=False)


def _fewest(preemptor: Preemptor, candidates: Iterator[tuple[Grant, str]], is_enough: Callable[[], bool]) -> Victims:
    """Take candidates until that is enough, and spare those that weren't needed. Each is gone before the next comes."""
    rules = {}
    if preemptor.takes_unlisted:
        candidates = chain(_unlisted_victims(preemptor), candidates)

    def grants() -> Iterator[Grant]:
        for grant, rule in candidates:
            rules[grant] = rule
            yield grant

    with Hypothesis(preemptor.cluster) as suppose:
        if not suppose.remove_until(grants(), is_enough):
            return {}
        # Victims are sought only for what doesn't fit as things are, so a lone one is needed.
        needed = suppose.keep_only_needed(is_enough) if len(suppose.removed) > 1 else list(suppose.removed)
    return {victim: rules[victim] for victim in needed}


def _fair_victims(preemptor: Preemptor, queues: list[Queue]) -> Iterator[tuple[Grant, str]]:
    """Victims in Kueue's order under fair sharing: from whoever has the highest share.

    Shares are taken afresh for each, with the request as used and the earlier victims gone.
    """
    ours, meter = preemptor.queue, preemptor.cluster.meter
    meter.work += 20
    lines = {queue: _candidates(preemptor, queue) for queue in queues}
    upcoming = {queue: next(line) for queue, line in lines.items()}
    set_aside: dict[Queue, Grant] = {}  # The first of each queue that the first rule spared.
    with Hypothesis(preemptor.cluster) as suppose:
        suppose.charge(ours, preemptor.request)
        reclaiming = not is_over(ours, preemptor.short)

    ranking = _ShareRanking(preemptor)

    def take(queue: Queue) -> Grant:
        meter.work += 10
        grant = upcoming.pop(queue)
        if following := next(lines[queue], None):
            upcoming[queue] = following
        return grant

    def leaves_them_no_worse_off() -> tuple[Grant, str] | None:
        while queue := ranking.highest(upcoming):
            if queue is ours or reclaiming:
                return take(queue), "withinClusterQueue" if queue is ours else "reclaimWithinCohort"
            our_side, their_side = sides(ours, queue)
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
        while queue := ranking.highest(set_aside):
            grant, (our_side, their_side) = set_aside.pop(queue), sides(ours, queue)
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
            ranking.forget(victim[0])


class _ShareRanking:
    """Says which queue to take a victim from next. It keeps each member's share until a victim below it is gone."""

    def __init__(self, preemptor: Preemptor) -> None:
        self._preemptor, self._ours = preemptor, set(preemptor.queue.lineage())
        self._shares: dict[Member, Share | None] = {}  # None for one that can't be taken from, as it doesn't borrow.

    def forget(self, victim: Grant) -> None:
        for member in victim.queue.lineage() if victim.queue else ():
            self._shares.pop(member, None)

    def highest(self, firsts: dict[Queue, Grant]) -> Queue | None:
        """Of the queues in `firsts`, the one reached by going down to the child with the highest share at each level.

        On a tie, a cohort goes first, and then the child whose next victim does.
        """
        root = self._preemptor.queue.tree.root
        picks: dict[Member, list[tuple[Member, Queue]]] = {}  # For each cohort, its children and their picks.
        for queue in firsts:
            if queue is root:
                return queue
            self._put_forward(queue, queue, picks)
        for height in range(1, root.height + 1):
            for cohort in [each for each in picks if each.height == height]:
                pick = self._best(picks.pop(cohort), firsts)
                if cohort is root:
                    return pick
                self._put_forward(cohort, pick, picks)
        return None

    def _put_forward(self, member: Member, pick: Queue, picks: dict[Member, list[tuple[Member, Queue]]]) -> None:
        meter = self._preemptor.cluster.meter
        meter.work += 1
        if member not in self._shares:
            meter.work += 2 + sum(map(len, member.flavors_of.values()))
            self._shares[member] = share(member) if member in self._ours or borrows(member) else None
        if member.parent and self._shares[member] is not None:
            picks.setdefault(member.parent, []).append((member, pick))

    def _best(self, children: list[tuple[Member, Queue]], firsts: dict[Queue, Grant]) -> Queue:
        highest = max(self._shares[child] or NO_SHARE for child, _ in children)
        tied = ((child, pick) for child, pick in children if self._shares[child] == highest)
        return min(tied, key=lambda each: (each[0] is each[1], _victim_order(self._preemptor, firsts[each[1]])))[1]
