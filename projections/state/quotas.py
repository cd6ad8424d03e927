"""Trees of cohorts and queues, and the arithmetic of their quotas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from operator import le
from typing import TYPE_CHECKING, NamedTuple

from ...events.log import Wake
from ...events.quota_specs import (
    DEFAULT_FLAVOR,
    DEFAULT_QUEUE,
    FlavorSpec,
    LocalQueueSpec,
    MemberSpec,
    QueueSpec,
    ResourceGroup,
    plain_queue,
)
from ...events.values.amounts import Amounts
from .keyed_heap import KeyedHeap
from .parked import ParkedShapes

if TYPE_CHECKING:
    from .workloads import Grant, QueuePosition, Shape, TaskId

FlavorResource = tuple[str, str]  # A flavor and a resource: what one quota is of.
Charge = dict[FlavorResource, int]

UNLIMITED = 1 << 100
PLAIN_FLAVOR: FlavorSpec = {"labels": {}, "taints": [], "tolerations": []}
_WAKES_BY_QUEUE: tuple[Wake, ...] = ("quota", "admission", "nodes")


class FlavorOption(NamedTuple):
    """A flavor for each resource."""

    flavors: dict[str, str]
    charge: Charge  # The part that quotas limit.


@dataclass(slots=True, eq=False, repr=False)
class Member:
    """A queue or a cohort. All but a queue's `used` is worked out again whenever a quota object changes."""

    name: str
    weight: int = 1000
    parent: Cohort | None = None
    height: int = 0
    tree: Tree = field(init=False)
    quota: Charge = field(default_factory=dict)  # Its own, and all that its children lend.
    kept: Charge = field(default_factory=dict)  # The part that it doesn't lend.
    ceiling: Charge = field(default_factory=dict)  # Its quota and its borrowing limit, where it has one.
    used: Charge = field(default_factory=dict)

    def charge(self, charge: Charge, sign: int = 1) -> None:
        for flavor_resource, amount in charge.items():
            member: Member | None = self
            change = sign * amount
            while member is not None and change:
                before = member.used.get(flavor_resource, 0)
                member.used[flavor_resource] = before + change
                if kept := member.kept.get(flavor_resource):
                    change = max(0, before + change - kept) - max(0, before - kept)
                member = member.parent

    def free(self, flavor_resource: FlavorResource) -> int:
        used = self.used.get(flavor_resource, 0)
        if self.parent is None:
            return self.quota.get(flavor_resource, 0) - used
        unlent = max(0, self.kept.get(flavor_resource, 0) - used)
        return min(self.ceiling.get(flavor_resource, UNLIMITED) - used, unlent + self.parent.free(flavor_resource))

    def fits(self, charge: Charge) -> bool:
        return all(map(le, charge.values(), map(self.free, charge)))

    def fits_own_quota(self, charge: Charge) -> bool:
        return all(
            self.used.get(flavor_resource, 0) + amount <= self.quota.get(flavor_resource, 0)
            for flavor_resource, amount in charge.items()
        )

    def most(self, flavor_resource: FlavorResource) -> int:
        """What would be free if nothing ran."""
        if self.parent is None:
            return self.quota.get(flavor_resource, 0)
        return min(
            self.ceiling.get(flavor_resource, UNLIMITED),
            self.kept.get(flavor_resource, 0) + self.parent.most(flavor_resource),
        )

    def could_fit(self, charge: Charge) -> bool:
        """Whether it would fit if nothing ran."""
        return all(amount <= self.most(flavor_resource) for flavor_resource, amount in charge.items())

    def is_over(self, flavor_resource: FlavorResource) -> bool:
        return self.used.get(flavor_resource, 0) > self.quota.get(flavor_resource, 0)

    def lender(self, flavor_resource: FlavorResource, amount: int) -> Member:
        """The first member on the way up that isn't over with this amount added, or else the root."""
        member = self
        while member.parent is not None:
            used = member.used.get(flavor_resource, 0)
            if used + amount <= member.quota.get(flavor_resource, 0):
                break
            amount -= max(0, member.kept.get(flavor_resource, 0) - used)
            member = member.parent
        return member

    def lineage(self) -> Iterator[Member]:
        """Itself, and each cohort above it."""
        member: Member | None = self
        while member is not None:
            yield member
            member = member.parent


