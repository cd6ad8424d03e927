"""Maintenance windows: the times for which nodes are to be out of service."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from .deadlines import DeadlinePurpose

# Work that has no time limit, and may start again, is started until this long before a window.
UNTIMED_LEAD_S = 24 * 3600.0


class Window(NamedTuple):
    starts_at: float
    ends_at: float  # Infinite if it lasts until the node is uncordoned.
    reason: str

    @classmethod
    def of(cls, starts_at: float, ends_at: float | None, reason: str) -> "Window":
        """Make one from its stored form, in which no end is None."""
        return cls(starts_at, inf if ends_at is None else ends_at, reason)

    @property
    def end_if_any(self) -> float | None:
        return None if self.ends_at == inf else self.ends_at


def with_window(windows: Iterable[Window], new: Window) -> tuple[Window, ...]:
    """A node's windows and one more, earliest first. Those that overlap or touch become one, with the newest reason."""
    apart = []
    for old in windows:
        if old.ends_at < new.starts_at or new.ends_at < old.starts_at:
            apart.append(old)
        else:
            new = Window(min(old.starts_at, new.starts_at), max(old.ends_at, new.ends_at), new.reason or old.reason)
    return tuple(sorted([*apart, new]))


class Calendar:
    """An index of when each node's first window starts. It is also the subject of the deadline `last_start`."""

    seq = 0  # No event has this one.

    def __init__(self) -> None:
        self.starts: list[float] = []  # Sorted, with one entry for each node that has a window.
        self.deadlines: dict[DeadlinePurpose, float] | None = None

    def replace(self, before: tuple[Window, ...], after: tuple[Window, ...]) -> None:
        """Note that a node's windows have changed."""
        if before:
            del self.starts[bisect_left(self.starts, before[0].starts_at)]
        if after:
            insort(self.starts, after[0].starts_at)

    def nodes_due_before(self, time: float) -> int:
        """How many nodes have a window that starts before this time."""
        return bisect_left(self.starts, time)
