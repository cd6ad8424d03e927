"""Why a shape was set aside, and the sets in which such shapes wait to be woken."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar

from ...events.log import Reason, Wake

S = TypeVar("S")

USERS_TRIED = 16  # Of parked shapes that differ only in their user, how many one change looks at.


class Parking(NamedTuple):
    """What the last try of a shape found. It is not tried again until something in `wakes` happens."""

    reason: Reason
    wakes: tuple[Wake, ...] = ()
    never: bool = False  # It wouldn't fit even if nothing ran.
    reserves: bool = False  # It holds its Backfill queue's reservation.
    per_user: bool = False  # It would take its user past the queue's `per_user`.

    @property
    def is_held_back(self) -> bool:
        """Whether it fitted, and waits for work that goes first. Work behind a StrictFIFO head isn't even tried."""
        return self.reason == "order" and bool(self.wakes)

    def reserving(self, reserves: bool) -> "Parking":
        """The same, with or without its queue's reservation."""
        return Parking(self.reason, self.wakes, self.never, reserves, self.per_user)


class ParkedShapes(Generic[S]):
    """Shapes that wait for the same kind of change, with a count of the resources that they can't start without.

    If all of them need a GPU and none is free, the count says so at once, and none has to be looked at.
    """

    __slots__ = ("_needing", "alike", "shapes")

    def __init__(self) -> None:
        self.shapes: dict[S, bytes] = {}  # With the key of each in `alike`.
        self.alike: dict[bytes, dict[S, None]] = {}  # Those that differ only in their user, longest parked first.
        self._needing: Counter[str] = Counter()

    def add(self, shape: S, needed: Iterable[str], likeness: bytes) -> None:
        self.shapes[shape] = likeness
        self.alike.setdefault(likeness, {})[shape] = None
        for resource in needed:
            self._needing[resource] += 1

    def remove(self, shape: S, needed: Iterable[str]) -> None:
        likeness = self.shapes.pop(shape)
        del self.alike[likeness][shape]
        if not self.alike[likeness]:
            del self.alike[likeness]
        for resource in needed:
            self._needing[resource] -= 1

    def candidates(self) -> list[S]:
        """The shapes, but only the first few of those that differ only in their user."""
        if len(self.alike) == len(self.shapes):
            return list(self.shapes)
        return list(chain.from_iterable(islice(self.alike[key], USERS_TRIED) for key in sorted(self.alike)))

    def needed_by_all(self) -> list[str]:
        """The resources of which some must be free for any of these shapes to start."""
        return [resource for resource, count in self._needing.items() if count == len(self.shapes)]
