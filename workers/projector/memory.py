"""Watches how full Redis is, so that what is no longer needed can go before it fills.

First the log leaves for the archive, which loses nothing but what a consumer group has yet to read. Then ended
jobs lose their environments, and last their records.
"""

import logging
import time
from typing import Any

import redis

from ...events.codec import Position
from ...events.transport.connection import Link
from ...projections.state.cluster import Cluster
from ..access.environments import removing_all_ended
from ..access.history import LiveHistory

# Shares of `maxmemory`.
NEARLY_FULL = 0.8  # Above this, the log and then environments go.
ALL_BUT_FULL = 0.9  # Above this, records go too.
LARGE_LOG = 0.01  # Archiving a smaller log early would cost a snapshot, and free next to nothing.

HUGE_LOG_BYTES = 512 << 20  # One user's large submissions can make it that, long before it has too many events.
REST_PER_SCAN = 10  # After a scan of the environments, the next one waits this many times as long as it took.

logger = logging.getLogger(__name__)


class RedisMemory:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._redis: Any = link.redis
        self._history = LiveHistory(link)
        self._next_scan_at = 0.0
        self._emptied_at = Position()  # No job that had ended by this event has an environment left.

    def is_fuller_than(self, share: float) -> bool:
        """Whether more than this share of `maxmemory` is used. False if there is no limit."""
        try:
            memory = self._redis.info("memory")
        except redis.ResponseError:  # Some hosted servers don't say.
            return False
        return bool(0 < share * memory.get("maxmemory", 0) < memory["used_memory"])

    def has_a_large_log(self) -> bool:
        try:
            log_bytes = self._redis.memory_usage(self._link.keys.log, 100) or 0
            return bool(log_bytes > LARGE_LOG * self._redis.info("memory")["maxmemory"])
        except redis.ResponseError:
            return False

    def has_a_huge_log(self) -> bool:
        """Whether the log should leave Redis even if that has no `maxmemory`."""
        try:
            return bool((self._redis.memory_usage(self._link.keys.log, 0) or 0) > HUGE_LOG_BYTES)
        except redis.ResponseError:
            return False

    def has_no_room_for_consumers(self) -> bool:
        """Whether archived events must leave Redis, though a consumer group still needs them."""
        return (self.is_fuller_than(NEARLY_FULL) and self.has_a_large_log()) or self.has_a_huge_log()

    def drop_ended_environments(self, cluster: Cluster, position: Position) -> None:
        """Remove the environments of ended jobs, oldest first, until Redis is no longer nearly full."""
        began = time.monotonic()
        if began < self._next_scan_at or position == self._emptied_at or not self._is_in_redis(position):
            return
        removals = removing_all_ended(self._link, cluster)
        self._next_scan_at = time.monotonic() + REST_PER_SCAN * (time.monotonic() - began)
        for number, command in enumerate(removals):
            if not self.is_fuller_than(NEARLY_FULL):
                return
            if number == 0:
                logger.warning("Redis is nearly full, so the oldest ended jobs lose their environments.")
            self._link.call(*command)
        self._emptied_at = position

    def _is_in_redis(self, position: Position) -> bool:
        """False after a failover has lost this event, when jobs that it saw end may be waiting again."""
        return position.seq >= self._history.catalog.marks().archived.seq and self._history.holds(position)
