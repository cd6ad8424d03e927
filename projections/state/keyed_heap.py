"""A heap whose members can also leave from the middle."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

K = TypeVar("K", bound=int | tuple[float | str, ...])
V = TypeVar("V")


class KeyedHeap(Generic[K, V]):
    """Values under unique keys, lowest key first. A key that left stays in the heap until it reaches the top."""

    __slots__ = ("_heap", "members")

    def __init__(self) -> None:
        self.members: dict[K, V] = {}
        self._heap: list[K] = []

    def __len__(self) -> int:
        return len(self.members)

    def put(self, key: K, value: V) -> None:
        self.members[key] = value
        heappush(self._heap, key)

    def drop(self, key: K) -> None:
        members, heap = self.members, self._heap
        members.pop(key, None)
        if len(heap) > 4 * len(members) + 16:
            heap[:] = members
            heapify(heap)
        while heap and heap[0] not in members:
            heappop(heap)

    def first(self) -> V:
        return self.members[self._heap[0]]

    def first_key(self) -> K:
        return self._heap[0]

    def in_order(self) -> Iterator[tuple[K, V]]:
        """Walk from the front, at a cost that depends on how far. The heap must not change meanwhile."""
        heap, last = self._heap, None
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            key, slot = heappop(frontier)
            if key != last and key in self.members:
                yield key, self.members[key]
            last = key
            for child in range(2 * slot + 1, min(2 * slot + 3, len(heap))):
                heappush(frontier, (heap[child], child))
