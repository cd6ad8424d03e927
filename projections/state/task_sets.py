"""Sets of an array's tasks, kept as ranges so that a large set is small."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Self

from ...events.log import Outcome
from ...events.values.arrays import Span

_START = attrgetter("start")


class TaskSet(list[range]):
    """Ranges in rising order, of which each ends before the next starts.

    A range leaves out no task of its array between its first and its last. So `within` and `cut` compare two sets by
    those bounds alone, whatever their steps. For that, the other set's array must have all the indexes of this one's.
    """

    __slots__ = ()

    @classmethod
    def of(cls, indexes: Iterable[int]) -> Self:
        runs, start, stop = [], 0, 0
        for index in sorted(indexes):
            if index > stop:
                runs.append(range(start, stop))
                start = index
            stop = index + 1
        return cls(filter(None, [*runs, range(start, stop)]))

    @classmethod
    def of_spans(cls, spans: Iterable[Span]) -> Self:
        return cls(range(*span) for span in spans)

    def spans(self) -> list[Span]:
        return [[each.start, each.stop, each.step] for each in self]

    @property
    def size(self) -> int:
        return sum(map(len, self))

    def indexes(self) -> Iterator[int]:
        return chain.from_iterable(self)

    def holds(self, index: int) -> bool:
        at = bisect_right(self, index, key=_START)
        return at > 0 and index in self[at - 1]

    def add(self, ranges: Iterable[range]) -> None:
        """Add tasks that it doesn't have yet."""
        for new in ranges:
            at = bisect_right(self, new.start, key=_START)
            near = slice(max(at - 1, 0), at + 1)
            self[near] = joined([*self[near.start : at], new, *self[at : at + 1]])

    def within(self, other: Iterable[range]) -> "TaskSet":
        """Those of its tasks that the other set has too."""
        parts = (_split(each, bounds)[1] for bounds in other for each in self[self._near(bounds)])
        return TaskSet(filter(None, parts))

    def cut(self, other: Iterable[range]) -> "TaskSet":
        """Remove those of its tasks that the other set has too, and return them."""
        removed = TaskSet()
        for bounds in other:
            near = self._near(bounds)
            parts = [_split(each, bounds) for each in self[near]]
            removed += (inside for _, inside, _ in parts if inside)
            self[near] = [kept for below, _, above in parts for kept in (below, above) if kept]
        return removed

    def first_missing_from(self, other: "TaskSet") -> int | None:
        """Its lowest index that the other set lacks. The two may be of any arrays."""
        for rest in self:
            for theirs in other[other._near(rest)]:
                below, inside, rest = _split(rest, theirs)
                if below:
                    return below[0]
                # If two neighbours of a range are in another range, so are all that follow, up to its end.
                if missing := [index for index in inside[:2] if index not in theirs]:
                    return missing[0]
            if rest:
                return rest[0]
        return None

    def _near(self, bounds: range) -> slice:
        """Where the ranges are that may have an index between the first and the last of `bounds`."""
        return slice(max(bisect_right(self, bounds[0], key=_START) - 1, 0), bisect_right(self, bounds[-1], key=_START))


def _split(tasks: range, bounds: range) -> tuple[range, range, range]:
    """The parts of a range below the first of `bounds`, from there up to the last, and above that."""
    first, last = bisect_left(tasks, bounds[0]), bisect_right(tasks, bounds[-1])
    return tasks[:first], tasks[first:last], tasks[last:]


def joined(ranges: Iterable[range]) -> list[range]:
    """The ranges in the same order, with each merged into the one before it if it follows on with no gap."""
    merged: list[range] = []
    for each in ranges:
        if merged and merged[-1].stop == each.start and merged[-1].step == each.step == 1:
            merged[-1] = range(merged[-1].start, each.stop)
        else:
            merged.append(each)
    return merged


@dataclass(slots=True, eq=False, repr=False)
class ArrayTasks:
    """An array's indexes, and which of its tasks didn't succeed. It outlasts the array, for later dependencies."""

    spans: list[Span]
    unsuccessful: dict[Outcome, TaskSet] = field(default_factory=dict)

    def note(self, outcome: Outcome, tasks: TaskSet) -> None:
        if tasks:
            self.unsuccessful.setdefault(outcome, TaskSet()).add(tasks)

    def outcome_of(self, index: int) -> Outcome:
        """That of a task which is known to have ended."""
        return next((outcome for outcome, tasks in self.unsuccessful.items() if tasks.holds(index)), "succeeded")
