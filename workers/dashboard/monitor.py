"""Keeping in touch with what the dashboard looks at, and saying what is wrong with it."""

import threading
import time
from collections.abc import Callable
from typing import TypedDict, TypeVar

import redis

from ...events.errors import CohortqError, Unreachable
from ...events.transport.connection import Link
from ...events.transport.retry import explained
from ...events.transport.urls import redacted
from ..access.status import Status, status_of
from .source import ExportSource, LiveSource, Source

T = TypeVar("T")

LOOK_S = 2.0  # A cluster whose status takes longer than this to read is reported as silent.
STUCK_S = 2.5  # Views that are behind the log, and haven't moved for this long, are reported as out of date.
_STUCK = "The projector's views are behind the log, and don't move. If that lasts, see its log, or restart it."


class Health(TypedDict):
    problems: list[str]  # As `cohortq status` has them.
    is_stale: bool  # Whether the pages may be out of date, as something that keeps them so has stopped.
    reading: int | None  # While an export is being read, how many events that has reached.


class Monitor:
    """Holds the source. `find` looks the cluster up again, as a local one has a new URL after `up --listen`."""

    def __init__(self, source: Source, find: Callable[[], Link]) -> None:
        self.source, self._find = source, find
        self._health = Health(problems=[], is_stale=False, reading=None)
        self._looking: threading.Thread | None = None
        self._behind: tuple[int, float] | None = None  # Where the views stand behind the log, and since when.
        self._lock = threading.Lock()

    def use(self, read: Callable[[Source], T]) -> T:
        """Read from the source, or if that is out of reach, from where the cluster is now."""
        source = self.source
        try:
            return read(source)
        except (Unreachable, redis.RedisError) as error:
            if source.link and (link := self._find()).url != source.link.url:
                self.source = LiveSource(link)
                return self.use(read)
            raise explained(error, source.link) from None

    def health(self) -> Health:
        """What is wrong now. A thread looks, as a server that is paused or cut off holds a read up for far longer."""
        with self._lock:
            if not (self._looking and self._looking.is_alive()):
                self._looking = threading.Thread(target=self._look, daemon=True)
                self._looking.start()
            looking = self._looking
        looking.join(LOOK_S)
        if looking.is_alive() and (link := self.source.link):
            return _stopped_by(f"Redis at {redacted(link.url)} doesn't answer. Check that it runs, and can be reached.")
        return self._health

    def _look(self) -> None:
        try:
            self._health = self.use(self._health_of)
        except CohortqError as error:
            self._health = _stopped_by(str(error))

    def _health_of(self, source: Source) -> Health:
        if not source.link:
            is_reading = isinstance(source, ExportSource) and source.reading.is_alive()
            seq = source.latest().seq
            return Health(problems=[], is_stale=False, reading=seq if is_reading else None)
        status = status_of(source.link)
        stuck = [_STUCK] if self._are_views_stuck(status) and status.projectors else []
        is_stale = bool(stuck) or not (status.is_scheduling and status.projectors)
        return Health(problems=stuck + status.problems, is_stale=is_stale, reading=None)

    def _are_views_stuck(self, status: Status) -> bool:
        """One look, as `cohortq status` takes, can't tell a paused projector from one that is a moment behind."""
        position, now = status.seq - status.projector_lag, time.monotonic()
        if not status.projector_lag:
            self._behind = None
        elif not self._behind or self._behind[0] != position:
            self._behind = position, now
        return self._behind is not None and now - self._behind[1] >= STUCK_S


def _stopped_by(problem: str) -> Health:
    return Health(problems=[problem], is_stale=True, reading=None)
