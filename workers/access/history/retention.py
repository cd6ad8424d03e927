"""How much of the log is kept, and where."""

from dataclasses import dataclass
from typing import Self

from ....events.errors import Refused
from ....events.values.amounts import parse_size
from ....events.values.durations import parse_duration_with_unit
from ..settings import setting
from .catalog import ArchiveFile


@dataclass(frozen=True, slots=True)
class Retention:
    redis_events: int = 100_000
    archive_s: float = 400 * 86_400
    archive_bytes: int = 10 << 30
    consumer_lag_events: int = 1_000_000  # How far behind a consumer group may be, and still be waited for.

    @classmethod
    def from_environment(cls) -> Self:
        usual = cls()
        return cls(
            setting("COHORTQ_LOG_EVENTS", _parse_count, usual.redis_events),
            setting("COHORTQ_ARCHIVE_TIME", parse_duration_with_unit, usual.archive_s),
            setting("COHORTQ_ARCHIVE_SIZE", parse_size, usual.archive_bytes),
            setting("COHORTQ_CONSUMER_LAG", _parse_count, usual.consumer_lag_events),
        )

    @property
    def segment_events(self) -> int:
        """How many events leave Redis at a time. They are few, so that its memory hardly swings."""
        return self.redis_events // 10

    def events_between_snapshots(self, unfinished_workloads: int) -> int:
        """How many events call for a new snapshot. That grows with the state, as a snapshot's cost does."""
        return max(self.redis_events // 2, 2 * unfinished_workloads)

    def origin_seq(self, snapshots: list[ArchiveFile], segments: list[ArchiveFile], now: float) -> int:
        """The `seq` of the snapshot before which all files can expire, or 0. What is kept replays from there."""
        archived_seq = segments[-1].seq if segments else 0
        starts = {archive_file for archive_file in snapshots if archive_file.seq <= archived_seq}
        origin_seq = size_bytes = 0
        for archive_file in sorted(snapshots + segments, key=lambda archive_file: archive_file.seq, reverse=True):
            size_bytes += archive_file.size_bytes
            if size_bytes > self.archive_bytes and origin_seq:
                return origin_seq
            if archive_file in starts:
                origin_seq = archive_file.seq
                if archive_file.time < now - self.archive_s:
                    return origin_seq
        return origin_seq if size_bytes > self.archive_bytes else 0


def _parse_count(written: str) -> int:
    if not written.strip().isdecimal() or int(written) < 10:
        raise Refused(f"{written[:80]!r} is not a whole number of 10 or more.")
    return int(written)
