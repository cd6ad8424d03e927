"""Waiting for jobs in RQ's queues, and seeing which were put `at_front`.

RQ leaves no trace of `at_front` but the end of the list that it pushes to. The bridge keeps the lists nearly empty, so
a job's position tells nothing. We listen instead to Redis's keyspace notifications, which say LPUSH or RPUSH.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from secrets import token_hex
from typing import Any

import redis
from rq import Queue

from ...events.transport.connection import SOCKET_TIMEOUT_S, Link
from ...events.transport.retry import passes
from ...events.transport.subscription import Published, Subscription
from ..access.keyspace import NOTIFICATIONS, announce_pushes

logger = logging.getLogger(__name__)


class Arrivals:
    """Hears of each push to some of RQ's queues. After an error of Redis, close it and make a new one."""

    def __init__(self, link: Link, queues: Sequence[Queue]) -> None:
        self._redis: Any = link.redis
        if not link.keys.account:  # On a shared cluster, the scheduler has done so.
            _enable_notifications(link)
        database = link.keys.database
        self._queues = {f"__keyspace@{database}__:{queue.key}".encode(): queue.name for queue in queues}
        self._marker = link.keys.own_channel("rq", "marker", token_hex(8))
        self._pushed_in_front: Counter[str] = Counter()
        self._pushed = False
        self._subscription = Subscription(link, *self._queues, self._marker, silence_s=SOCKET_TIMEOUT_S)

    def close(self) -> None:
        self._subscription.close()

    def peek(self, queue: Queue, count: int) -> tuple[list[str], int]:
        """The ids of the first jobs, and how many of them were put in front since the last look."""
        ids, _ = self._redis.pipeline().lrange(queue.key, 0, count - 1).publish(self._marker, "").execute()
        # The marker comes after the news of every push that this look saw, and before that of any other.
        while not (message := self._subscription.receive(SOCKET_TIMEOUT_S)) or message.channel in self._queues:
            if message:
                self._note(message)
        return [each.decode() for each in ids], self._pushed_in_front.pop(queue.name, 0)

    def wait(self, timeout_s: float) -> None:
        """Block until a job is pushed. Return at once if one was since the last wait."""
        while not self._pushed and (message := self._subscription.receive(timeout_s)):
            self._note(message)
        self._pushed = False

    def _note(self, message: Published) -> None:
        self._pushed |= message.data in (b"lpush", b"rpush")
        if message.data == b"lpush":
            self._pushed_in_front[self._queues[message.channel]] += 1


def _enable_notifications(link: Link) -> None:
    try:
        announce_pushes(link)
    except redis.ResponseError as error:
        if passes(error):
            raise
        logger.warning(
            "Redis doesn't let %s be set. Unless it includes Kl, jobs are taken once a second, and at_front "
            "passes only those not yet taken.",
            NOTIFICATIONS,
        )
