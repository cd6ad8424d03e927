"""A cycle's heads, and the order in which they get their turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from ...projections.state.quotas import Member
from ...projections.state.workloads import Queue, QueuePosition, Shape, Tree
from ..admission.assess import Blocked, Fits
from ..admission.fair_share import Share, is_over, share
from ..admission.hypothetical import charged


@dataclass(slots=True, eq=False)
class Head:
    queue: Queue
    shape: Shape
    queue_position: QueuePosition
    cause: int
    verdict: Fits | Blocked
    passing: bool = False  # In Backfill, it isn't the first that could fit.
    asleep: bool = False  # It can't fit, and only spends its queue's turn.

    def precedence(self) -> tuple[int, QueuePosition]:
        return self.verdict.choice.level if self.verdict.choice else 0, self.queue_position


# Each member's pick, and how it stands with it. Both hold until a head below that member has its turn.
_Standings = dict[Member, tuple[tuple[bool, Share, QueuePosition], Head]]


def in_order(heads: list[Head], fair_sharing: bool) -> Iterator[Head]:
    """Who borrows least goes first. With fair sharing, each next head is picked afresh, after the last one's turn."""
    if not fair_sharing:
        yield from sorted(heads, key=Head.precedence)
        return
    by_tree: dict[Tree, list[Head]] = {}
    for head in heads:
        by_tree.setdefault(head.queue.tree, []).append(head)
    standings: _Standings = {}
    picks = {tree: _fairest(tree.root, its_heads, standings) for tree, its_heads in by_tree.items()}
    while picks:
        tree = min(picks, key=lambda tree: picks[tree].precedence())
        yield (head := picks.pop(tree))
        by_tree[tree].remove(head)
        if isinstance(head.verdict, Fits) and head.verdict.victims:
            standings.clear()
        for member in head.queue.lineage():
            standings.pop(member, None)
        if by_tree[tree]:
            picks[tree] = _fairest(tree.root, by_tree[tree], standings)


def _fairest(member: Member, heads: list[Head], standings: _Standings) -> Head:
    """Each cohort picks among its children's picks."""
    if len(heads) == 1:
        return heads[0]
    by_child: dict[Member, list[Head]] = {}
    for head in heads:
        child: Member = head.queue
        while child.parent and child.parent is not member:
            child = child.parent
        by_child.setdefault(child, []).append(head)
    for child in by_child.keys() - standings.keys():
        pick = _fairest(child, by_child[child], standings)
        standings[child] = _standing(child, pick), pick
    return min(map(standings.__getitem__, by_child), key=itemgetter(0))[1]


def _standing(child: Member, pick: Head) -> tuple[bool, Share, QueuePosition]:
    request = pick.verdict.choice.option.charge if pick.verdict.choice else {}
    with charged(pick.queue, request):
        return is_over(child, request), share(child), pick.queue_position
