"""Which flavors a workload could take, best first."""

from collections.abc import Iterator
from itertools import islice, product
from math import inf
from operator import itemgetter
from typing import NamedTuple

from ..events.amounts import MILLI, PODS, Amounts
from ..events.quotas import DEFAULT_FLAVOR
from ..projections.cluster import Cluster
from ..projections.quotas import Option, Queue, Slot
from ..projections.workloads import Shape, Workload
from .constraints import flavor_matches
from .preemption import Claim, find_victims
from .suppose import Lifted

COMBINATIONS_TRIED = 256

FIT, RECLAIM, PREEMPT, BLOCKED, NO = range(5)  # The grades of a resource in a flavor, from best to worst.


class Choice(NamedTuple):
    option: Option
    possible: bool = True  # No resource has the grade NO.
    level: int = 0  # The height of the cohort that it borrows from.
    short: tuple[Slot, ...] = ()


def request_of(queue: Queue, shape: Shape) -> Amounts:
    return shape.request | {PODS: len(shape.bundles) * MILLI} if PODS in queue.group_of else shape.request


def uncovered(queue: Queue, shape: Shape) -> list[str]:
    return [] if queue.spec["open"] else [resource for resource in shape.request if resource not in queue.group_of]


def options_by_group(cluster: Cluster, queue: Queue, shape: Shape) -> list[list[Option]]:
    """For each resource group that is asked something of, the flavors that match and could ever fit, in order."""
    if shape.options is None:
        shape.options = [
            [each for each in options if queue.could_fit(each.charge)]
            for options in matching_by_group(cluster, queue, shape)
        ]
    return shape.options


def matching_by_group(cluster: Cluster, queue: Queue, shape: Shape) -> list[list[Option]]:
    if uncovered(queue, shape):
        return [[]]
    request, book = request_of(queue, shape), cluster.quotas
    selector, tolerations = shape.needs.get("selector", {}), shape.needs.get("tolerations", [])
    asked: dict[int, list[str]] = {}
    for resource in request:
        asked.setdefault(id(queue.group_of.get(resource)), []).append(resource)
    groups = []
    for resources in asked.values():
        if group := queue.group_of.get(resources[0]):
            names = [name for name in group["flavors"] if flavor_matches(book.flavor(name), selector, tolerations)]
            groups.append(
                [Option(dict.fromkeys(resources, name), {(name, r): request[r] for r in resources}) for name in names]
            )
        else:
            groups.append([Option(dict.fromkeys(resources, DEFAULT_FLAVOR), {})])
    return groups


def combinations(groups: list[list[Option]]) -> Iterator[Option]:
    for parts in islice(product(*groups), COMBINATIONS_TRIED):
        yield Option(
            {resource: name for part in parts for resource, name in part.flavors.items()},
            {slot: amount for part in parts for slot, amount in part.charge.items()},
        )


def choices(cluster: Cluster, queue: Queue, workload: Workload) -> Iterator[Choice]:
    """The first is the choice by quota alone. The rest matter when no node has room in that one's flavors."""
    groups = options_by_group(cluster, queue, workload.shape)
    if len(groups) == 1:
        return _ranked(cluster, queue, workload, groups[0])
    if not groups:
        return iter([Choice(Option({}, {}))])

    def combined(options: list[Option], *rest: list[Option]) -> Iterator[Choice]:
        for head in _ranked(cluster, queue, workload, options):
            for tail in combined(*rest) if rest else [Choice(Option({}, {}))]:
                option = Option(head.option.flavors | tail.option.flavors, head.option.charge | tail.option.charge)
                possible = head.possible and tail.possible
                yield Choice(option, possible, max(head.level, tail.level), head.short + tail.short)

    return islice(combined(*groups), COMBINATIONS_TRIED) if all(groups) else iter(())


def _ranked(cluster: Cluster, queue: Queue, workload: Workload, options: list[Option]) -> Iterator[Choice]:
    """First the flavors at which the search may stop, in order, and then the others from best to worst."""
    spec, passed = queue.spec, []
    for option in options:
        worst, highest = _badness(queue, FIT, 0), 0
        short: tuple[Slot, ...] = ()
        for slot, amount in option.charge.items():
            grade, level = _grade(cluster, queue, workload, slot, amount)
            worst, highest = max(worst, _badness(queue, grade, level)), max(highest, level)
            short += (slot,) if grade != FIT else ()
        _, grade, level = worst
        choice = Choice(option, grade != NO, highest, short)
        good = grade == FIT or (grade <= PREEMPT and spec["when_can_preempt"] == "MayStopSearch")
        if good and (level == 0 or spec["when_can_borrow"] == "MayStopSearch"):
            yield choice
        else:
            passed.append((worst, choice))
    for _, choice in sorted(passed, key=itemgetter(0)):
        yield choice


def _badness(queue: Queue, grade: int, level: int) -> tuple[float, int, int]:
    """By grade and then level, or by level first if the queue would rather preempt than borrow."""
    if not queue.spec["preemption_over_borrowing"]:
        return 0, grade, level
    return level if grade <= PREEMPT else inf, grade, level


def _grade(cluster: Cluster, queue: Queue, workload: Workload, slot: Slot, amount: int) -> tuple[int, int]:
    """The grade and level of one resource."""
    lender, spec = queue.lender(slot, amount), queue.spec
    if amount <= queue.free(slot):
        return FIT, lender.height
    preempts_to_borrow = spec["borrow_within_cohort"] or (cluster.quotas.fair_sharing and spec["reclaim"] != "Never")
    if not (amount <= queue.quota.get(slot, 0) or lender.parent or preempts_to_borrow):
        return NO, lender.height
    victims = find_victims(cluster, Claim(workload, queue, {slot: amount}, (slot,), (slot,)))
    if not victims:
        return BLOCKED, lender.height
    with Lifted(victims):
        own = any(victim.queue is queue for victim in victims)
        return PREEMPT if own else RECLAIM, queue.lender(slot, amount).height
