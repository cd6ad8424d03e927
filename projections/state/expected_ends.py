"""Running grants in the order in which they are expected to end."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import Generic, Protocol, TypeVar

from ...events.ids import GrantId
from .keyed_heap import KeyedHeap
from .run_times import Outlook

EndKey = tuple[float, GrantId]


class _Running(Protocol):
    id: GrantId

    def outlook(self, now: float) -> Outlook: ...


G = TypeVar("G", bound=_Running)


class ExpectedEnds(Generic[G]):
    """An index that is made when it is first read, so a fold that decides nothing never pays for it.

    The times that it is asked about must not go back.
    """

    def __init__(self, grants: Iterable[G], now: float) -> None:
        self._by_end: KeyedHeap[EndKey, G] = KeyedHeap()
        self._by_revision: KeyedHeap[EndKey, G] = KeyedHeap()  # Those that aren't expected to run until their limit.
        self._outlooks: dict[GrantId, Outlook] = {}
        for grant in grants:
            self.put(grant, now)

    def put(self, grant: G, now: float) -> None:
        """Enter a grant, or move it."""
        if (outlook := grant.outlook(now)) != self._outlooks.get(grant.id):
            self.drop(grant)
            self._outlooks[grant.id] = outlook
            self._by_end.put((outlook.end, grant.id), grant)
            if outlook.revised_at < inf:
                self._by_revision.put((outlook.revised_at, grant.id), grant)

    def drop(self, grant: G) -> None:
        if outlook := self._outlooks.pop(grant.id, None):
            self._by_end.drop((outlook.end, grant.id))
            self._by_revision.drop((outlook.revised_at, grant.id))

    def in_order(self, now: float) -> Iterator[tuple[EndKey, G]]:
        self.next_revision(now)
        return self._by_end.in_order()

    def next_revision(self, now: float) -> tuple[float, G] | None:
        """When an expected end is next put off, and whose."""
        pending = self._by_revision
        while pending.members and pending.first_key()[0] <= now:
            self.put(pending.first(), now)
        return (pending.first_key()[0], pending.first()) if pending.members else None
