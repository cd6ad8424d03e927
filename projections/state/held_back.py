"""The shapes that fit, and wait only because other work goes first."""

from collections import Counter

from .keyed_heap import KeyedHeap
from .turn_order import overdue_at
from .workloads import Queue, Shape


class HeldBackShapes:
    """An index of their queues, and of when each will have waited long enough to go first."""

    def __init__(self) -> None:
        self.queues: Counter[Queue] = Counter()
        self._overdue: KeyedHeap[tuple[float, int], Shape] = KeyedHeap()
        self._keys: dict[Shape, tuple[float, int]] = {}

    def count(self, shape: Shape, queue: Queue, sign: int) -> None:
        self.queues[queue] += sign
        if not self.queues[queue]:
            del self.queues[queue]
        self._drop(shape)
        if sign > 0:
            self.refile(shape)

    def refile(self, shape: Shape) -> None:
        """Note that a shape's wait counts from another time."""
        self._drop(shape)
        if shape.waiting and shape.parking and shape.parking.is_held_back and shape.queue and shape.queue.takes_turns:
            key = self._keys[shape] = overdue_at(shape), shape.waiting.first().submitted
            self._overdue.put(key, shape)

    def next_overdue(self, after: float) -> float | None:
        """The times that it is asked about must not go back."""
        while self._overdue and self._overdue.first_key()[0] <= after:
            self._drop(self._overdue.first())
        return self._overdue.first_key()[0] if self._overdue else None

    def _drop(self, shape: Shape) -> None:
        if (key := self._keys.pop(shape, None)) and self._overdue.members.get(key) is shape:
            self._overdue.drop(key)
