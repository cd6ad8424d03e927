"""Starting the keeper of each user's large values on this node, when that user's calls first need it."""

import logging
import os
import socket
import subprocess
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...events.transport.connection import Command
from ...events.transport.keys import Keys
from ..access.calls.storage import KEPT_S
from ..access.calls.wire import CallResult
from ..access.unix_users import UnixAccount
from ..access.values.folders import KEEPER_VARIABLE, PLACE_VARIABLE, new_source, place_of_values, wake_up_address
from ..access.values.references import OUTLINE_MARK, files_in
from ..access.values.transfer import holders_key

RESTART_S = 1.0
_NEEDED_S = 10.0  # A keeper that ends this soon after it was needed is started again.

logger = logging.getLogger("cohortq.node")


class Keepers:
    """Use it on the event loop. A keeper exits when it has nothing left to keep, or when the worker does."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        accounts: Mapping[str, UnixAccount],
        way_to_cluster: Callable[[str | None], dict[str, str]],
    ) -> None:
        self._loop, self._accounts, self._way_to_cluster = loop, accounts, way_to_cluster
        self._sources: dict[str | None, str] = {}
        self._wake_ups: list[socket.socket] = []
        self._running: dict[str | None, subprocess.Popen[bytes]] = {}
        self._needed_at: dict[str | None, float] = {}

    def variables(self, owner: str | None) -> dict[str, str]:
        """What tells an owner's call processes where to leave their large values."""
        if owner not in self._sources:
            self._sources[owner] = new_source("keeper")
            with suppress(OSError):  # Only Linux has such sockets. A large result starts the keeper too.
                self._await_wake_ups(owner)
        return {PLACE_VARIABLE: place_of_values(), KEEPER_VARIABLE: self._sources[owner]}

    def claims(self, keys: Keys, client: str | None, results: list[CallResult]) -> list[Command]:
        """The commands that tell the keeper whose the large results are. Write them ahead of the results."""
        names: list[str] = []
        for result in results:
            if result[3].startswith(OUTLINE_MARK):
                with suppress(ValueError):
                    names += (file.name for file in files_in(result[3]))
        if not names:
            return []
        self._need(keys.owner)
        key = holders_key(keys, self._sources[keys.owner])
        return [*(("HSET", key, name, client or "") for name in names), ("EXPIRE", key, KEPT_S)]

    def close(self) -> None:
        self._needed_at.clear()
        for wake_up in self._wake_ups:
            self._loop.remove_reader(wake_up)
            wake_up.close()
        for process in self._running.values():
            _hang_up(process)

    def _await_wake_ups(self, owner: str | None) -> None:
        """A call process sends one when it first uses the keeper's folder."""

        def woken() -> None:
            wake_up.recv(1)
            self._need(owner)

        self._wake_ups.append(wake_up := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        wake_up.bind(wake_up_address(self._sources[owner]))
        self._loop.add_reader(wake_up, woken)

    def _need(self, owner: str | None) -> None:
        self._needed_at[owner] = self._loop.time()
        self._start_if_needed(owner)

    def _start_if_needed(self, owner: str | None) -> None:
        needed_at = self._needed_at.get(owner)
        if owner in self._running or needed_at is None or self._loop.time() > needed_at + _NEEDED_S:
            return
        try:
            process = self._running[owner] = self._start(owner)
        except OSError as error:
            logger.error("Can't start the keeper of %s large values: %s", f"{owner}'s" if owner else "the", error)
            return

        def await_exit() -> None:
            process.wait()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._exited, owner)

        threading.Thread(target=await_exit, name="cohortq_keeper", daemon=True).start()

    def _start(self, owner: str | None) -> subprocess.Popen[bytes]:
        """It needs no guard, as it runs none of the user's code. It gets nothing of ours that its owner mustn't see."""
        as_owner: dict[str, Any] = {}
        if owner and os.geteuid() == 0:
            account = self._accounts[owner]
            as_owner = {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
        to_our_code = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        return subprocess.Popen(
            [sys.executable, "-Pm", "cohortq.workers.keeper", self._sources[owner]],
            env=self._way_to_cluster(owner) | self.variables(owner) | to_our_code,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if owner else None,
            start_new_session=True,
            **as_owner,
        )

    def _exited(self, owner: str | None) -> None:
        _hang_up(process := self._running.pop(owner))
        if process.returncode:
            whose = f"{owner}'s" if owner else "the"
            logger.warning("The keeper of %s large values exited with code %d.", whose, process.returncode)
        self._loop.call_later(RESTART_S, self._start_if_needed, owner)


def _hang_up(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    process.stdin.close()
