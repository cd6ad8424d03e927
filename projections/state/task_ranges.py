"""The task indexes that a workload still has to start, kept as ranges so that a large array is small."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, takewhile

from .task_sets import joined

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

    def count_before(self, index: int) -> int:
        """How many tasks start before one that is here."""
        earlier = list(takewhile(lambda span: index not in span, reversed(self)))
        return sum(map(len, earlier)) + self[-1 - len(earlier)].index(index)

    def among(self, indexes: Iterable[int]) -> Iterator[int]:
        """Those of the indexes that are here."""
        return chain.from_iterable(found for _, found in self._find(indexes))

    def _find(self, indexes: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
        """The position of each range that has some of the indexes, with those in rising order."""
        if rising := sorted(set(indexes)):
            lowest, highest = rising[0], rising[-1]
            for position in [at for at, span in enumerate(self) if span.start <= highest and lowest < span.stop]:
                span = self[position]
                near = rising[bisect_left(rising, span.start) : bisect_left(rising, span.stop)]
                if found := [index for index in near if index in span]:
                    yield position, found

    def put_in_front(self, indexes: Iterable[int]) -> None:
        for index in sorted(indexes, reverse=True):
            if self and self[-1].start == index + 1 and self[-1].step == 1:
                self[-1] = range(index, self[-1].stop)
            else:
                self.append(range(index, index + 1))

    def put_in_order(self, ranges: Iterable[range]) -> None:
        """Add tasks so that each starts after the lower indexes, and before the higher."""
        for new in ranges:
            at = bisect_left(self, -new.start, key=lambda span: -span.start)
            near = slice(max(at - 1, 0), at + 1)
            self[near] = reversed(joined([*self[at : at + 1], new, *self[near.start : at]]))

    def take(self, indexes: list[int]) -> int:
        """Remove those of the indexes that are here, and count them."""
        if self and len(self[-1]) == len(indexes) and indexes == [*self[-1]]:
            return len(self.pop())
        if self and indexes == [*self[-1][: len(indexes)]]:
            self[-1] = self[-1][len(indexes) :]
            return len(indexes)
        cuts = dict(self._find(indexes))
        if cuts:
            first, last = min(cuts), max(cuts)
            self[first : last + 1] = chain.from_iterable(
                reversed(_without(self[at], cuts[at])) if at in cuts else (self[at],) for at in range(first, last + 1)
            )
        return sum(map(len, cuts.values()))


def _without(span: range, rising: list[int]) -> list[range]:
    """The pieces that are left of a range when these of its indexes are cut out."""
    offsets = [-1, *map(span.index, rising), len(span)]
    return [span[before + 1 : after] for before, after in pairwise(offsets) if after > before + 1]
