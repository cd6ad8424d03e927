"""A quick test of whether there can be any victim, which saves trying the parked shapes that have none."""

from math import inf

from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Queue, Tree
from .fair_share import borrows


class VictimPrecheck:
    """Remembers which queues of each tree borrow, until the next event is logged."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._seq = cluster, 0
        self._borrowers: dict[Tree, list[Queue]] = {}

    def any_possible(self, queue: Queue, priority: int) -> bool:
        if self._seq != self._cluster.seq:
            self._seq, self._borrowers = self._cluster.seq, {}
        if (policy := queue.spec["within_queue"]) != "Never":
            lowest = _lowest_priority(queue)
            if lowest < priority or (lowest == priority and policy == "LowerOrNewerEqualPriority"):
                return True
        if (reclaim := queue.spec["reclaim"]) == "Never":
            return False
        if queue.tree not in self._borrowers:
            self._borrowers[queue.tree] = list(filter(borrows, queue.tree.queues))
        others = (each for each in self._borrowers[queue.tree] if each is not queue)
        return any(reclaim == "Any" or _lowest_priority(other) < priority for other in others)


def _lowest_priority(queue: Queue) -> float:
    return next(queue.in_victim_order()).shape.priority if queue.grants else inf
