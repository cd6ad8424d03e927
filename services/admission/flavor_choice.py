"""Which flavors a workload could take, best first."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import islice, tee
from math import inf
from operator import itemgetter

from ...projections.state.cluster import Cluster
from ...projections.state.quotas import FlavorOption, FlavorResource
from ...projections.state.workloads import Queue, Workload
from ..placement.flavors import COMBINATIONS_TRIED, options_by_group
from .hypothetical import Hypothesis
from .preemption import Preemptor, find_victims

# The grades of a resource in a flavor, from best to worst: it is free, can be taken back from a borrower, can be taken
# from the queue's own work, may be preempted for but has no victim now, or may not be preempted for.
FIT, RECLAIM, PREEMPT, BLOCKED, NO = range(5)
_BEST: tuple[float, int, int] = 0, FIT, 0  # The lowest `_badness`.


@dataclass(slots=True)
class Choice:
    """An option of flavors, and how it stands with the quotas now."""

    option: FlavorOption
    possible: bool = True  # No resource has the grade NO.
    level: int = 0  # The height of the cohort that it borrows from.
    short: tuple[FlavorResource, ...] = ()  # The quotas of which too little is free.

    @property
    def borrows(self) -> bool:
        """Work none of whose resources any quota lists counts as borrowing too."""
        return self.level > 0 or not self.option.charge


def choices(cluster: Cluster, queue: Queue, workload: Workload) -> Iterator[Choice]:
    """The flavors to try, best first. The first is Kueue's choice, and the rest serve if no node has room in it."""
    groups = options_by_group(cluster, queue, workload.shape)
    depth = 2 + queue.tree.root.height  # Each check of a quota walks up the tree.
    for options in groups:
        if options:
            cluster.meter.work += depth * len(options) * len(options[0].charge)
    if not groups:
        return iter([Choice(FlavorOption({}, {}))])
    first = _ranked(cluster, queue, workload, groups[0])
    if len(groups) == 1:
        return first
    # Each group is ranked once, and only as far as is needed. `tee` lets every combination walk it from its start.
    rest = [tee(_ranked(cluster, queue, workload, options), 1)[0] for options in groups[1:]]
    return islice(_combined(cluster, first, rest), COMBINATIONS_TRIED) if all(groups) else iter(())


def _combined(cluster: Cluster, first: Iterator[Choice], rest: list[Iterator[Choice]]) -> Iterator[Choice]:
    """Each choice for the first resource group, with each combination of choices for the other groups."""
    for head in first:
        tails = copy(rest[0])
        for tail in _combined(cluster, tails, rest[1:]) if len(rest) > 1 else tails:
            cluster.meter.work += 6
            option = FlavorOption(head.option.flavors | tail.option.flavors, head.option.charge | tail.option.charge)
            yield Choice(option, head.possible and tail.possible, max(head.level, tail.level), head.short + tail.short)


def _ranked(cluster: Cluster, queue: Queue, workload: Workload, options: list[FlavorOption]) -> Iterator[Choice]:
    """First the flavors at which the search may stop, in order, and then the others from best to worst."""
    spec, passed = queue.spec, []
    for option in options:
        worst, highest = _BEST, 0
        short: tuple[FlavorResource, ...] = ()
        for flavor_resource, amount in option.charge.items():
            grade, level = _grade(cluster, queue, workload, flavor_resource, amount)
            if (badness := _badness(queue, grade, level)) > worst:
                worst = badness
            if level > highest:
                highest = level
            if grade != FIT:
                short += (flavor_resource,)
        _, grade, level = worst
        choice = Choice(option, grade != NO, highest, short)
        good = grade == FIT or (grade <= PREEMPT and spec["when_can_preempt"] == "MayStopSearch")
        if good and (level == 0 or spec["when_can_borrow"] == "MayStopSearch"):
            yield choice
        else:
            passed.append((worst, choice))
    passed.sort(key=itemgetter(0))
    for _, choice in passed:
        yield choice


def _badness(queue: Queue, grade: int, level: int) -> tuple[float, int, int]:
    """A sort key: by grade and then level, or by level first if the queue would rather preempt than borrow."""
    if not queue.spec["preemption_over_borrowing"]:
        return 0, grade, level
    return level if grade <= PREEMPT else inf, grade, level


def _grade(
    cluster: Cluster, queue: Queue, workload: Workload, flavor_resource: FlavorResource, amount: int
) -> tuple[int, int]:
    """How a queue could get an amount of one resource, and the height of the cohort that it would borrow from."""
    lender, spec = queue.lender(flavor_resource, amount), queue.spec
    if amount <= queue.free(flavor_resource):
        return FIT, lender.height
    preempts_to_borrow = spec["borrow_within_cohort"] or (cluster.quotas.fair_sharing and spec["reclaim"] != "Never")
    if not (amount <= queue.quota.get(flavor_resource, 0) or lender.parent or preempts_to_borrow):
        return NO, lender.height
    victims = find_victims(
        Preemptor(cluster, workload, queue, {flavor_resource: amount}, (flavor_resource,), (flavor_resource,))
    )
    if not victims:
        return BLOCKED, lender.height
    with Hypothesis(cluster) as suppose:
        suppose.remove(victims)
        own = any(victim.queue is queue for victim in victims)
        return PREEMPT if own else RECLAIM, queue.lender(flavor_resource, amount).height
