"""Who is alive. None of this is in the log.

A *presence* is a subscription, which Redis drops with its process. It holds even while that process is too busy to run
a thread. A *heartbeat* is a message each second, which stops when a process is paused or cut off.
"""

import os
import socket
import threading
from contextlib import closing, suppress
from typing import Any, Self

import redis

from ...events.transport.connection import Link

HEARTBEAT_S = 1.0
START_UP_S = 3.0  # How long to wait for a worker that isn't there, as it may be starting.
_PATIENCE_S = 3.0  # A silent connection is replaced well before its node would be declared dead.


class Presence:
    """While entered, a thread keeps `name` present, through any outage, and sends the heartbeats of `sender`."""

    def __init__(self, link: Link, name: str, sender: str | None = None) -> None:
        self.sender = sender  # Can be changed at any time. With None, no heartbeat is sent.
        self._link = link
        self._channel = link.keys.presence(name)
        self._tried = threading.Event()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._stay, name="cohortq-presence", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._tried.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join(HEARTBEAT_S)

    def _stay(self) -> None:
        while not self._leaving.is_set():
            with suppress(redis.RedisError):
                self._beat_while_connected()
            self._tried.set()
            self._leaving.wait(HEARTBEAT_S / 4)

    def _beat_while_connected(self) -> None:
        subscription: Any
        with closing(self._link.redis.pubsub()) as subscription:
            subscription.subscribe(self._channel)
            while subscription.get_message(timeout=_PATIENCE_S):
                self._tried.set()
                if sender := self.sender:
                    self._link.redis.publish(self._link.keys.heartbeats, sender)
                if self._leaving.wait(HEARTBEAT_S):
                    return
                subscription.ping()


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
