"""What Redis holds of the past: the latest snapshot, the list of the archive's files, and what consumers have lost.

All are on the log's server, and change in scripts that check the log, so they agree with it even after a failover.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from ....events.codec import Position
from ....events.transport.connection import Link

LOSSES_KEPT_S = 86_400

# A full Redis lets a script finish once it has made a write, so each script's first write is one that frees memory.
_IN_THIS_HISTORY = """
local entry = redis.call('XRANGE', KEYS[1], ARGV[1] .. '-0', ARGV[1] .. '-0')[1]
if not entry or string.sub(entry[2][2], -10, -3) ~= ARGV[2] then return 0 end
local marks = redis.call('HMGET', KEYS[2], 'snapshot_seq', 'archived_seq')
local seq, snapshot_seq, archived_seq = tonumber(ARGV[1]), tonumber(marks[1] or 0), tonumber(marks[2] or 0)
"""
_ADD_SNAPSHOT = """
if seq <= snapshot_seq then return 0 end
redis.call('HDEL', KEYS[2], 'snapshot')
redis.call('HSET', KEYS[2], 'snapshot_seq', ARGV[1], 'id', ARGV[3], 'snapshot_time', ARGV[5], 'snapshot', ARGV[6])
if ARGV[4] ~= '' then redis.call('ZADD', KEYS[3], ARGV[1], ARGV[4]) end
return 1
"""
_ADD_SEGMENT = """
if archived_seq ~= tonumber(ARGV[3]) or seq > snapshot_seq then return 0 end
redis.call('HDEL', KEYS[2], 'archived_crc')
redis.call('HSET', KEYS[2], 'archived_seq', ARGV[1], 'archived_crc', ARGV[2])
redis.call('ZADD', KEYS[3], ARGV[1], ARGV[4])
return 1
"""
_TRIM = """
if tonumber(ARGV[1]) > tonumber(redis.call('HGET', KEYS[2], 'archived_seq') or 0) then return 0 end
redis.call('XTRIM', KEYS[1], 'MINID', ARGV[1] .. '-0')
for at = 3, #ARGV, 2 do redis.call('HSET', KEYS[3], ARGV[at], ARGV[at + 1]) end
if #ARGV > 2 then redis.call('EXPIRE', KEYS[3], ARGV[2]) end
return 1
"""
_EXPIRE = """
if tonumber(ARGV[1]) <= tonumber(redis.call('HGET', KEYS[1], 'origin_seq') or 0) then return end
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, '(' .. ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[3], 0, '(' .. ARGV[1])
redis.call('HSET', KEYS[1], 'origin_seq', ARGV[1])
"""


class ArchiveFile(NamedTuple):
    """A file of the archive: a snapshot, or a segment of the log."""

    file: str
    holder: str  # The projector that serves it.
    size_bytes: int
    seq: int  # Of the last event that it covers,
    time: float  # and that event's time.


class ArchiveState(NamedTuple):
    id: str  # Tells this log from others of the same cluster name. Empty until the first snapshot.
    origin_seq: int  # All before it has expired.
    archived: Position  # The archive ends here. Redis holds the log from this event on, or for a consumer from earlier.
    snapshot_seq: int
    snapshot_time: float


class ConsumerLoss(NamedTuple):
    """The events that left Redis before a group had acknowledged them. Losses less than a day apart are added up."""

    events: int
    first_seq: int
    last_seq: int
    time: float  # Of the latest.


class Catalog:
    def __init__(self, link: Link) -> None:
        self._redis: Any = link.redis
        self._log, self._marks = link.keys.log, link.keys("history")
        self._snapshots, self._segments = link.keys("history", "snapshots"), link.keys("history", "segments")
        self._losses = link.keys("history", "consumer-losses")

    def marks(self) -> ArchiveState:
        names = "id", "origin_seq", "archived_seq", "archived_crc", "snapshot_seq", "snapshot_time"
        log_id, *numbers = self._redis.hmget(self._marks, names)
        origin, archived, crc, seq, time = (number or b"0" for number in numbers)
        return ArchiveState(
            (log_id or b"").decode(), int(origin), Position(int(archived), int(crc, 16)), int(seq), float(time)
        )

    def latest_snapshot(self) -> bytes:
        return self._redis.hget(self._marks, "snapshot") or b""

    def snapshots(self) -> list[ArchiveFile]:
        return _archive_files(self._redis.zrange(self._snapshots, 0, -1))

    def segments(self) -> list[ArchiveFile]:
        return _archive_files(self._redis.zrange(self._segments, 0, -1))

    def segment_with(self, seq: int) -> ArchiveFile | None:
        """The first segment that reaches this event."""
        return next(iter(_archive_files(self._redis.zrangebyscore(self._segments, seq, "inf", 0, 1))), None)

    def add_snapshot(
        self, log_id: str, position: Position, time: float, data: bytes, archive_file: ArchiveFile | None
    ) -> bool:
        """Store the latest snapshot, unless a later one is stored or a failover has lost its event.

        `archive_file` is None if its file couldn't be written.
        """
        listed = orjson.dumps(tuple(archive_file)) if archive_file else b""
        return self._add(_ADD_SNAPSHOT, self._snapshots, position, log_id, listed, time, data)

    def add_segment(self, after_seq: int, last: Position, archive_file: ArchiveFile) -> bool:
        """List a segment, if it is the next one and a snapshot covers it."""
        return self._add(_ADD_SEGMENT, self._segments, last, after_seq, orjson.dumps(tuple(archive_file)))

    def _add(self, script: str, listing: str, at: Position, *arguments: object) -> bool:
        keys = self._log, self._marks, listing
        return bool(self._redis.eval(_IN_THIS_HISTORY + script, 3, *keys, at.seq, f"{at.crc:08x}", *arguments))

    def trim(self, keep_from_seq: int, losses: Mapping[bytes, ConsumerLoss]) -> bool:
        """Drop the events before this one from Redis if they are archived, and record what consumers lose by that."""
        words = [word for group, loss in losses.items() for word in (group, orjson.dumps(tuple(loss)))]
        keys = self._log, self._marks, self._losses
        return bool(self._redis.eval(_TRIM, 3, *keys, keep_from_seq, LOSSES_KEPT_S, *words))

    def consumer_losses(self, now: float) -> dict[bytes, ConsumerLoss]:
        """Those of the last day, by the group's name."""
        losses = (
            (group, ConsumerLoss(*orjson.loads(loss))) for group, loss in self._redis.hgetall(self._losses).items()
        )
        return {group: loss for group, loss in losses if loss.time > now - LOSSES_KEPT_S}

    def expire_before(self, seq: int) -> None:
        """Make the snapshot at this event the log's origin."""
        self._redis.eval(_EXPIRE, 3, self._marks, self._snapshots, self._segments, seq)


def _archive_files(listed: list[bytes]) -> list[ArchiveFile]:
    return [ArchiveFile(*orjson.loads(each)) for each in listed]
