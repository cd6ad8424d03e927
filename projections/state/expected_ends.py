"""Running grants in the order in which they are expected to end."""

from collections.abc import Iterable, Iterator
from heapq import merge
from typing import Generic, Protocol, TypeVar

from ...events.ids import GrantId
from .keyed_heap import KeyedHeap

EndKey = tuple[float, GrantId]


class _Running(Protocol):
    id: GrantId
    ends_at: float | None

    def expected_end(self, now: float) -> float: ...


G = TypeVar("G", bound=_Running)


class ExpectedEnds(Generic[G]):
    """An index that is made when it is first read, so a fold that decides nothing never pays for it.

    The times that it is asked about must not go back.
    """

    def __init__(self, grants: Iterable[G], now: float) -> None:
        self._at_limit: KeyedHeap[EndKey, G] = KeyedHeap()
        self._estimated: KeyedHeap[EndKey, G] = KeyedHeap()  # These may run past their expected end.
        self._ends: dict[GrantId, float] = {}
        for grant in grants:
            self.put(grant, now)

    def put(self, grant: G, now: float) -> None:
        """Enter a grant, or move it."""
        self.drop(grant)
        end = self._ends[grant.id] = grant.expected_end(now)
        (self._at_limit if end == grant.ends_at else self._estimated).put((end, grant.id), grant)

    def drop(self, grant: G) -> None:
        if (before := self._ends.pop(grant.id, None)) is not None:
            key = before, grant.id
            (self._estimated if key in self._estimated.members else self._at_limit).drop(key)

    def in_order(self, now: float) -> Iterator[tuple[EndKey, G]]:
        self.first_estimated(now)
        return merge(self._at_limit.in_order(), self._estimated.in_order())

    def first_estimated(self, now: float) -> G | None:
        """Of the grants that may run past their expected end, the one that would do so first."""
        estimated = self._estimated
        while estimated.members and estimated.first_key()[0] <= now:
            self.put(estimated.first(), now)
        return estimated.first() if estimated.members else None
