"""The Unix accounts of jobs' owners on this machine. A name service can be slow, so threads look them up."""

import os
import threading
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import suppress
from math import inf

from ...access.unix_users import UnixAccount, look_up_account, sole_user

ACCOUNT_FRESH_S = 1.0  # For this long after a look-up, work starts with no new one.
LOOK_UP_PATIENCE_S = 30.0


OnFound = Callable[[UnixAccount | str], None]  # It gets the account, or why no work can run as that user.


class OwnersAccounts:
    """Use it on the event loop. A look-up that hangs holds up only the work of its own user."""

    def __init__(self, loop: AbstractEventLoop, node: str) -> None:
        self.last_found: dict[str, UnixAccount] = {}
        self._loop, self._node = loop, node
        self._fresh_until: dict[str, float] = {}
        self._waiting: dict[str, dict[TimerHandle, OnFound]] = {}  # By each name whose look-up is under way.

    def find(self, name: str, on_found: OnFound) -> None:
        """Call back at once if the account was looked up a moment ago, and otherwise later."""
        if self._loop.time() < self._fresh_until.get(name, -inf):
            on_found(self.last_found[name])
            return

        def give_up() -> None:
            del waiting[timer]
            on_found(
                f"Node {self._node} can't look up the Unix account {name}: its name service gave no answer in "
                f"{LOOK_UP_PATIENCE_S:g} s."
            )

        if name not in self._waiting:
            threading.Thread(target=self._look_up, args=(name,), name="cohortq_account", daemon=True).start()
        waiting, timer = self._waiting.setdefault(name, {}), self._loop.call_later(LOOK_UP_PATIENCE_S, give_up)
        waiting[timer] = on_found

    def _look_up(self, name: str) -> None:
        found: UnixAccount | str
        try:
            found = look_up_account(name)
        except (KeyError, ValueError):
            found = f"Node {self._node} has no Unix account named {name}. Ask an admin to create it on that machine."
        else:
            if os.geteuid() not in (0, found.uid):
                found = f"Node {self._node} can't run work as {name}, as its worker runs as {sole_user()}, not as root."
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._note, name, found)

    def _note(self, name: str, found: UnixAccount | str) -> None:
        if isinstance(found, UnixAccount):
            self.last_found[name], self._fresh_until[name] = found, self._loop.time() + ACCOUNT_FRESH_S
        for timer, on_found in self._waiting.pop(name).items():
            timer.cancel()
            self._loop.call_soon(on_found, found)