@dataclass(slots=True, eq=False, repr=False)
class Cohort(Member):
    children: list[Member] = field(default_factory=list)


@dataclass(slots=True, eq=False, repr=False)
class Queue(Member):
    spec: QueueSpec = field(default_factory=plain_queue)
    deleted: bool = False  # It goes when its last grant ends.
    inactive: str = ""  # Why it admits nothing.
    group_of: dict[str, ResourceGroup] = field(default_factory=dict)  # By resource, for those that are limited.
    line: KeyedHeap[QueuePosition, Shape] = field(
        default_factory=KeyedHeap
    )  # Its waiting work, each shape at its first workload's rank.
    infeasible: KeyedHeap[QueuePosition, Shape] = field(
        default_factory=KeyedHeap
    )  # What could never fit steps aside, but in StrictFIFO.
    parked: dict[Wake, ParkedShapes] = field(default_factory=lambda: {wake: ParkedShapes() for wake in _WAKES_BY_QUEUE})
    reserver: Shape | None = None
    grants: dict[int, Grant] = field(default_factory=dict)  # All but the stopped.
    exiting: int = 0  # The stopped.
    by_priority: dict[int, dict[int, Grant]] | None = None  # An index of `grants`, kept once preemption has read it.

    def add_grant(self, grant: Grant) -> None:
        self.grants[grant.id] = grant
        if self.by_priority is not None:
            self.by_priority.setdefault(grant.shape.priority, {})[grant.id] = grant

    def remove_grant(self, grant: Grant) -> None:
        del self.grants[grant.id]
        if self.by_priority is not None:
            del (peers := self.by_priority[grant.shape.priority])[grant.id]
            if not peers:
                del self.by_priority[grant.shape.priority]

    def in_victim_order(self) -> Iterator[Grant]:
        """Its grants by rising priority, and then the newest first."""
        if self.by_priority is None:
            self.by_priority = {}
            for grant in self.grants.values():
                self.add_grant(grant)
        for _, peers in sorted(self.by_priority.items()):
            yield from reversed(peers.values())

    def has_some(self, resource: str) -> bool:
        """Whether any of it is free, in any flavor."""
        group = self.group_of.get(resource)
        return group is None or any(self.free((flavor, resource)) > 0 for flavor in group["flavors"])

    def is_entitled_to(self, request: Amounts) -> bool:
        """Whether this is within its own quota: now, or once its own work has ended, which frees less than this."""
        fits_now, exceeds_use = True, False
        for resource, amount in request.items():
            if group := self.group_of.get(resource):
                flavor_resources = [(flavor, resource) for flavor in group["flavors"]]
                uses = [
                    (self.used.get(flavor_resource, 0), self.quota.get(flavor_resource, 0))
                    for flavor_resource in flavor_resources
                ]
                if all(amount > quota for _, quota in uses):
                    return False
                fits_now &= any(used + amount <= quota for used, quota in uses)
                exceeds_use |= any(used < amount for used, _ in uses)
        return fits_now or exceeds_use

    def limited(self, charge: Charge) -> Charge:
        """The part of a charge that some quota limits."""
        return {
            flavor_resource: amount for flavor_resource, amount in charge.items() if flavor_resource[1] in self.group_of
        }

    @property
    def preempts(self) -> bool:
        return self.spec["within_queue"] != "Never" or self.spec["reclaim"] != "Never"


@dataclass(slots=True, eq=False, repr=False)
class Tree:
    """Queues that can borrow from each other, or a lone queue."""

    root: Member
    queues: list[Queue] = field(default_factory=list)
    strict_queues: list[Queue] = field(default_factory=list)
    flavors_of: dict[str, list[str]] = field(default_factory=dict)  # By resource, all that any member lists.
    shielded_tasks: set[TaskId] = field(
        default_factory=set
    )  # Preempted since the last outside event, so safe until the next.


