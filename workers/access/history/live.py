"""The history of a running cluster: the archive, and then the log in Redis."""

import gzip
import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import orjson

from ....events.codec import Position, decode, position_of
from ....events.errors import DamagedLog
from ....events.log import Event
from ....events.moments import Expired, When
from ....events.transport.connection import Link
from ....events.transport.streams import log_head, read_lines
from ....projections import snapshot
from ....projections.snapshot import Snapshot
from ....projections.state.cluster import Cluster
from .archive import ARCHIVE_FAULTS, ArchiveReader, DamagedArchive
from .catalog import ArchiveFile, Catalog
from .history import History, LogBatch

BATCH_EVENTS = 5000

logger = logging.getLogger(__name__)


class HistoryCut(DamagedLog):
    """A reader's position is no longer in the log: a failover lost it, or it has expired."""


class LiveHistory(History):
    def __init__(self, link: Link) -> None:
        self.link = link
        self.catalog = Catalog(link)
        self._files = ArchiveReader(link)
        self._segment_lines = lru_cache(1)(partial(_segment_lines, self._files))

    def origin_seq(self) -> int:
        return self.catalog.marks().origin_seq

    def snapshot_before(self, when: When) -> Snapshot:
        """A damaged snapshot is passed over for an earlier one, as folding on from that gives the same state."""
        marks = self.catalog.marks()
        if 0 < marks.snapshot_seq <= when.seq and marks.snapshot_time <= when.time:
            state = _load(self.catalog.latest_snapshot)
            if state and state.position.seq <= when.seq and state.cluster.now <= when.time:
                return state
        archive_files = self.catalog.snapshots()
        early_enough = [each for each in archive_files if each.seq <= when.seq and each.time <= when.time]
        for archive_file in reversed(early_enough):
            if state := _load(partial(self._files.read, archive_file)):
                return state
        if not marks.origin_seq:
            return Snapshot(Cluster(), Position())
        if early_enough:
            raise DamagedArchive("The log's start has expired, and no snapshot of that time can be read.")
        raise Expired(archive_files[0].seq, archive_files[0].time)

    def lead_up(self, when: When, count: int) -> tuple[Snapshot, list[Event]]:
        """As for any history, but if the archive fails, only the events since the last snapshot are given."""
        try:
            return super().lead_up(when, count)
        except ARCHIVE_FAULTS as fault:
            start = self.snapshot_before(when)
            logger.warning("%s What ended before event %d is left out.", fault, start.position.seq)
            return self._lead_up(start, when, count)

    def earliest_readable(self, from_seq: int) -> Snapshot:
        """The earliest stored state, at this event or later, that loads and that the log can be read on from.

        It needs no archive, as the last resort is the snapshot in Redis.
        """
        if from_seq == self.origin_seq() == 0 and self._can_read_on(Position()):
            return Snapshot(Cluster(), Position())
        for archive_file in self.catalog.snapshots():
            with suppress(DamagedLog, *ARCHIVE_FAULTS):
                if archive_file.seq >= from_seq:
                    state = snapshot.load(self._files.read(archive_file))
                    if self._can_read_on(state.position):
                        return state
        return snapshot.load(self.catalog.latest_snapshot())

    def _can_read_on(self, position: Position) -> bool:
        try:
            if position.seq < self.catalog.marks().archived.seq:
                self._from_archive(position)
        except ARCHIVE_FAULTS:
            return False
        return True

    def batches(self, after: int | Position = 0) -> Iterator[LogBatch]:
        position = after if isinstance(after, Position) else self.nearest(after)
        while (batch := self.read_batch(position)).events:
            yield batch
            position = position_of(batch.events[-1])

    def read(self, after: Position, block_s: float = 0) -> list[Event]:
        """The next whole passes, waiting up to `block_s` for the first. Raises `HistoryCut` if the position is gone."""
        return self.read_batch(after, block_s).events

    def read_batch(self, after: Position, block_s: float = 0) -> LogBatch:
        try:
            batch = self._from_redis(after, block_s)
        except DamagedLog:
            if after.seq < (marks := self.catalog.marks()).archived.seq:
                try:
                    return self._from_archive(after)
                except ARCHIVE_FAULTS as fault:
                    raise type(fault)(f"{fault} Events from {marks.snapshot_seq + 1} on need no archive.") from None
            self._require(after)
            raise
        if not batch.events:
            self._require(after)
        return batch

    def _from_redis(self, after: Position, block_s: float) -> LogBatch:
        lines: list[bytes] = []
        events: list[Event] = []
        while more := read_lines(self.link, after.seq, BATCH_EVENTS, 0 if lines else block_s):
            lines += more
            events += decode(more, after)
            if len(more) < BATCH_EVENTS:
                break
            if (whole := events[-1]["pass"] - events[0]["seq"]) > 0:  # Hold back the last pass, which may be cut.
                return LogBatch(lines[:whole], events[:whole])
            after = position_of(events[-1])
        return LogBatch(lines, events)

    def _from_archive(self, after: Position) -> LogBatch:
        self._require(after)
        archive_file = self.catalog.segment_with(after.seq + 1)
        if archive_file is None or len(lines := self._segment_lines(archive_file)) < archive_file.seq - after.seq:
            raise DamagedArchive(f"Event {after.seq + 1} is missing from the archive.")
        lines = lines[after.seq - archive_file.seq :]
        try:
            return LogBatch(lines, list(decode(lines, after)))
        except DamagedLog as error:
            raise DamagedArchive(f"{archive_file.file}: {error}") from None

    def holds(self, position: Position) -> bool:
        return self._position_at(position.seq) == position

    def log_id(self) -> str:
        return self.catalog.marks().id or super().log_id()

    def _require(self, position: Position) -> None:
        if not self.holds(position):
            fate = "has expired" if position.seq < self.origin_seq() else "was lost by Redis"
            raise HistoryCut(f"Event {position.seq or 1} {fate}.")

    def nearest(self, seq: int) -> Position:
        """The position at this event, or else at the nearer end of what is kept."""
        return self._position_at(max(seq, self.origin_seq())) or log_head(self.link)

    def _position_at(self, seq: int) -> Position | None:
        entries: Any = seq and self.link.redis.xrange(self.link.keys.log, f"{seq}-0", f"{seq}-0")
        if entries:
            return position_of(orjson.loads(entries[0][1][b"event"]))
        if seq < self.origin_seq():
            return None
        if not seq:
            return Position()
        archive_file = self.catalog.segment_with(seq)
        return archive_file and position_of(orjson.loads(self._segment_lines(archive_file)[seq - archive_file.seq - 1]))


def _segment_lines(files: ArchiveReader, archive_file: ArchiveFile) -> list[bytes]:
    try:
        return gzip.decompress(files.read(archive_file)).splitlines()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DamagedArchive(f"The archive's file {archive_file.file} is damaged: {error}.") from None


def _load(read: Callable[[], bytes]) -> Snapshot | None:
    try:
        return snapshot.load(read())
    except DamagedLog as error:
        logger.warning("%s Trying an earlier one.", error)
        return None


def latest_state(link: Link) -> Snapshot:
    """The cluster now, and the log's head: the latest snapshot, with the rest of the log folded into it."""
    return LiveHistory(link).state_at()
