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
from ..access.history import HistoryCut, LiveHistory
from ..access.history.follower import LogFollower
from ..access.presence import Presence
from ..access.views import PROJECTOR, Views
from .archiver import Archiver
from .view_store import Diverged, ViewsTakenOver, ViewStore

EVENTS_IN_WRITE = 5000  # The server can serve no pass during a write.
PAUSE_S = 0.02  # After a write, so that the events of a busy moment share the next.
STALL_S = 5.0  # A standby takes over views that stay behind the log, unmoved, for this long.
YOUNG_OBJECTS = 100_000  # With Python's 700, a third of the time goes into walking records that are in use.

logger = logging.getLogger(__name__)


def run_projector(link: Link, rebuild: bool = False) -> None:
    """Run for ever. The latest projector to start writes the views, and the others stand by."""
    gc.set_threshold(YOUNG_OBJECTS)
    standing_by = False
    doubts = Diverged, HistoryCut, redis.WatchError
    retrier = Retrier(link, "The projector starts again from what is stored.", also=doubts)
    with Presence(link, PROJECTOR), Archiver(link) as archiver:
        while True:
            projector = None  # So that two states are never in memory at once.
            try:
                if standing_by:
                    _await_stall(link)
                projector = Projector(link, archiver, rebuild)
                rebuild = standing_by = False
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
    """One unbroken run of writing the views. After any error, make a new one."""

    def __init__(self, link: Link, archiver: Archiver, rebuild: bool = False) -> None:
        self._history, self._archiver, self._store = LiveHistory(link), archiver, ViewStore(link)
        gc.collect()  # The state of the run before.
        if resumed := None if rebuild else self._resumed():
            self._projection, position = resumed
            self._log = LogFollower(link, position)
            return
        cluster, position = self._history.origin()
        self._log = LogFollower(link, position)
        logger.info("Building the views from event %d.", self.position.seq + 1)
        self._store.clear(self.position.seq, cluster.workloads)
        self._projection = Projection(cluster)
        self._write()

    @property
    def position(self) -> Position:
        return self._log.position

    def _resumed(self) -> tuple[Projection, Position] | None:
        """The stored views and the state beside them, unless they come from a history that is gone."""
        stored = self._store.position
        if stored is None or stored.seq < self._history.origin_seq():
            return None
        cluster, position = self._history.state_at(When(seq=stored.seq))
        return (Projection(cluster, self._store.records()), position) if position == stored else None

    def advance(self, block_s: float = 0) -> None:
        """Fold what the log has gained, waiting up to `block_s` for it, and store what that changed."""
        folded = 0
        for events in self._log.catch_up(block_s):
            for event in events:
                self._projection.apply(event)
            if (folded := folded + len(events)) >= EVENTS_IN_WRITE:
                break
        began = time.monotonic()
        if folded:
            self._write()
        write_s = time.monotonic() - began
        self._archiver.keep(self._projection.cluster, self.position)
        if block_s and 0 < folded < EVENTS_IN_WRITE:
            time.sleep(PAUSE_S + min(8 * write_s, 0.2))

    def _write(self) -> None:
        self._store.write(self._projection.take_changes(summary), self.position)


def _make_room(link: Link, archiver: Archiver) -> None:
    """Trimming the log is what frees a full Redis."""
    with suppress(redis.RedisError, DamagedLog):
        archiver.keep(*LiveHistory(link).state_at())


def _await_stall(link: Link) -> None:
    views = Views(link)
    while True:
        reached, head = views.position(), log_head(link).seq
        time.sleep(STALL_S)
        if reached == views.position() < head:
            return
