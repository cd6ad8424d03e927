"""The shapes that are awake in a pass, and which of them each queue's strategy tries next."""

from heapq import heappop, heappush, heapreplace
from itertools import count

from ..projections.quotas import Queue
from ..projections.workloads import Parking, Shape

BEHIND_THE_HEAD = Parking("order")  # In StrictFIFO. No event wakes it: it is tried on becoming the head.

_Key = tuple[float, ...]


class Agenda:
    def __init__(self, now: float) -> None:
        self.now = now
        self.awake: dict[Shape, int] = {}  # With the fact that woke each.
        self.queues: dict[Queue, int] = {}  # Those that may have a head to try.
        self.unsorted: dict[Shape, None] = {}  # Woken, and not yet filed under a queue, which may still change.
        self._heaps: dict[Queue, list[tuple[_Key, int, Shape]]] = {}
        self._pushes = count()

    def wake(self, shape: Shape, cause: int) -> None:
        if shape.waiting.members:
            self.awake.setdefault(shape, cause)
            self.unsorted[shape] = None

    def file(self, shape: Shape, queue: Queue) -> None:
        self.queues.setdefault(queue, self.awake[shape])
        heappush(self._heaps.setdefault(queue, []), (self._key(shape, queue), next(self._pushes), shape))

    def head(self, queue: Queue) -> Shape | None:
        """The shape to try next, or None if the queue rests."""
        strategy = queue.spec["strategy"]
        if strategy == "StrictFIFO":
            first = queue.line.first() if queue.line else None
            return first if first and (first in self.awake or first.parking == BEHIND_THE_HEAD) else None
        if strategy == "Backfill":
            first = self.first_that_could_fit(queue)
            if first and (first in self.awake or first is not queue.reserver):
                return first
        return self.next_awake(queue)

    def first_that_could_fit(self, queue: Queue) -> Shape | None:
        for _, shape in queue.line.in_order():
            if shape in self.awake or not (shape.parking and shape.parking.never):
                return shape
        return None

    def next_awake(self, queue: Queue) -> Shape | None:
        heap = self._heaps.get(queue)
        while heap:
            key, _, shape = heap[0]
            if shape not in self.awake or not shape.waiting.members:
                heappop(heap)
            elif key != (fresh := self._key(shape, queue)):
                heapreplace(heap, (fresh, next(self._pushes), shape))
            else:
                return shape
        return None

    def _key(self, shape: Shape, queue: Queue) -> _Key:
        """The queue's order. In Backfill, that of those who would pass: by wait over time limit, highest first."""
        assert shape.rank
        if queue.spec["strategy"] != "Backfill":
            return shape.rank
        time_s = shape.needs.get("time_s")
        urgency = (self.now - shape.waiting.first().since) / time_s if time_s else -1
        return shape.rank[0], -urgency, shape.rank[1]
