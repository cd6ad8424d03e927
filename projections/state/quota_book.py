"""The quota objects as they were applied, and the trees of cohorts and queues that they make."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from ...events.quota_specs import (
    DEFAULT_FLAVOR,
    DEFAULT_QUEUE,
    FlavorSpec,
    LocalQueueSpec,
    MemberSpec,
    QueueSpec,
    ResourceGroup,
)
from .quotas import Cohort, Member
from .workloads import Queue, Tree

PLAIN_FLAVOR: FlavorSpec = {"labels": {}, "taints": [], "tolerations": []}


class QuotaBook:
    """The quota objects as applied, and the trees that they make."""

    def __init__(self) -> None:
        self.flavors: dict[str, FlavorSpec] = {}
        self.cohort_specs: dict[str, MemberSpec] = {}
        self.local_queues: dict[str, LocalQueueSpec] = {}
        self.priority_classes: dict[str, int] = {}
        self.global_defaults: set[str] = set()  # The priority classes that have `globalDefault`.
        self.fair_sharing = False
        self.admins: list[str] = []  # Users, and groups after an @.
        self.rq_user: str | None = None  # Who owns RQ's keys on a shared cluster.
        self.declared: set[str] = set()  # The queues that were applied, and not deleted since.
        self.queues = {DEFAULT_QUEUE: Queue(DEFAULT_QUEUE)}
        self.cohorts: dict[str, Cohort] = {}
        self.trees: dict[Member, Tree] = {}  # By root.
        self.rebuild()

    def flavor(self, name: str) -> FlavorSpec:
        return self.flavors.get(name, PLAIN_FLAVOR)

    def priority_of(self, priority: int | str) -> int:
        """The number that a priority, or a priority class that exists, stands for."""
        return priority if isinstance(priority, int) else self.priority_classes[priority]

    def default_priority(self) -> int | str:
        """The priority of work that names none: the lowest class with `globalDefault`, as in Kubernetes, or else 0."""
        if not self.global_defaults:
            return 0
        return min(self.global_defaults, key=lambda name: (self.priority_classes[name], name))

    def queue_behind(self, name: str) -> Queue | None:
        """The queue that a workload's `queue` leads to. A LocalQueue's name comes first."""
        local = self.local_queues.get(name)
        return self.queues.get(local["queue"] if local else name)

    def tree_of(self, member: Member) -> Tree:
        *_, root = member.lineage()
        return self.trees[root]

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
        self.trees = {member: Tree(member) for member in specs if member.parent is None}
        for tree in self.trees.values():
            tree.root.flavors_of = {}
            _sum_up(tree.root, tree, specs)
            for queue in tree.queues:
                self._prepare(queue)

    def _prepare(self, queue: Queue) -> None:
        spec, queue.by_priority = queue.spec, None  # A priority class may have changed.
        queue.turn_order = None
        queue.preempts = spec["within_queue"] != "Never" or spec["reclaim"] != "Never"
        queue.group_of = {resource: group for group in spec["groups"] for resource in group["resources"]}
        if spec["open"]:
            borrowed: dict[tuple[str, ...], ResourceGroup] = {}
            for resource, flavors in queue.flavors_of.items():
                if resource not in queue.group_of:
                    usable = [name for name in flavors if name in self.flavors or name == DEFAULT_FLAVOR]
                    group = borrowed.setdefault(tuple(usable), {"resources": [], "flavors": usable})
                    group["resources"].append(resource)
                    queue.group_of[resource] = group
        queue.unlisted = {}
        for grant in queue.grants.values():
            queue.add_grant(grant)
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
    member.flavors_of = tree.root.flavors_of
    entries = {(entry["flavor"], entry["resource"]): entry for entry in specs[member]["quotas"]}
    quota = Counter({flavor_resource: entry["nominal"] for flavor_resource, entry in entries.items()})
    for flavor, resource in entries:
        if flavor not in member.flavors_of.setdefault(resource, []):
            member.flavors_of[resource].append(flavor)
    if isinstance(member, Queue):
        member.tree = tree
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
