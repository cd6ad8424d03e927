"""Keeps Redis's memory from growing: takes snapshots, moves old events to the archive, and lets the oldest expire."""

import gzip
import logging
import time
from contextlib import ExitStack
from math import ceil
from typing import Self

from ...events.codec import Position, position_of
from ...events.errors import CohortqError
from ...events.transport.connection import Link
from ...projections import snapshot
from ...projections.state.cluster import Cluster
from ..access.file_transfer import FileServer
from ..access.history.archive import Archive, archive_folder
from ..access.history.history import collector_paused
from ..access.history.live import LiveHistory
from ..access.history.retention import Retention
from .memory import NEARLY_FULL, RedisMemory
from .trimmer import Trimmer

LOOK_EVERY_S = 1.0
EXPIRE_EVERY_S = 3600.0
# While the log doesn't grow, a snapshot is due this many times sooner. It then delays nothing, and it spares each `why`
# and each restart a long fold.
SOONER_AT_REST = 8

logger = logging.getLogger(__name__)


class Archiver:
    """Archives the log whenever `keep` is called, and while it is entered, serves the archive to other machines.

    It is safe for several to work on one cluster.
    """

    def __init__(self, link: Link, retention: Retention | None = None) -> None:
        self._link = link
        self._retention = retention or Retention.from_environment()
        self._history = LiveHistory(link)
        self._catalog = self._history.catalog
        self._archive = Archive(archive_folder(link))
        self._memory = RedisMemory(link)
        self._trimmer = Trimmer(link, self._retention.consumer_lag_events)
        self._serving = ExitStack()
        self._looked_seq = 0
        self._look_at = self._expire_at = 0.0
        self._trouble = ""

    def __enter__(self) -> Self:
        self._serving.enter_context(FileServer(self._link, self._archive.holder, self._archive.folder))
        return self

    def __exit__(self, *_: object) -> None:
        self._serving.close()

    def keep(self, cluster: Cluster, position: Position) -> bool:
        """Snapshot, archive and free whatever is due. Returns whether it found Redis nearly full.

        `cluster` is the state at `position`, which is the end of a pass.
        """
        if time.monotonic() < self._look_at and position.seq < self._looked_seq + self._retention.segment_events:
            return False
        resting = position.seq == self._looked_seq
        self._look_at, self._looked_seq = time.monotonic() + LOOK_EVERY_S, position.seq
        nearly_full = self._memory.is_fuller_than(NEARLY_FULL)
        pressed = (nearly_full and self._memory.has_a_large_log()) or (cluster.shared and self._memory.has_a_huge_log())
        self._archive_log(cluster, position, resting, pressed)
        if self._trimmer.is_waiting or nearly_full:
            self._trimmer.trim(position.seq, self._memory.has_no_room_for_consumers)
        if nearly_full:
            self._memory.drop_ended_environments(cluster, position)
        return nearly_full

    def _archive_log(self, cluster: Cluster, position: Position, resting: bool, pressed: bool) -> None:
        """When `pressed` for memory, all of the log is archived, and not only its older part."""
        try:
            spacing = 1 if pressed else self._retention.events_between_snapshots(len(cluster.workloads))
            if resting:
                spacing = ceil(spacing / SOONER_AT_REST)
            if position.seq - self._catalog.marks().snapshot_seq >= spacing:
                self._take_snapshot(cluster, position)
                self._expire_at = 0.0
            if time.monotonic() >= self._expire_at:  # Before more is written, in case the disk is full.
                self._expire()
                self._expire_at = time.monotonic() + EXPIRE_EVERY_S
            while self._move_segment(position.seq, pressed):
                self._trouble = ""
                self._trimmer.trim(position.seq, self._memory.has_no_room_for_consumers)
        except (OSError, CohortqError) as error:
            trouble = getattr(error, "strerror", None) or str(error)
            if trouble != self._trouble:
                logger.warning(
                    "The log stays in Redis, as it can't be archived in %s: %s", self._archive.folder, trouble
                )
            self._trouble = trouble

    def _take_snapshot(self, cluster: Cluster, position: Position) -> None:
        with collector_paused():
            data = snapshot.dump(cluster, position)
        log_id, archive_file = self._history.log_id(), None
        try:
            archive_file = self._archive.write(log_id, position, cluster.now, ".snapshot", data)
        except OSError as error:
            logger.warning("The snapshot is only in Redis, as %s can't be written: %s", self._archive.folder, error)
        self._catalog.add_snapshot(log_id, position, cluster.now, data, archive_file)

    def _move_segment(self, head_seq: int, pressed: bool) -> bool:
        """Copy the oldest events that aren't archived to a file. Returns False if too few are due."""
        marks, size = self._catalog.marks(), self._retention.segment_events
        last = marks.archived
        movable_seq = min(marks.snapshot_seq, head_seq if pressed else head_seq - self._retention.redis_events)
        if movable_seq - last.seq < (1 if pressed else size):
            return False
        end_seq = min(movable_seq, last.seq + size)
        lines: list[bytes] = []
        for batch in self._history.batches(last):
            taken = [event for event in batch.events if event["pass"] <= end_seq]
            lines += batch.lines[: len(taken)]
            if taken[-1]["seq"] >= end_seq:
                data = gzip.compress(b"\n".join([*lines, b""]), compresslevel=3)
                archive_file = self._archive.write(
                    marks.id, position_of(taken[-1]), taken[-1]["time"], ".jsonl.gz", data
                )
                return self._catalog.add_segment(last.seq, position_of(taken[-1]), archive_file)
        return False

    def _expire(self) -> None:
        if origin_seq := self._retention.origin_seq(self._catalog.snapshots(), self._catalog.segments(), time.time()):
            self._catalog.expire_before(origin_seq)
        if (marks := self._catalog.marks()).origin_seq:
            self._archive.remove_before(marks.id, marks.origin_seq)
