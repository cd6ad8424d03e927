"""A cycle's heads, and the order in which they get their turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from ...projections.state.cluster import Cluster
from ...projections.state.quotas import Member
from ...projections.state.turn_order import QueuePosition
from ...projections.state.workloads import Queue, Shape, Tree
from ..admission.assess import Blocked, Fits
from ..admission.fair_share import Share, is_over, share
from ..admission.hypothetical import Hypothesis


@dataclass(slots=True, eq=False)
class Head:
    """The shape that a queue puts forward in a cycle."""

    queue: Queue
    shape: Shape
    queue_position: QueuePosition
    cause: int
    assessment: Fits | Blocked
    passing: bool = False  # In Backfill, it would pass the queue's first shape, which is blocked.
    asleep: bool = False  # It can't fit, and only spends its queue's turn. See `skipped_turns.py`.
    _assessed_at: QueuePosition | None = field(init=False)

    def __post_init__(self) -> None:
        self._assessed_at = self.shape.queue_position

    @property
    def is_outdated(self) -> bool:
        """Whether its shape has another first workload than when it was assessed."""
        return self.shape.queue_position != self._assessed_at and not self.asleep

    def precedence(self) -> tuple[int, QueuePosition]:
        choice = self.assessment.choice
        return choice.level or choice.borrows if choice else 0, self.queue_position


# For each queue or cohort, the head that it would send and that head's sort key. Both hold until a head below it has
# had its turn.
_Fairness = dict[Member, tuple[tuple[bool, Share, QueuePosition], Head]]


def in_order(cluster: Cluster, heads: list[Head]) -> Iterator[Head]:
    """The heads, those that borrow least first. With fair sharing, each is picked only after the last one's turn."""
    if not cluster.quotas.fair_sharing:
        yield from sorted(heads, key=Head.precedence)
        return
    by_tree: dict[Tree, list[Head]] = {}
    for head in heads:
        by_tree.setdefault(head.queue.tree, []).append(head)
    fairness: _Fairness = {}
    picks = {tree: _fairest(cluster, tree.root, its_heads, fairness) for tree, its_heads in by_tree.items()}
    while picks:
        tree = min(picks, key=lambda tree: picks[tree].precedence())
        yield (head := picks.pop(tree))
        by_tree[tree].remove(head)
        victims = head.assessment.victims if isinstance(head.assessment, Fits) else ()
        for queue in filter(None, {head.queue, *(victim.queue for victim in victims)}):
            for member in queue.lineage():
                fairness.pop(member, None)
        cluster.meter.work += len(picks) // 2
        if by_tree[tree]:
            picks[tree] = _fairest(cluster, tree.root, by_tree[tree], fairness)


def _fairest(cluster: Cluster, member: Member, heads: list[Head], fairness: _Fairness) -> Head:
    """The head below a member that goes first. Each cohort chooses among the choices of its children."""
    if len(heads) == 1:
        return heads[0]
    cluster.meter.work += len(heads) * (member.height + 2) // 8
    by_child: dict[Member, list[Head]] = {}
    for head in heads:
        child: Member = head.queue
        while child.parent and child.parent is not member:
            child = child.parent
        by_child.setdefault(child, []).append(head)
    for child in by_child.keys() - fairness.keys():
        pick = _fairest(cluster, child, by_child[child], fairness)
        fairness[child] = _fairness(cluster, child, pick), pick
    return min(map(fairness.__getitem__, by_child), key=itemgetter(0))[1]


def _fairness(cluster: Cluster, child: Member, pick: Head) -> tuple[bool, Share, QueuePosition]:
    """A sort key: with the head admitted, whether the child would borrow, then its share, then the head's age."""
    cluster.meter.work += 8 + 2 * pick.queue.tree.root.height
    request = pick.assessment.choice.option.charge if pick.assessment.choice else {}
    with Hypothesis(cluster) as suppose:
        suppose.charge(pick.queue, request)
        return is_over(child, request), share(child), pick.queue_position
