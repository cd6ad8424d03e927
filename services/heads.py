"""A cycle's heads, and the order in which they get their turn."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..projections.quotas import Member, Queue, Tree
from ..projections.workloads import Rank, Shape
from .assess import Blocked, Fits
from .shares import Share, is_over, share
from .suppose import charged


@dataclass(slots=True, eq=False)
class Head:
    queue: Queue
    shape: Shape
    rank: Rank
    cause: int
    verdict: Fits | Blocked
    passing: bool = False  # In Backfill, it isn't the first that could fit.
    asleep: bool = False  # It can't fit, and only spends its queue's turn.

    def precedence(self) -> tuple[int, Rank]:
        return self.verdict.choice.level if self.verdict.choice else 0, self.rank


def in_order(heads: list[Head], fair_sharing: bool) -> Iterator[Head]:
    """Who borrows least goes first. With fair sharing, each next head is picked afresh, after the last one's turn."""
    if not fair_sharing:
        yield from sorted(heads, key=Head.precedence)
        return
    by_tree: dict[Tree, list[Head]] = {}
    for head in heads:
        by_tree.setdefault(head.queue.tree, []).append(head)
    picks = {tree: _fairest(tree.root, its_heads) for tree, its_heads in by_tree.items()}
    while picks:
        tree = min(picks, key=lambda tree: picks[tree].precedence())
        yield picks[tree]
        by_tree[tree].remove(picks.pop(tree))
        if by_tree[tree]:
            picks[tree] = _fairest(tree.root, by_tree[tree])


def _fairest(member: Member, heads: list[Head]) -> Head:
    """Each cohort picks among its children's picks."""
    if len(heads) == 1:
        return heads[0]
    by_child: dict[Member, list[Head]] = {}
    for head in heads:
        by_child.setdefault(next(each for each in head.queue.lineage() if each.parent is member), []).append(head)
    picks = {child: _fairest(child, its_heads) for child, its_heads in by_child.items()}
    return picks[min(picks, key=lambda child: _standing(child, picks[child]))]


def _standing(child: Member, pick: Head) -> tuple[bool, Share, Rank]:
    request = pick.verdict.choice.option.charge if pick.verdict.choice else {}
    with charged(pick.queue, request):
        return is_over(child, request), share(child), pick.rank
