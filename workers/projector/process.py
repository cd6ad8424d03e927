"""The projector: it follows the log, stores the views, and has the log snapshotted, archived and trimmed."""

import gc
import logging
import time
from contextlib import suppress

import redis

from ...events.codec import Position, position_of
from ...events.errors import DamagedLog
from ...events.moments import When
from ...events.transport.connection import LONGEST_BLOCK_S, OUTAGES, Link
from ...events.transport.streams import log_head
from ...projections.views.projection import Projection
from ...services.explain.explain import summary
from ..access.history import HistoryCut, LiveHistory
from ..access.presence import Presence
from ..access.views import PROJECTOR, Views
from .archiver import Archiver
from .view_store import Diverged, ViewsTakenOver, ViewStore

EVENTS_IN_WRITE = 5000  # The server can serve no pass during a write.
PAUSE_S = 0.02  # After a write, so that the events of a busy moment share the next.
STALL_S = 5.0  # A standby takes over views that stay behind the log, unmoved, for this long.
RETRY_S = 0.5
YOUNG_OBJECTS = 100_000  # With Python's 700, a third of the time goes into walking records that are in use.

logger = logging.getLogger(__name__)


def run_projector(link: Link, rebuild: bool = False) -> None:
    """Run for ever. The latest projector to start writes the views, and the others stand by."""
    gc.set_threshold(YOUNG_OBJECTS)
    standing_by, trouble = False, ""
    with Presence(link, PROJECTOR), Archiver(link) as archiver:
        while True:
            before, projector = trouble, None
            try:
                if standing_by:
                    _await_stall(link)
                projector = Projector(link, archiver, rebuild)
                rebuild = standing_by = False
                while True:
                    projector.advance(LONGEST_BLOCK_S)
                    before = ""
            except ViewsTakenOver:
                standing_by, trouble = True, "Another projector writes the views. This one stands by."
            except (Diverged, HistoryCut):
                trouble = "The views or the log lost their latest writes. Starting again from what is stored."
            except redis.AuthenticationError:
                raise
            except redis.OutOfMemoryError:
                trouble = "Redis is out of memory, so the views can't be written."
                _make_room(link, archiver)
            except OUTAGES:
                trouble = "Redis is out of reach. Trying until it is back."
            except redis.ResponseError as error:
                if "MISCONF" not in str(error):
                    raise
                trouble = "Redis can't write to its disk, so the views can't be written."
            if trouble != before:
                logger.warning(trouble)
            time.sleep(RETRY_S)


class Projector:
    """One unbroken run of writing the views. After any error, make a new one."""

    def __init__(self, link: Link, archiver: Archiver, rebuild: bool = False) -> None:
        self._history, self._archiver, self._store = LiveHistory(link), archiver, ViewStore(link)
        gc.collect()  # The state of the run before.
        if resumed := None if rebuild else self._resumed():
            self._projection, self.position = resumed
            return
        cluster, self.position = self._history.origin()
        logger.info("Building the views from event %d.", self.position.seq + 1)
        self._store.clear(self.position.seq, cluster.workloads)
        self._projection = Projection(cluster)
        self._write()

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
        while folded < EVENTS_IN_WRITE and (events := self._history.read(self.position, 0 if folded else block_s)):
            for event in events:
                self._projection.apply(event)
            folded += len(events)
            self.position = position_of(events[-1])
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
    with suppress(redis.OutOfMemoryError, DamagedLog, *OUTAGES):
        archiver.keep(*LiveHistory(link).state_at())


def _await_stall(link: Link) -> None:
    views = Views(link)
    while True:
        reached, head = views.position(), log_head(link).seq
        time.sleep(STALL_S)
        if reached == views.position() < head:
            return
