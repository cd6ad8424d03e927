"""Whose turn it is in a Backfill queue.

Higher priority goes first. Then a job that is overdue: it has waited a day, and its user has nothing running in the
queue. Then the user with the least recent usage, then the one who holds least, and then the older job.
"""

from collections.abc import Callable, Mapping
from functools import cache
from math import log
from typing import Generic, NamedTuple, Protocol, TypeVar

from ...events.values.amounts import Amounts
from .keyed_heap import KeyedHeap
from .ledger import HALF_LIFE_HOURS, Ledger, LedgerEntry, TimeWeight, weight_at

OVERDUE_AFTER_S = 24 * 3600.0
_SHARE_BITS = 32

QueuePosition = tuple[int, int]  # Minus the priority, then the turn. Lower goes first.
# Minus the priority, 0 if it is overdue and else 1, and then what decides among those. Lower goes first.
TurnKey = tuple[float, ...]


class _InLine(Protocol):
    user: str
    overdue_turn: int
    queue_position: QueuePosition | None

    @property
    def waits_since(self) -> float: ...


S = TypeVar("S", bound=_InLine)


class RecentUsage(NamedTuple):
    """What a user has lately used of a queue, in the resource of which that is the largest share."""

    share: float = 0.0  # From 0 to 1, which is all of it for many weeks.
    resource: str | None = None
    amount_hours: float = 0.0  # The amount times the hours, with each hour's part halved for each week since.


def recent_usage(entry: LedgerEntry, at: float, size_of: Callable[[str], int]) -> RecentUsage:
    """`size_of` gives the most of a resource that the queue's work could have."""
    weight, found = weight_at(at), RecentUsage()
    for resource in entry.held:
        mean, size = entry.used(resource, weight) / weight.within_week, size_of(resource)
        if size and mean / size > found.share:
            found = RecentUsage(mean / size, resource, mean * HALF_LIFE_HOURS / log(2))
    return found


def overdue_at(shape: _InLine) -> float:
    return shape.waits_since + OVERDUE_AFTER_S


class TurnOrder(Generic[S]):
    """An index of a queue's line by user, which gives the first shape at a cost that doesn't grow with the users.

    The usage of a user who has work running rises with time, so a key in `_by_usage` may be too low, but is never too
    high. So only the first has to be brought up to date, until one stays first.
    """

    def __init__(
        self,
        line: Mapping[QueuePosition, S],
        ledger: Ledger,
        on_nodes: Amounts,
        size_of: Callable[[str, Amounts], int],
    ) -> None:
        self._ledger, self._on_nodes, self._week = ledger, on_nodes, weight_at(ledger.counted_at).week
        self._size_of = cache(lambda resource: size_of(resource, on_nodes))
        self._lines: dict[str, KeyedHeap[QueuePosition, S]] = {}
        self._by_usage: KeyedHeap[TurnKey, S] = KeyedHeap()  # Each user's first shape,
        self._idle: KeyedHeap[TurnKey, S] = KeyedHeap()  # and again if the user has nothing running.
        self._keys: dict[str, tuple[TurnKey, TurnKey | None]] = {}  # Each user's, in those two.
        self.changed: dict[str, None] = {}  # The users whose keys may be too high.
        for position, shape in line.items():
            self.enter(position, shape)

    def is_current(self, on_nodes: Amounts) -> bool:
        """Whether its keys still hold, given what the nodes have now."""
        return on_nodes is self._on_nodes and weight_at(self._ledger.counted_at).week == self._week

    def enter(self, position: QueuePosition, shape: S) -> None:
        if (line := self._lines.get(shape.user)) is None:
            line = self._lines[shape.user] = KeyedHeap()
        line.put(position, shape)
        self.changed[shape.user] = None

    def leave(self, position: QueuePosition, shape: S) -> None:
        self._lines[shape.user].drop(position)
        self.changed[shape.user] = None

    def first(self) -> S:
        weight = weight_at(self._ledger.counted_at)
        if self.changed:
            for user in self.changed:  # All leave before any enters, as a job's key can pass to another user's.
                self._drop(user)
            for user in self.changed:
                self._put(user, weight)
            self.changed.clear()
        while self._usage_key(first := self._by_usage.first(), weight) != self._by_usage.first_key():
            self._drop(first.user)
            self._put(first.user, weight)
        if self._idle.members:
            minus_priority, _, due, _ = self._idle.first_key()
            if due <= self._ledger.counted_at and minus_priority == self._by_usage.first_key()[0]:
                return self._idle.first()
        return first

    def key(self, shape: S) -> TurnKey:
        """Where a waiting shape stands among the first shapes of other users."""
        if (idle := self._idle_key(shape)) and idle[2] <= self._ledger.counted_at:
            return idle
        return self._usage_key(shape, weight_at(self._ledger.counted_at))

    def _drop(self, user: str) -> None:
        if keys := self._keys.pop(user, None):
            self._by_usage.drop(keys[0])
            if keys[1]:
                self._idle.drop(keys[1])

    def _put(self, user: str, weight: TimeWeight) -> None:
        if not self._lines.get(user):
            self._lines.pop(user, None)
            return
        shape = self._lines[user].first()
        by_usage, idle = self._keys[user] = self._usage_key(shape, weight), self._idle_key(shape)
        self._by_usage.put(by_usage, shape)
        if idle:
            self._idle.put(idle, shape)

    def _idle_key(self, shape: S) -> TurnKey | None:
        assert shape.queue_position
        entry = self._ledger.by_user.get(shape.user)
        if entry and entry.grants and shape.overdue_turn != shape.queue_position[1]:
            return None
        return shape.queue_position[0], 0, overdue_at(shape), shape.queue_position[1]

    def _usage_key(self, shape: S, weight: TimeWeight) -> TurnKey:
        assert shape.queue_position
        minus_priority, turn = shape.queue_position
        entry = self._ledger.by_user.get(shape.user) or LedgerEntry()
        used = holds = 0
        for resource, amount in entry.held.items():
            if size := self._size_of(resource):
                used = max(used, entry.used(resource, weight) // size)
                holds = max(holds, (amount << _SHARE_BITS) // size)
        return minus_priority, 1, used, holds, entry.grants, turn
