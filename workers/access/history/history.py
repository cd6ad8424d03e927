"""A cluster's past, wherever it is kept: its events from any point, and its state at any moment."""

import gc
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from typing import NamedTuple

from ....events.codec import Position, position_of
from ....events.errors import DamagedLog
from ....events.log import Event
from ....events.moments import LATEST, When
from ....projections.fold import apply
from ....projections.snapshot import Snapshot


class LogBatch(NamedTuple):
    """Checked lines, and the events that they hold."""

    lines: list[bytes]
    events: list[Event]


class History(AbstractContextManager["History"]):
    """A log with its snapshots. In a `with`, an untrusted one reports errors that its events may cause as damage."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """By default errors pass unchanged: only a scheduler writes a cluster's log, so its events are sound."""

    @abstractmethod
    def batches(self, after: int | Position = 0) -> Iterator[LogBatch]:
        """The log up to its present end. After a position that is every event, and after a `seq` those still kept."""

    @abstractmethod
    def origin_seq(self) -> int:
        """The last event that has expired, or 0."""

    @abstractmethod
    def snapshot_before(self, when: When) -> Snapshot:
        """The latest stored state that is no later than this."""

    @abstractmethod
    def holds(self, position: Position) -> bool:
        """Whether the log can be read on from here."""

    def log_id(self) -> str:
        """What tells this log from others: its first event's checksum. It is empty if that event isn't there."""
        first = None if self.origin_seq() else next(self.events(), None)
        return first["crc"] if first else ""

    def origin(self) -> Snapshot:
        """The earliest state that is kept: an empty cluster, unless the log's start has expired."""
        return self.snapshot_before(When(seq=self.origin_seq()))

    def damage(self, seq: int, what: str) -> DamagedLog:
        """The error for an event that is wrong, which says where to find it."""
        return DamagedLog(what)

    def misfit(self, event: Event, error: Exception) -> DamagedLog:
        """The error for an event that has a right checksum, and yet can't be folded."""
        return self.damage(event["seq"], f"Event {event['seq']} can't follow those before it: {error!r}.")

    def events(self, after: int | Position = 0) -> Iterator[Event]:
        return chain.from_iterable(batch.events for batch in self.batches(after))

    def events_until(self, when: When, after: int | Position = 0) -> Iterator[Event]:
        """The events up to a moment. A pass is one commit, so a sequence number stands for the end of its pass."""
        for _, events in self.batches(after):
            if events and not when.includes(events[-1]):
                yield from filter(when.includes, events)
                return
            yield from events

    def state_at(self, when: When = LATEST, folded_from: When | None = None) -> Snapshot:
        """The cluster as it was at a moment. With `folded_from`, no snapshot that is later than that is used."""
        with collector_paused():
            start = self.snapshot_before(folded_from or when)
            return self._fold(start, self.events_until(when, start.position))

    def lead_up(self, when: When, count: int) -> tuple[Snapshot, list[Event]]:
        """The last `count` events up to a moment, or all that are kept if they are fewer, and the state before them."""
        with collector_paused():
            state, recent = self._lead_up(self.snapshot_before(when), when, count)
            first_seq = max(self.origin_seq(), state.position.seq + len(recent) - count)
            if first_seq < state.position.seq:
                return self._lead_up(self.snapshot_before(When(seq=first_seq)), when, count)
            return state, recent

    def _lead_up(self, start: Snapshot, when: When, count: int) -> tuple[Snapshot, list[Event]]:
        events = self.events_until(when, start.position)
        recent = deque(islice(events, count))

        def pushed_out(event: Event) -> Event:
            recent.append(event)
            return recent.popleft()

        return self._fold(start, map(pushed_out, events)), list(recent)

    def _fold(self, state: Snapshot, events: Iterable[Event]) -> Snapshot:
        cluster, event = state.cluster, None
        for event in events:
            try:
                apply(cluster, event)
            except Exception as error:
                raise self.misfit(event, error) from error
        return Snapshot(cluster, position_of(event)) if event else state


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Building a state makes little garbage, yet would have it walked again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
