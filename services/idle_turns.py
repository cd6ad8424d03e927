"""As in Kueue, a workload that can't fit spends its queue's turn in a cycle, which lets other queues go first.

Parking saves those tries. So where the BestEffortFIFO queues of a tree compete, the turns are taken without them.
"""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import islice, takewhile

from ..projections.quotas import Queue
from ..projections.workloads import Rank, Shape
from .assess import Blocked, Fits, assess
from .heads import Head
from .passes import Pass

IDLE_TURNS = 8  # Only so many of a queue's first workloads take one.


class IdleTurns:
    def __init__(self, step: Pass) -> None:
        self._step = step
        # Both hold until the next admission.
        self._admissions = 0
        self._sleepers: dict[tuple[Queue, Shape | None], list[tuple[Rank, Shape]]] = {}
        self._verdicts: dict[Shape, Fits | Blocked] = {}

    def heads(self, rivals: dict[Queue, Shape]) -> Iterator[Head]:
        """The sleeping workloads whose turn comes before that of these shapes."""
        step = self._step
        if len(rivals) < 2 or not step.agenda.tried_up_to:
            return
        if self._admissions != step.admissions:
            self._admissions, self._sleepers, self._verdicts = step.admissions, {}, {}
        for tree, count in Counter(queue.tree for queue in rivals).items():
            for queue in tree.queues if count > 1 else ():
                if queue in step.agenda.tried_up_to and (head := self._next(queue, rivals.get(queue))):
                    yield head

    def _next(self, queue: Queue, rival: Shape | None) -> Head | None:
        if queue.inactive or not (queue.hopeless.members or (queue.line.members and queue.line.first() is not rival)):
            return None
        if (queue, rival) not in self._sleepers:
            self._sleepers[queue, rival] = _ahead_of(rival, queue)
        step, sleepers = self._step, self._sleepers[queue, rival]
        for rank, shape in sleepers:
            if rank > step.agenda.tried_up_to[queue] and shape.rank:
                if shape not in self._verdicts:
                    self._verdicts[shape] = assess(step.cluster, queue, shape)
                verdict = self._verdicts[shape]
                return (
                    Head(queue, shape, rank, step.cause, verdict, asleep=True) if isinstance(verdict, Blocked) else None
                )
        if len(sleepers) == IDLE_TURNS:
            del step.agenda.tried_up_to[queue]
        return None


def _ahead_of(rival: Shape | None, queue: Queue) -> list[tuple[Rank, Shape]]:
    def turns(shape: Shape) -> Iterator[tuple[Rank, Shape]]:
        return (((-shape.priority, turn), shape) for turn, _ in shape.waiting.in_order())

    lined_up = merge(queue.line.in_order(), queue.hopeless.in_order())
    shapes = takewhile(lambda shape: shape is not rival, (shape for _, shape in lined_up))
    first = islice(merge(*map(turns, islice(shapes, IDLE_TURNS))), IDLE_TURNS)
    return [(rank, shape) for rank, shape in first if not (rival and rival.rank and rival.rank < rank)]
