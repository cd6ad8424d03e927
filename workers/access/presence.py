"""Who is alive, and who is stalled. None of this is in the log.

A *presence* is a subscription, which Redis drops with its process. It holds even while that process is too busy to run
a thread. A *heartbeat* is a message each second, which stops when a process is paused or cut off. A process that is
alive but makes no progress says so with a second presence, which needs no write and so works when Redis takes none.
"""

import os
import socket
from collections.abc import Callable
from typing import Any

from ...events.transport.connection import Link
from ...events.transport.subscription import Subscriber, Subscription

HEARTBEAT_S = 1.0
STALLED = "stalled:"  # Before its own name, the second presence of a stalled process.
START_UP_S = 3.0  # How long to wait for a worker that isn't there, as it may be starting.


class Presence(Subscriber):
    """While entered, a thread keeps `name` present, through any outage, and sends the heartbeats of `sender`."""

    def __init__(self, link: Link, name: str, sender: str | None = None) -> None:
        super().__init__(link, link.keys.presence(name), self._beat)
        self.sender = sender  # Can be changed at any time. With None, no heartbeat is sent.
        self.is_stalled: Callable[[], bool] = lambda: False  # Asked at each beat, and can be changed too.
        self._stalled_channel = link.keys.presence(STALLED + name)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._thread.join(HEARTBEAT_S)

    def _beat(self, subscription: Subscription) -> None:
        if sender := self.sender:
            self._link.call("PUBLISH", self._link.keys.heartbeats, sender, urgent=True)
        subscription.include(self._stalled_channel, self.is_stalled())
        if not self._leaving.wait(HEARTBEAT_S):
            subscription.receive(timeout_s=0)  # Nothing is published here, but this notices a dead connection.


def worker_name(role: str) -> str:
    """The name under which this process shows in `cohortq status`."""
    return f"{role}:{socket.gethostname()}:{os.getpid()}"


def is_present(link: Link, name: str) -> bool:
    return count_present(link, name) > 0


def count_present(link: Link, name: str) -> int:
    subscribers: Any = link.redis.pubsub_numsub(link.keys.presence(name))
    return int(subscribers[0][1])


def present(link: Link, prefix: str) -> list[str]:
    """The names that are present and start with a prefix."""
    channels: Any = link.redis.pubsub_channels(link.keys.presence(prefix) + "*")
    return sorted(channel.decode().removeprefix(link.keys.presence("")) for channel in channels)
