"""The node worker's end of its guards. One that is idle serves the next process."""

import os
import socket
import subprocess
import sys
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from ..runners.protocol import Exit
from . import guard_main

GUARD_IDLE_S = 30.0  # A guard that was idle for between one and two of these exits.


class GuardedProcess:
    """A `runners.Process`."""

    def __init__(self, on_exit: Callable[[Exit], None]) -> None:
        self.on_exit = on_exit
        self.stopping = False
        self.guard: _Guard | None = None  # Only while it lives.

    def stop(self, grace_s: float) -> None:
        self.stopping = True
        if self.guard:
            self.guard.send(float(grace_s))


class _Guard:
    def __init__(self, node: str, scratch: Path) -> None:
        self.socket, theirs = socket.socketpair()
        self.child: GuardedProcess | None = None
        self.idle_since = 0.0
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", guard_main.__file__, node, str(scratch)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # A job can read its guard's environment, so that holds only what Python may need in order to start.
                env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                start_new_session=True,  # Ctrl-C is for the worker alone.
            )

    def send(self, message: object, fds: list[int] | None = None) -> None:
        with suppress(ConnectionError):  # Its death shows when its socket is read.
            guard_main.send_message(self.socket, message, fds)


class GuardPool:
    def __init__(self, loop: AbstractEventLoop, node: str, scratch: Path) -> None:
        self._loop, self._node, self._scratch = loop, node, scratch
        self._all: set[_Guard] = set()
        self._idle: list[_Guard] = []
        self._retirement: TimerHandle | None = None

    def spawn(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        directory: str | None,
        on_exit: Callable[[Exit], None],
        *,
        output: str | None = None,
        fds: Mapping[int, int] | None = None,
    ) -> GuardedProcess:
        child, fds = GuardedProcess(on_exit), fds or {}
        try:
            chosen = self._idle.pop() if self._idle else self._spawn_guard()
        except OSError as error:
            self._loop.call_soon(on_exit, Exit(None, 0, "node_fault", f"Node {self._node} can't start a job: {error}."))
            return child
        chosen.child, child.guard = child, chosen
        chosen.send((list(argv), dict(environment), directory, output, list(fds)), list(fds.values()))
        return child

    def close(self) -> None:
        """Kill what still runs, and wait a moment for that."""
        for each in self._all:
            self._loop.remove_reader(each.socket)
            each.socket.close()
        with suppress(subprocess.TimeoutExpired):
            for each in self._all:
                each.process.wait(guard_main.LEFTOVER_GRACE_S)

    def _spawn_guard(self) -> _Guard:
        spawned = _Guard(self._node, self._scratch / token_hex(8))
        self._all.add(spawned)
        self._loop.add_reader(spawned.socket, self._hear, spawned)
        return spawned

    def _hear(self, speaker: _Guard) -> None:
        outcome, _ = guard_main.receive_message(speaker.socket)
        child, speaker.child = speaker.child, None
        if outcome:
            speaker.idle_since = self._loop.time()
            self._idle.append(speaker)
            self._retirement = self._retirement or self._loop.call_later(GUARD_IDLE_S, self._retire)
        else:
            if child:
                _kill_session(speaker.process.pid)
            self._forget(speaker)
        if child:
            child.guard = None
            child.on_exit(Exit(*outcome) if outcome else Exit(None, 0, "lost", "Its guard process was killed."))

    def _retire(self) -> None:
        while self._idle and self._loop.time() - self._idle[0].idle_since >= GUARD_IDLE_S:
            self._idle.pop(0).socket.shutdown(socket.SHUT_WR)
        self._retirement = self._loop.call_later(GUARD_IDLE_S, self._retire) if self._idle else None

    def _forget(self, dead: _Guard) -> None:
        self._loop.remove_reader(dead.socket)
        dead.socket.close()
        dead.process.wait()
        self._all.remove(dead)
        if dead in self._idle:
            self._idle.remove(dead)


def _kill_session(leader: int) -> None:
    """What a dead guard leaves is still in its session, or descends from something that is."""
    import psutil

    doomed = []
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                doomed += [pid, *guard_main.descendants(pid)]
    for pid in doomed:
        with suppress(psutil.Error):
            psutil.Process(pid).kill()
