"""Tells when a cluster that a command started automatically has been unused for long enough to stop."""

import time
from typing import Any

import redis

from ...events.transport.connection import Link
from ...events.transport.streams import log_head
from ...events.values.durations import parse_duration
from ..access.health import load_of
from ..access.local.home import Home
from ..access.settings import setting

IDLE_TIMEOUT_S = 60.0
OWN_CONNECTION = "cohortq-supervised"  # The name of the connections of the supervisor and its workers.
_BRIEF_CONNECTION_S = 2  # A connection younger than this doesn't count as a client, as it may be `cohortq status`.


def idle_timeout_s() -> float:
    return setting("COHORTQ_IDLE_TIMEOUT", parse_duration, IDLE_TIMEOUT_S)


class Idleness:
    """Measures for how long the local cluster has had no work and no client."""

    def __init__(self, home: Home, link: Link, timeout_s: float) -> None:
        self._home, self._link, self._timeout_s = home, link, timeout_s
        self._last_use: object = None
        self._used_at = time.monotonic()

    def has_lasted(self) -> bool:
        """Look again, and say whether there has been no work and no client for the whole timeout."""
        try:
            use = log_head(self._link), self._home.used_mark.stat().st_mtime_ns
            if use != self._last_use or self._is_busy():
                self._last_use, self._used_at = use, time.monotonic()
        except redis.RedisError:
            return False
        return time.monotonic() - self._used_at >= self._timeout_s

    def _is_busy(self) -> bool:
        if load_of(self._link).workloads or self._link.redis.xlen(self._link.keys.inbox):
            return True
        connections: Any = self._link.redis.client_list()
        return any(each["name"] != OWN_CONNECTION and int(each["age"]) >= _BRIEF_CONNECTION_S for each in connections)
