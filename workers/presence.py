"""Who is alive. None of this is in the log.

A *presence* is a subscription, which Redis drops with its process. It holds even while that process is too busy to run
a thread. A *heartbeat* is a message each second, which stops when a process is paused or cut off.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Self

import redis

from ..events.connection import OUTAGES, Link, redacted
from ..events.errors import Unreachable
from ..events.streams import unreachable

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


def led_clusters(link: Link) -> list[str]:
    """The clusters on this server that have a scheduler."""
    pattern = link.keys.presence("scheduler:*").replace(f"{{{link.keys.cluster}}}", "{*}")
    channels: Any = link.redis.pubsub_channels(pattern)
    return sorted({channel.decode().partition("{")[2].partition("}")[0] for channel in channels})


def never_led(link: Link, led: list[str]) -> str:
    """What to say of a cluster that has no log, given `led_clusters`."""
    others = [name for name in led if name != link.keys.cluster]
    named = ", ".join(map(repr, others[:10])) + ", …" * (len(others) > 10)
    hint = f" Check COHORTQ_CLUSTER: this server has {named}." if others else ""
    return f"The cluster {link.keys.cluster!r} at {redacted(link.url)} has never had a scheduler.{hint}"


def check_cluster(link: Link, tell: Callable[[str], object]) -> None:
    """`tell` at once of a cluster that has never had a scheduler, as its name may be mistyped.

    On a server that has others, it is refused unless one starts in a moment. A server's first cluster never is.
    """
    try:
        if link.redis.exists(link.keys.log) or link.keys.cluster in (led := led_clusters(link)):
            return
        tell(never_led(link, led))
        give_up_at = time.monotonic() + START_UP_S
        while led and link.keys.cluster not in led_clusters(link):
            if time.monotonic() >= give_up_at:
                raise Unreachable(f"There is no cluster {link.keys.cluster!r}. `cohortq worker scheduler` starts one.")
            time.sleep(0.05)
    except (redis.BusyLoadingError, redis.exceptions.NoPermissionError):
        pass  # Its data is still on the way, or this user may not look.
    except OUTAGES as error:
        raise unreachable(link, error) from None
