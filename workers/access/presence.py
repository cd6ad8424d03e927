"""Who is alive, and who is stalled. None of this is in the log.

A *presence* is a subscription, which Redis drops with its process. It holds even while that process is too busy to run
a thread. A *heartbeat* is a node's message each second, which stops when it is paused or cut off. A process that is
alive but makes no progress says so with a second presence, which needs no write and so works when Redis takes none.
"""

import os
import socket
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

from ...events.transport.connection import Command, Link
from ...events.transport.keys import Keys
from ...events.transport.subscription import Subscriber, Subscription
from ...events.users import owner_of_sender

HEARTBEAT_S = 1.0
STALLED = "stalled:"  # Before its own name, the second presence of a stalled process.
START_UP_S = 3.0  # How long to wait for a worker that isn't there, as it may be starting.


class Presence(Subscriber):
    """While entered, a thread keeps `name` present, through any outage, and sends the heartbeats of `sender`."""

    def __init__(self, link: Link, name: str, sender: str | None = None) -> None:
        super().__init__(link, link.keys.own_presence(name), self._beat)
        self.sender = sender  # Can be changed at any time. With None, no heartbeat is sent.
        self.is_stalled: Callable[[], bool] = lambda: False  # Asked at each beat, and can be changed too.
        self._stalled_channel = link.keys.own_presence(STALLED + name)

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


def asking_for_clients(keys: Keys, clients: Iterable[str]) -> Command:
    """The command that asks which of these clients are present. `clients_present` takes its reply."""
    return "PUBSUB", "NUMSUB", *(keys.of(owner_of_sender(client)).own_presence(client) for client in clients)


def clients_present(clients: Iterable[str], reply: list[Any]) -> set[str]:
    return set(compress(clients, reply[1::2]))


def present(link: Link, prefix: str) -> list[str]:
    """The names that are present and start with a prefix."""
    channels: Any = link.redis.pubsub_channels(link.keys.presence(prefix) + "*")
    return sorted(channel.decode().removeprefix(link.keys.presence("")) for channel in channels)
