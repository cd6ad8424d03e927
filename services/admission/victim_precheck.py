"""Quick tests of what preemption could free, which save trying the parked shapes that it can't help."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import takewhile
from math import inf

from ...events.values.amounts import Amounts
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.quotas import FlavorResource
from ...projections.state.workloads import Grant, Queue, Shape, Tree
from ..placement.constraints import Selector, unmatched_key
from .fair_share import borrows

_REACH_WORK = 30_000  # After this much, a shape with yet other victims is taken to be within reach.


class VictimPrecheck:
    """Remembers which queues borrow, and their lowest priorities, until the next event is logged."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._seq = cluster, 0
        self._borrowers: dict[Tree, list[Queue]] = {}
        self._least_to_preempt: dict[Queue, float] = {}

    def _forget_if_stale(self) -> None:
        if self._seq != self._cluster.seq:
            self._seq, self._borrowers, self._least_to_preempt = self._cluster.seq, {}, {}

    def any_possible(self, queue: Queue, priority: int) -> bool:
        """Whether anything runs that work of this queue and priority might preempt."""
        self._forget_if_stale()
        self._cluster.meter.work += 1
        if queue not in self._least_to_preempt:
            self._least_to_preempt[queue] = min(self._priorities_that_preempt(queue), default=inf)
        return priority >= self._least_to_preempt[queue]

    def _priorities_that_preempt(self, queue: Queue) -> Iterator[float]:
        """For each queue that it can take from, the lowest priority that has a victim there."""
        if (policy := queue.spec["within_queue"]) != "Never":
            yield _lowest_priority(queue) + (policy == "LowerPriority")
        for other in self._borrowers_in(queue.tree) if queue.spec["reclaim"] != "Never" else ():
            self._cluster.meter.work += 2
            if other is not queue and queue.spec["reclaim"] == "Any":
                yield -inf
                return
            if other is not queue:
                yield _lowest_priority(other) + 1

    def _borrowers_in(self, tree: Tree) -> list[Queue]:
        self._forget_if_stale()
        if tree not in self._borrowers:
            self._cluster.meter.work += len(tree.queues)
            self._borrowers[tree] = [queue for queue in tree.queues if queue.unlisted or borrows(queue)]
        return self._borrowers[tree]

    def within_reach(self, queue: Queue, shapes: Collection[Shape]) -> list[Shape]:
        """Those of a queue's shapes that ask for no more than would be free with all their possible victims gone."""
        spec, highest = queue.spec, max([shape.priority for shape in shapes])
        takes_equals = spec["within_queue"] == "LowerOrNewerEqualPriority"
        own = _below(queue, highest + takes_equals) if spec["within_queue"] != "Never" else []
        borrowers = self._borrowers_in(queue.tree) if spec["reclaim"] != "Never" else []
        takes_any = inf if spec["reclaim"] == "Any" else 0
        foreign = [grant for other in borrowers if other is not queue for grant in _below(other, highest + takes_any)]
        own.sort(key=_rank)
        foreign.sort(key=_rank)
        own_ranks, foreign_priorities = [*map(_rank, own)], [grant.shape.priority for grant in foreign]
        self._cluster.meter.work += 2 * (len(own) + len(foreign) + len(shapes))

        reaches: dict[tuple[int, int, str], _Reach] = {}  # By the numbers of own and foreign victims, and the selector.
        found, give_up_at = [], self._cluster.meter.work + _REACH_WORK
        for shape in shapes:
            selector = shape.requirements.get("selector")
            age = -shape.waiting.first().submitted if takes_equals else -inf
            owns = bisect_left(own_ranks, (shape.priority, age))
            others = bisect_left(foreign_priorities, shape.priority + takes_any)
            key = owns, others, str(selector) if selector else ""
            if key not in reaches and self._cluster.meter.work < give_up_at:
                reaches[key] = _Reach(self._cluster, queue, own[:owns] + foreign[:others], selector or {})
            if key not in reaches or reaches[key].covers(shape):
                found.append(shape)
        return found


class _Reach:
    """The most of each resource that a queue's work could have if some victims were gone. It may say too much."""

    def __init__(self, cluster: Cluster, queue: Queue, victims: list[Grant], selector: Selector) -> None:
        freed_quota: Counter[FlavorResource] = Counter()
        rooms: dict[Node, Counter[str]] = {}
        for node in cluster.nodes.by_name.values():
            if node.ready and unmatched_key(selector, node.labels) is None:
                rooms[node] = Counter(node.free)
        for victim in victims:
            freed_quota.update(victim.charge)
            for placement in victim.placements:
                if placement and placement.node in rooms:
                    rooms[placement.node].update(placement.bundle)
        cluster.meter.work += 4 * len(cluster.nodes.by_name) + sum(2 + 2 * len(each.placements) for each in victims)
        self._quota = {
            resource: max(
                (queue.free((each, resource)) + freed_quota[each, resource] for each in group["flavors"]), default=0
            )
            for resource, group in queue.group_of.items()
        }
        self._on_one_node: Amounts = {}
        self._on_all_nodes: Amounts = {}
        for room in rooms.values():
            for resource, amount in room.items():
                self._on_one_node[resource] = max(amount, self._on_one_node.get(resource, 0))
                self._on_all_nodes[resource] = max(amount, 0) + self._on_all_nodes.get(resource, 0)

    def covers(self, shape: Shape) -> bool:
        room = self._on_one_node if len(shape.bundles) == 1 else self._on_all_nodes
        for resource, amount in shape.request.items():
            if amount > self._quota.get(resource, amount) or (amount > room.get(resource, 0) and shape.on_nodes):
                return False
        return True


def _below(queue: Queue, priority: float) -> list[Grant]:
    return list(takewhile(lambda grant: grant.shape.priority < priority, queue.in_victim_order()))


def _rank(grant: Grant) -> tuple[int, float]:
    """A sort key, by which the grants that a workload may preempt in its own queue come before all others."""
    return grant.shape.priority, -int(grant.workload)


def _lowest_priority(queue: Queue) -> float:
    return next(queue.in_victim_order()).shape.priority if queue.grants else inf