class QuotaBook:
    """The quota objects as applied, and the trees that they make."""

    def __init__(self) -> None:
        self.flavors: dict[str, FlavorSpec] = {}
        self.cohort_specs: dict[str, MemberSpec] = {}
        self.local_queues: dict[str, LocalQueueSpec] = {}
        self.priority_classes: dict[str, int] = {}
        self.fair_sharing = False
        self.declared: set[str] = set()  # The queues that were applied, and not deleted since.
        self.queues = {DEFAULT_QUEUE: Queue(DEFAULT_QUEUE)}
        self.cohorts: dict[str, Cohort] = {}
        self.trees: list[Tree] = []
        self.rebuild()

    def flavor(self, name: str) -> FlavorSpec:
        return self.flavors.get(name, PLAIN_FLAVOR)

    def queue_behind(self, name: str) -> Queue | None:
        """The queue that a workload's `queue` leads to. A LocalQueue's name comes first."""
        local = self.local_queues.get(name)
        return self.queues.get(local["queue"] if local else name)

    def rebuild(self) -> None:
        self.queues = dict(sorted(self.queues.items()))
        specs: dict[Member, MemberSpec] = {queue: queue.spec for queue in self.queues.values()}
        named = {parent for spec in (*specs.values(), *self.cohort_specs.values()) if (parent := spec["parent"])}
        self.cohorts = {name: Cohort(name) for name in sorted(named | self.cohort_specs.keys())}
        for name, cohort in self.cohorts.items():
            specs[cohort] = self.cohort_specs.get(name, {"parent": None, "quotas": [], "weight": 1000})
        for member, spec in specs.items():
            member.weight, member.parent = spec["weight"], self.cohorts.get(spec["parent"] or "")
            if member.parent:
                member.parent.children.append(member)
        self.trees = [Tree(member) for member in specs if member.parent is None]
        for tree in self.trees:
            _sum_up(tree.root, tree, specs)
            for queue in tree.queues:
                self._prepare(queue)

    def _prepare(self, queue: Queue) -> None:
        spec, queue.by_priority = queue.spec, None  # A priority class may have changed.
        queue.group_of = {resource: group for group in spec["groups"] for resource in group["resources"]}
        if spec["open"]:
            borrowed: dict[tuple[str, ...], ResourceGroup] = {}
            for resource, flavors in queue.tree.flavors_of.items():
                if resource not in queue.group_of:
                    usable = [name for name in flavors if name in self.flavors or name == DEFAULT_FLAVOR]
                    group = borrowed.setdefault(tuple(usable), {"resources": [], "flavors": usable})
                    group["resources"].append(resource)
                    queue.group_of[resource] = group
        missing = missing_flavors(spec, self.flavors)
        if queue.deleted:
            queue.inactive = "is being deleted"
        elif spec["stop"] != "None":
            queue.inactive = f"has the stop policy {spec['stop']}"
        else:
            queue.inactive = f"names the missing flavor {missing[0]}" if missing else ""
        if spec["strategy"] == "StrictFIFO":
            queue.tree.strict_queues.append(queue)


def missing_flavors(spec: QueueSpec, known: Container[str]) -> list[str]:
    """Those without which a queue admits nothing. The short form's needs no declaring."""
    named = dict.fromkeys(name for group in spec["groups"] for name in group["flavors"])
    return [] if spec["open"] else [name for name in named if name not in known]


def _sum_up(member: Member, tree: Tree, specs: dict[Member, MemberSpec]) -> None:
    """Work out a member's quota and use from its children's."""
    member.tree = tree
    entries = {(entry["flavor"], entry["resource"]): entry for entry in specs[member]["quotas"]}
    quota = Counter({flavor_resource: entry["nominal"] for flavor_resource, entry in entries.items()})
    for flavor, resource in entries:
        if flavor not in tree.flavors_of.setdefault(resource, []):
            tree.flavors_of[resource].append(flavor)
    if isinstance(member, Queue):
        tree.queues.append(member)
    elif isinstance(member, Cohort):
        for child in member.children:
            _sum_up(child, tree, specs)
            member.height = max(member.height, child.height + 1)
            quota.update(
                {
                    flavor_resource: amount - child.kept.get(flavor_resource, 0)
                    for flavor_resource, amount in child.quota.items()
                }
            )
            for flavor_resource, amount in child.used.items():
                member.used[flavor_resource] = member.used.get(flavor_resource, 0) + max(
                    0, amount - child.kept.get(flavor_resource, 0)
                )
    member.quota = dict(quota)
    member.kept = {
        flavor_resource: max(0, quota[flavor_resource] - entry["lend"])
        for flavor_resource, entry in entries.items()
        if "lend" in entry
    }
    member.ceiling = {
        flavor_resource: quota[flavor_resource] + entry["borrow"]
        for flavor_resource, entry in entries.items()
        if "borrow" in entry
    }
