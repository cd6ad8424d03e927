"""The projector: it follows the log, stores the views, and has the log snapshotted, archived and trimmed."""

import gc
import logging
import time
from contextlib import suppress

import redis

from ...events.codec import Position
from ...events.errors import DamagedLog
from ...events.moments import When
from ...events.transport.connection import LONGEST_BLOCK_S, Link
from ...events.transport.retry import Retrier, is_full
from ...events.transport.streams import log_head
from ...projections.views.projection import Projection
from ...services.explain.explain import summary
from ..access import incidents
from ..access.history import HistoryCut, LiveHistory
from ..access.history.archive import ARCHIVE_FAULTS
from ..access.history.follower import LogFollower
from ..access.presence import Presence
from ..access.views import PROJECTOR, Views
from .answerer import Answerer
from .archiver import Archiver
from .deposits import Deposits
from .memory import ALL_BUT_FULL, RedisMemory
from .view_store import Diverged, ViewsTakenOver, ViewStore

EVENTS_IN_WRITE = 5000  # Bounds one write of the views, during which Redis serves no one else.
PAUSE_S = 0.02  # The least pause after a write, so that a burst of events is stored in few writes.
STALL_S = 5.0  # A standby takes over views that stay behind the log, unmoved, for this long.
YOUNG_OBJECTS = 100_000  # The garbage collector's threshold. At its default, collecting takes a third of the time.

logger = logging.getLogger(__name__)


def run_projector(link: Link, rebuild: bool = False) -> None:
    """Run for ever. The latest projector to start writes the views, and the others stand by."""
    gc.set_threshold(YOUNG_OBJECTS)
    standing_by = False
    doubts = Diverged, HistoryCut, redis.WatchError
    retrier = Retrier(link, "The projector starts again from what is stored.", also=doubts)
    with Presence(link, PROJECTOR), Archiver(link) as archiver, Deposits(link):
        while True:
            projector = None  # So that two states are never in memory at once.
            try:
                if standing_by:
                    _await_stall(link)
                projector = Projector(link, archiver, rebuild)
                rebuild = standing_by = False
                with projector.answerer:
                    while True:
                        projector.advance(LONGEST_BLOCK_S)
            except ViewsTakenOver:
                standing_by = True
                logger.warning("Another projector writes the views. This one stands by.")
            except (redis.RedisError, *doubts) as error:
                retrier.wait_out(error)
                if is_full(error):
                    _make_room(link, archiver)


class Projector:
    """Writes the views, from where they stand or from scratch. It is of no use after an error, so make a new one."""

    def __init__(self, link: Link, archiver: Archiver, rebuild: bool = False) -> None:
        self._link, self._archiver, self._store = link, archiver, ViewStore(link)
        self._log = LogFollower(link, Position())
        self.answerer = Answerer(link, lambda: self._projection.cluster)
        gc.collect()  # Frees the state of the projector before this one, whose objects refer to each other.
        if resumed := None if rebuild else self._resumed():
            self._projection, self._log.position = resumed
        else:
            self._start_afresh(self._log.history.origin_seq())

    @property
    def position(self) -> Position:
        return self._log.position

    def _resumed(self) -> tuple[Projection, Position] | None:
        """The stored views with the state at their position, or None if the log no longer leads to that position."""
        stored, history = self._store.position, self._log.history
        if stored is None or stored.seq < history.origin_seq():
            return None
        try:
            cluster, position = history.state_at(When(seq=stored.seq))
        except ARCHIVE_FAULTS:
            return None
        return (Projection(cluster, self._store.stored()), position) if position == stored else None

    def _start_afresh(self, from_seq: int) -> None:
        """Replace the views with those of the earliest state, from this event on, that the archive can still give."""
        cluster, self._log.position = self._log.history.earliest_readable(from_seq)
        logger.info("Building the views from event %d.", self.position.seq + 1)
        self._store.clear(cluster)
        self._projection = Projection(cluster)
        self._write()
        if self.position.seq > self._log.history.origin_seq():
            loss = (
                "Files of the archive are missing, damaged or on a projector that is down, so the views start from "
                f"the snapshot at event {self.position.seq}. Jobs that ended before it are no longer listed. If the "
                "files come back, `cohortq worker projector --rebuild` lists them again."
            )
            logger.warning("%s", loss)
            for command in incidents.record(self._link.keys, loss):
                self._link.call(*command)

    def advance(self, block_s: float = 0) -> None:
        """Fold what the log has gained, waiting up to `block_s` for it, and store what that changed."""
        folded = 0
        try:
            for events in self._log.catch_up(block_s):
                with self.answerer.changing:
                    for event in events:
                        self._projection.apply(event)
                    self.answerer.changing.notify()
                if (folded := folded + len(events)) >= EVENTS_IN_WRITE:
                    break
        except ARCHIVE_FAULTS as fault:
            logger.warning("%s", fault)
            self._start_afresh(self.position.seq + 1)
        began = time.monotonic()
        if self._projection.expire_inherited(time.time()) or folded:
            self._write()
        write_s = time.monotonic() - began
        if self._archiver.keep(self._projection.cluster, self.position):
            self._forget_old_jobs()
        if block_s and 0 < folded < EVENTS_IN_WRITE:
            time.sleep(PAUSE_S + min(8 * write_s, 0.2))

    def _forget_old_jobs(self) -> None:
        """Drop the oldest records of ended jobs for as long as Redis is all but full."""
        memory = RedisMemory(self._link)
        while memory.is_fuller_than(ALL_BUT_FULL) and (count := self._projection.forget_oldest()):
            logger.warning("Redis is all but full, so the %d jobs that ended first are no longer listed.", count)
            self._write()

    def _write(self) -> None:
        with self.answerer.changing:  # Saying why a shape waits brings the state's indexes up to date.
            changes = self._projection.take_changes(summary)
        self._store.write(changes, self.position)


def _make_room(link: Link, archiver: Archiver) -> None:
    """Have the archiver free a full Redis. It is given a state of its own, as no `Projector` can run meanwhile."""
    with suppress(redis.RedisError, DamagedLog, *ARCHIVE_FAULTS):
        archiver.keep(*LiveHistory(link).state_at())


def _await_stall(link: Link) -> None:
    """Return once the views have stopped following the log."""
    views = Views(link)
    while True:
        reached, head = views.position(), log_head(link).seq
        time.sleep(STALL_S)
        if reached == views.position() < head:
            return
