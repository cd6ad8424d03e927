"""As in Kueue, a workload that can't fit spends its queue's turn in a cycle, which lets other queues go first.

We park such workloads and don't try them again, which would lose that effect. So where the BestEffortFIFO queues of a
tree compete, the first parked workloads of each still take a turn, in which nothing is logged.
"""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import islice, takewhile

from ...projections.state.turn_order import QueuePosition
from ...projections.state.workloads import Queue, Shape
from ..admission.assess import Blocked, Fits, assess
from ..passes.current import Pass
from .head_order import Head

SKIPPED_TURNS = 8  # Only so many of a queue's first workloads take one.


class SkippedTurns:
    def __init__(self, pass_: Pass) -> None:
        self._pass = pass_
        # Caches, which are valid until the next admission.
        self._admissions = 0
        self._sleepers: dict[tuple[Queue, Shape | None], list[tuple[QueuePosition, Shape]]] = {}
        self._verdicts: dict[Shape, Fits | Blocked] = {}

    def heads(self, rivals: dict[Queue, Shape]) -> Iterator[Head]:
        """The parked workloads that take their queue's turn in this cycle, as they are ahead of its awake shape."""
        pass_ = self._pass
        if len(rivals) < 2 or not pass_.agenda.tried_up_to:
            return
        if self._admissions != pass_.admissions:
            self._admissions, self._sleepers, self._verdicts = pass_.admissions, {}, {}
        for tree, count in Counter(queue.tree for queue in rivals).items():
            for queue in tree.queues if count > 1 else ():
                if queue in pass_.agenda.tried_up_to and (head := self._next(queue, rivals.get(queue))):
                    yield head

    def _next(self, queue: Queue, rival: Shape | None) -> Head | None:
        if queue.inactive or not (queue.infeasible.members or (queue.line.members and queue.line.first() is not rival)):
            return None
        if (queue, rival) not in self._sleepers:
            self._sleepers[queue, rival] = _ahead_of(rival, queue)
        pass_, sleepers = self._pass, self._sleepers[queue, rival]
        for queue_position, shape in sleepers:
            if queue_position > pass_.agenda.tried_up_to[queue] and shape.queue_position:
                if shape not in self._verdicts:
                    self._verdicts[shape] = assess(pass_.cluster, queue, shape)
                verdict = self._verdicts[shape]
                return (
                    Head(queue, shape, queue_position, pass_.last_fact, verdict, asleep=True)
                    if isinstance(verdict, Blocked)
                    else None
                )
        if len(sleepers) == SKIPPED_TURNS:
            del pass_.agenda.tried_up_to[queue]
        return None


def _ahead_of(rival: Shape | None, queue: Queue) -> list[tuple[QueuePosition, Shape]]:
    def turns(shape: Shape) -> Iterator[tuple[QueuePosition, Shape]]:
        return (((-shape.priority, turn), shape) for turn, _ in shape.waiting.in_order())

    lined_up = merge(queue.line.in_order(), queue.infeasible.in_order())
    shapes = takewhile(lambda shape: shape is not rival, (shape for _, shape in lined_up))
    first = islice(merge(*map(turns, islice(shapes, SKIPPED_TURNS))), SKIPPED_TURNS)
    return [
        (queue_position, shape)
        for queue_position, shape in first
        if not (rival and rival.queue_position and rival.queue_position < queue_position)
    ]
