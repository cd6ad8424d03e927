"""The node worker's end of its guards. A guard whose child has ended waits to run the next one."""

import os
import socket
import subprocess
import sys
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from ....events.errors import Refused
from ... import guard
from ...access.submitter import LIMITS_VARIABLE, parse_limits
from ...guard.messages import ChildSpec, receive_message, send_message
from ...guard.process_tree import LEFTOVER_GRACE_S, descendants
from ..runners.protocol import Exit

GUARD_IDLE_S = 30.0  # A guard that was idle for between one and two of these exits.

# Loads the guard's package by itself, with none of the rest of cohortq.
_BOOT = """import sys
_, folder, node, scratch, output_cap_bytes = sys.argv
sys.path.append(folder)
from guard.main import Guard
Guard(node, scratch, int(output_cap_bytes)).serve()"""


class GuardedProcess:
    """A guard's child. It implements `runners.protocol.Process`."""

    def __init__(self, on_exit: Callable[[Exit], None]) -> None:
        self.on_exit = on_exit
        self.stopping = False
        self.guard: _Guard | None = None  # None once it has ended.

    def stop(self, grace_s: float) -> None:
        self.stopping = True
        if self.guard:
            self.guard.send(float(grace_s))


class _Guard:
    def __init__(self, node: str, scratch: Path, output_cap_bytes: int) -> None:
        self.socket, theirs = socket.socketpair()
        self.child: GuardedProcess | None = None
        self.idle_since = 0.0
        arguments = [os.path.dirname(guard.__path__[0]), node, str(scratch), str(output_cap_bytes)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # A job can read its guard's environment, so that holds only what Python may need in order to start.
                env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                start_new_session=True,  # Ctrl-C is for the worker alone.
            )

    def send(self, message: ChildSpec | float, fds: list[int] | None = None) -> None:
        with suppress(ConnectionError):  # Its death shows when its socket is read.
            send_message(self.socket, message, fds)


class GuardPool:
    def __init__(self, loop: AbstractEventLoop, node: str, scratch: Path, output_cap_bytes: int) -> None:
        self._loop, self._node, self._scratch, self._output_cap_bytes = loop, node, scratch, output_cap_bytes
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
        runs_calls: bool = False,
        fds: Mapping[int, int] | None = None,
    ) -> GuardedProcess:
        """See `runners.protocol.Host.spawn`."""
        child, fds, environment = GuardedProcess(on_exit), fds or {}, dict(environment)
        try:
            limits = parse_limits(environment.pop(LIMITS_VARIABLE, ""))
            chosen = self._idle.pop() if self._idle else self._spawn_guard()
        except Refused as error:
            self._loop.call_soon(on_exit, Exit(126, 0, "unstartable", str(error)))
            return child
        except OSError as error:
            self._loop.call_soon(on_exit, Exit(None, 0, "node_fault", f"Node {self._node} can't start a job: {error}."))
            return child
        chosen.child, child.guard = child, chosen
        spec: ChildSpec = {
            "argv": list(argv),
            "environment": environment,
            "directory": directory,
            "limits": limits,
            "output": output,
            "runs_calls": runs_calls,
            "fd_numbers": list(fds),
        }
        chosen.send(spec, list(fds.values()))
        return child

    def close(self) -> None:
        """Kill what still runs, and wait a moment for that."""
        for each in self._all:
            self._loop.remove_reader(each.socket)
            each.socket.close()
        with suppress(subprocess.TimeoutExpired):
            for each in self._all:
                each.process.wait(LEFTOVER_GRACE_S)

    def _spawn_guard(self) -> _Guard:
        spawned = _Guard(self._node, self._scratch / token_hex(8), self._output_cap_bytes)
        self._all.add(spawned)
        self._loop.add_reader(spawned.socket, self._on_readable, spawned)
        return spawned

    def _on_readable(self, sender: _Guard) -> None:
        outcome, _ = receive_message(sender.socket)
        child, sender.child = sender.child, None
        if outcome:
            sender.idle_since = self._loop.time()
            self._idle.append(sender)
            self._retirement = self._retirement or self._loop.call_later(GUARD_IDLE_S, self._retire)
        else:
            if child:
                _kill_session(sender.process.pid)
            self._forget(sender)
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
    """Kill what a dead guard has left: the processes of its session, and their descendants."""
    import psutil

    leftovers = []
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                leftovers += [pid, *descendants(pid)]
    for pid in leftovers:
        with suppress(psutil.Error):
            psutil.Process(pid).kill()
