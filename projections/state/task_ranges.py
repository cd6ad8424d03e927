"""The task indexes that a workload still has to start, kept as ranges so that a large array is small."""

from collections.abc import Iterable, Iterator
from itertools import chain

ONE_TASK = [range(1)]  # What a workload that is no array has to start.


class TaskRanges(list[range]):
    """A stack of ranges. The last one starts first."""

    __slots__ = ()

    def in_order(self) -> Iterator[int]:
        return chain.from_iterable(reversed(self))

    def first(self) -> int:
        return self[-1][0]

    def holds(self, index: int) -> bool:
        return any(index in span for span in reversed(self))

    def put_in_front(self, indexes: Iterable[int]) -> None:
        for index in sorted(indexes, reverse=True):
            if self and self[-1].start == index + 1 and self[-1].step == 1:
                self[-1] = range(index, self[-1].stop)
            else:
                self.append(range(index, index + 1))

    def take(self, indexes: list[int]) -> int:
        """Remove those of the indexes that are here, and count them."""
        if self and len(self[-1]) == len(indexes) and indexes == [*self[-1]]:
            return len(self.pop())
        if self and indexes == [*self[-1][: len(indexes)]]:
            self[-1] = self[-1][len(indexes) :]
            return len(indexes)
        taken = 0
        for index in indexes:
            slot = next((slot for slot in reversed(range(len(self))) if index in self[slot]), None)
            if slot is not None:
                self._cut(slot, self[slot].index(index), 1)
                taken += 1
        return taken

    def _cut(self, slot: int, offset: int, length: int) -> None:
        span = self[slot]
        self[slot : slot + 1] = filter(None, (span[offset + length :], span[:offset]))
