"""Finding the users whose inboxes the leader must read, so that its passes cost no more for each user who is idle.

The leader itself reads the inboxes of those who have just sent something. A thread waits on all the others, and hands
the leader each one that gets an entry.
"""

import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Self

import redis

from ...events.transport.connection import Link, xread
from ...events.transport.retry import Retrier

_ACTIVE_S = 0.25  # For how long after an entry its user counts as active.
_WAIT_S = 1.0


class ActiveUsers:
    """While entered, it watches the inboxes of the users that it has been told of."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._users_by_inbox: dict[bytes, str] = {}
        self._active_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._leaving = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="cohortq-inboxes", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()

    def among(self, users: Collection[str]) -> list[str]:
        """The active ones of the cluster's users, to which more are only ever added. A new one is active at first."""
        with self._lock:
            if len(users) > len(self._users_by_inbox):
                for user in set(users).difference(self._users_by_inbox.values()):
                    self._users_by_inbox[self._link.keys.inbox_of(user).encode()] = user
                    self._active_at[user] = time.monotonic()
            return list(self._active_at)

    def note(self, accounts: Iterable[str | None]) -> None:
        """These have just sent something."""
        with self._lock:
            self._active_at |= dict.fromkeys(filter(None, accounts), time.monotonic())

    def _watch(self) -> None:
        retrier = Retrier(self._link, background=True, stop=self._leaving)
        while not self._leaving.is_set():
            with retrier:
                if not (idle := self._idle_inboxes()):
                    self._leaving.wait(_WAIT_S)
                elif streams := self._link.call(*xread(dict.fromkeys(idle, "0"), 1, _WAIT_S)):
                    self.note([self._users_by_inbox[inbox] for inbox, _ in streams])
                    with suppress(redis.OutOfMemoryError):  # The leader also wakes each second.
                        self._link.call("XADD", self._link.keys.inbox, "*", "event", "[]")  # This wakes it now.

    def _idle_inboxes(self) -> list[bytes]:
        """Users stop being active only here, just before the next wait, so someone always reads each inbox."""
        with self._lock:
            since = time.monotonic() - _ACTIVE_S
            self._active_at = {user: at for user, at in self._active_at.items() if at > since}
            return [inbox for inbox, user in self._users_by_inbox.items() if user not in self._active_at]
