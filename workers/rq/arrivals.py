"""Waiting for jobs to be pushed to RQ's lists, which Redis's keyspace notifications announce."""

import logging
import time
from collections.abc import Sequence

import redis
from rq import Queue

from ...events.transport.connection import SOCKET_TIMEOUT_S, Link
from ...events.transport.retry import passes
from ...events.transport.subscription import Subscription
from ..access.keyspace import NOTIFICATIONS, announce_pushes

logger = logging.getLogger(__name__)

GATHER_S = 0.02  # A pause in which news gathers, so that jobs which come and go one by one share round trips.
_PUSHES = b"lpush", b"rpush"


class Arrivals:
    """Hears of each push to some of RQ's queues. After an error of Redis, close it and make a new one."""

    def __init__(self, link: Link, queues: Sequence[Queue]) -> None:
        if not link.keys.account:  # On a shared cluster, the scheduler has done so.
            _enable_notifications(link)
        channels = (f"__keyspace@{link.keys.database}__:{queue.key}" for queue in queues)
        self._subscription = Subscription(link, *channels, silence_s=SOCKET_TIMEOUT_S)

    def close(self) -> None:
        self._subscription.close()

    def drain(self) -> bool:
        """Discard the news so far, and return whether it told of a push."""
        return any(message.data in _PUSHES for message in self._subscription.drain())

    def wait(self, until: float) -> None:
        """Block until a job is pushed, or at most until this time of the monotonic clock."""
        while (left_s := until - time.monotonic()) > 0:
            if message := self._subscription.receive(left_s):
                if message.data in _PUSHES:
                    return
                time.sleep(GATHER_S)  # Each job that starts is announced too, and waking for each would be costly.
                if self.drain():
                    return


def _enable_notifications(link: Link) -> None:
    try:
        announce_pushes(link)
    except redis.ResponseError as error:
        if passes(error):
            raise
        logger.warning("Redis doesn't let %s be set. Unless it includes Kl, new jobs wait up to 1 s.", NOTIFICATIONS)
