"""Serves the results that calls have left in its folder, and removes each file once nothing can use it.

| file | is removed when |
|---|---|
| A result | Its client releases it or has gone, or no client was ever told of it |
| A copy of another machine's file | Its source no longer has it |
| An unfinished file | Its writer has gone |
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import redis

from ...events.transport.connection import Link
from ...events.transport.retry import Retrier
from ..access.calls.storage import KEPT_S
from ..access.locate import open_cluster
from ..access.presence import asking_for_clients, clients_present
from ..access.rpc import RpcClient
from ..access.values.folders import UNFINISHED_PREFIX, Folder, place_of_values, remove_abandoned, remove_if_unlocked
from ..access.values.transfer import DEPOSITS, ValueServer, holders_key, released_key

TIDY_EVERY_S = 1.0
CLIENT_AWAY_S = 5.0  # A client that reconnects is absent for a moment.
UNCLAIMED_S = 60.0  # A result is written before the node says whose it is.
KEEPER_IDLE_S = 30.0  # It exits when its folder has been empty and unused for this long.
_NAMES_AT_ONCE = 2000
_FILES_IN_PAUSE = 1000


def keep_values(source: str) -> None:
    """Serve until there is nothing to keep, or the worker closes our stdin. The folder then goes too."""
    folder = Folder(source, place_of_values())
    folder.remove_after_us()
    threading.Thread(target=_exit_with_worker, daemon=True).start()
    remove_abandoned(folder.path.parent)
    link = open_cluster()
    keeper = Keeper(link, folder)
    with ValueServer(link, folder.path) as server:
        for duty in keeper.remove_released, keeper.remove_stale_copies:
            threading.Thread(target=_repeat, args=(link, duty), name=duty.__name__, daemon=True).start()
        used_at = time.monotonic()
        while time.monotonic() - used_at < KEEPER_IDLE_S or not folder.close_if_unused():
            time.sleep(_pause_s(folder.path))
            server.fetched_by.clear()  # Only a client uses it.
            if names := os.listdir(folder.path):
                used_at = time.monotonic()
                keeper.remove_unheld(names)


def _pause_s(folder: Path) -> float:
    """With many files, a look at all of them costs more, so it comes less often."""
    return TIDY_EVERY_S * max(1, len(os.listdir(folder)) / _FILES_IN_PAUSE)


def _exit_with_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _repeat(link: Link, duty: Callable[[], None]) -> None:
    with suppress(FileNotFoundError):  # The folder goes a moment before the process does.
        while True:
            with Retrier(link, background=True):
                duty()


class Keeper:
    def __init__(self, link: Link, folder: Folder) -> None:
        self._link, self._folder = link, folder.path
        self._holders, self._released = holders_key(link.keys, folder.source), released_key(link.keys, folder.source)
        self._unheld_since: dict[str, float] = {}
        self._renewed_at = time.monotonic()

    def remove_released(self) -> None:
        """Wait a moment for clients to release results, and remove those."""
        if first := self._link.call("BLPOP", self._released, TIDY_EVERY_S * 3):
            names = [first[1], *(self._link.call("LPOP", self._released, _NAMES_AT_ONCE) or ())]
            self._remove_results([os.path.basename(name.decode()) for name in names])

    def remove_unheld(self, names: list[str]) -> None:
        for name in names:
            if name.startswith(UNFINISHED_PREFIX):
                remove_if_unlocked(self._folder / name, spared_s=TIDY_EVERY_S)
        try:
            self._remove_results(self._unheld([name for name in names if "." in name and "@" not in name]))
        except redis.RedisError:
            self._unheld_since = {}  # Clients and the worker need time to come back too.

    def _unheld(self, results: list[str]) -> list[str]:
        now, stored = time.monotonic(), self._link.call("HMGET", self._holders, *results) if results else []
        holders = {name: client.decode() for name, client in zip(results, stored, strict=True) if client is not None}
        clients = list(set(holders.values()))
        here = clients_present(clients, self._link.call(*asking_for_clients(self._link.keys, clients)))
        if now - self._renewed_at > KEPT_S / 6:
            self._link.call("EXPIRE", self._holders, KEPT_S)
            self._renewed_at = now
        self._unheld_since = {
            name: self._unheld_since.get(name, now) for name in results if holders.get(name) not in here
        }
        return [
            name
            for name, since in self._unheld_since.items()
            if now - since > (CLIENT_AWAY_S if name in holders else UNCLAIMED_S)
        ]

    def _remove_results(self, names: list[str]) -> None:
        self._remove(names)
        if names:
            self._link.call("HDEL", self._holders, *names)

    def remove_stale_copies(self) -> None:
        """After a pause, ask each source which of the files that we have copies of it still keeps."""
        time.sleep(_pause_s(self._folder))
        by_source: dict[str, list[str]] = {}
        for name, _, source in (each.partition("@") for each in os.listdir(self._folder)):
            if source:
                by_source.setdefault(source, []).append(name)
        with closing(RpcClient(self._link, as_owner=True)) as asker:
            for source, names in by_source.items():
                for first in range(0, len(names), _NAMES_AT_ONCE):
                    asked = names[first : first + _NAMES_AT_ONCE]
                    self._remove([f"{name}@{source}" for name in {*asked} - {*_kept(asker, source, asked)}])

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self._folder / name)


def _kept(asker: RpcClient, source: str, names: list[str]) -> Any:
    """A source that listens and is silent may still have them all. A client that has left may have deposited them."""
    for server in source, DEPOSITS:
        if answer := asker.ask_once(server, {"names": names}):
            return answer.fields.get("kept", names)
        if asker.listeners:
            return names
    return []
