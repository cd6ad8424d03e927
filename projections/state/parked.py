"""Why a shape was set aside, and the sets in which such shapes wait to be woken."""

from collections import Counter
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from ...events.log import Reason, Wake

S = TypeVar("S")


class Parking(NamedTuple):
    """What the last try of a shape found. It is not tried again until something in `wakes` happens."""

    reason: Reason
    wakes: tuple[Wake, ...] = ()
    never: bool = False  # It wouldn't fit even if nothing ran.
    reserves: bool = False  # It holds its Backfill queue's reservation.

    def reserving(self, reserves: bool) -> "Parking":
        """The same, with or without its queue's reservation."""
        return Parking(self.reason, self.wakes, self.never, reserves)


class ParkedShapes(Generic[S]):
    """Shapes that wait for the same kind of change, with a count of the resources that they can't start without.

    If all of them need a GPU and none is free, the count says so at once, and none has to be looked at.
    """

    __slots__ = ("_needing", "shapes")

    def __init__(self) -> None:
        self.shapes: dict[S, None] = {}
        self._needing: Counter[str] = Counter()

    def add(self, shape: S, needed: Iterable[str]) -> None:
        self.shapes[shape] = None
        for resource in needed:
            self._needing[resource] += 1

    def remove(self, shape: S, needed: Iterable[str]) -> None:
        del self.shapes[shape]
        for resource in needed:
            self._needing[resource] -= 1

    def needed_by_all(self) -> list[str]:
        """The resources of which some must be free for any of these shapes to start."""
        return [resource for resource, count in self._needing.items() if count == len(self.shapes)]
