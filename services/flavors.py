"""Which flavors a workload could take, best first."""

from collections.abc import Iterator
from enum import IntEnum
from itertools import islice, product
from typing import NamedTuple

from ..events.amounts import MILLI, PODS, Amounts
from ..events.quotas import DEFAULT_FLAVOR
from ..projections.cluster import Cluster
from ..projections.quotas import Charge, Queue, Slot
from ..projections.workloads import Shape, Workload
from .constraints import flavor_matches
from .preemption import Claim, find_victims
from .suppose import Lifted

COMBINATIONS_TRIED = 256


class Grade(IntEnum):
    FIT = 0
    RECLAIM = 1
    PREEMPT = 2
    BLOCKED = 3
    NO = 4


class Option(NamedTuple):
    """A flavor for each resource."""

    flavors: dict[str, str]
    charge: Charge  # The part that quotas limit.


class Choice(NamedTuple):
    option: Option
    possible: bool = True  # No resource has the grade NO.
    level: int = 0  # The height of the cohort that it borrows from.
    short: tuple[Slot, ...] = ()


class _Graded(NamedTuple):
    grade: Grade
    level: int


def request_of(queue: Queue, shape: Shape) -> Amounts:
    return shape.request | {PODS: len(shape.bundles) * MILLI} if PODS in queue.group_of else shape.request


def uncovered(queue: Queue, shape: Shape) -> list[str]:
    return [] if queue.spec["open"] else [resource for resource in shape.request if resource not in queue.group_of]


def options_by_group(cluster: Cluster, queue: Queue, shape: Shape) -> list[list[Option]]:
    """For each resource group that is asked something of, the flavors that match and could ever fit, in order."""
    if uncovered(queue, shape):
        return [[]]
    return [
        [option for option in options if all(amount <= queue.most(slot) for slot, amount in option.charge.items())]
        for options in matching_by_group(cluster, queue, shape)
    ]


def matching_by_group(cluster: Cluster, queue: Queue, shape: Shape) -> list[list[Option]]:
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

    def combined(rest: list[list[Option]]) -> Iterator[Choice]:
        for head in _ranked(cluster, queue, workload, rest[0]):
            if len(rest) == 1:
                yield head
                continue
            for tail in combined(rest[1:]):
                option = Option(head.option.flavors | tail.option.flavors, head.option.charge | tail.option.charge)
                possible = head.possible and tail.possible
                yield Choice(option, possible, max(head.level, tail.level), head.short + tail.short)

    if not groups:
        return iter([Choice(Option({}, {}))])
    return islice(combined(groups), COMBINATIONS_TRIED) if all(groups) else iter(())


def _ranked(cluster: Cluster, queue: Queue, workload: Workload, options: list[Option]) -> Iterator[Choice]:
    """First the flavors at which the search may stop, in order, and then the others from best to worst."""
    spec, passed = queue.spec, []

    def badness(graded: _Graded) -> tuple[int, int, int]:
        if spec["preemption_over_borrowing"] and graded.grade <= Grade.PREEMPT:
            return 0, graded.level, graded.grade
        return 1, graded.grade, graded.level

    for option in options:
        grades = {slot: _grade(cluster, queue, workload, slot, amount) for slot, amount in option.charge.items()}
        worst = max(grades.values(), key=badness, default=_Graded(Grade.FIT, 0))
        level = max((graded.level for graded in grades.values()), default=0)
        short = tuple(slot for slot, graded in grades.items() if graded.grade != Grade.FIT)
        choice = Choice(option, worst.grade != Grade.NO, level, short)
        good = worst.grade == Grade.FIT or (
            worst.grade <= Grade.PREEMPT and spec["when_can_preempt"] == "MayStopSearch"
        )
        if good and (worst.level == 0 or spec["when_can_borrow"] == "MayStopSearch"):
            yield choice
        else:
            passed.append((badness(worst), choice))
    for _, choice in sorted(passed, key=lambda pair: pair[0]):
        yield choice


def _grade(cluster: Cluster, queue: Queue, workload: Workload, slot: Slot, amount: int) -> _Graded:
    lender, spec = queue.lender(slot, amount), queue.spec
    if amount <= queue.free(slot):
        return _Graded(Grade.FIT, lender.height)
    preempts_to_borrow = spec["borrow_within_cohort"] or (cluster.quotas.fair_sharing and spec["reclaim"] != "Never")
    if not (amount <= queue.quota.get(slot, 0) or lender.parent or preempts_to_borrow):
        return _Graded(Grade.NO, lender.height)
    victims = find_victims(cluster, Claim(workload, queue, {slot: amount}, (slot,), (slot,)))
    if not victims:
        return _Graded(Grade.BLOCKED, lender.height)
    with Lifted(victims):
        own = any(victim.queue is queue for victim in victims)
        return _Graded(Grade.PREEMPT if own else Grade.RECLAIM, queue.lender(slot, amount).height)
