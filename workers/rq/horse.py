"""The process in which RQ jobs run. Unlike RQ's own work horse, it stays for the next job while it is sound."""

import os
import random
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from ..access.calls.wire import Frames, framed
from ..call_process.sources import Sources

GROWTH_BYTES = 64 << 20  # A horse that has grown by more is replaced, so that no leak adds up.
_SOURCES_CHECKED_EVERY_S = 0.5
_OUTPUTS = (1, 2)
_JOB_VARIABLES = ("COHORTQ_JOB", "COHORTQ_ATTEMPT", "RQ_JOB_ID", "RQ_WORKER_ID")

Perform = Callable[..., str | None]  # Runs and records a job. Returns the type of what that raised, if anything.


class Horse:
    """The parent's end."""

    def __init__(self, perform: Perform) -> None:
        self._socket, theirs = socket.socketpair()
        self.pid = os.fork()
        if not self.pid:
            self._socket.close()
            _serve(theirs, perform)
        theirs.close()
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)  # The horse does so too, as either may come first.
        self.exit: tuple[int, int, Any] | None = None  # What `wait4` returned.

    def give(self, *job: object) -> bool:
        """Returns whether it took the job, which it doesn't if it has died or is no longer sound."""
        message = b"." + framed((job, {name: os.environ[name] for name in _JOB_VARIABLES}))
        try:
            sent = socket.send_fds(self._socket, [message], _OUTPUTS)  # Each job has output files of its own.
            if sent < len(message):  # Even an empty send fails if it has already run the job and exited.
                self._socket.sendall(message[sent:])
            return bool(self._socket.recv(1))
        except ConnectionError:
            return False

    def wait(self) -> None:
        """Until it has answered or exited. This consumes nothing, so a signal can interrupt it at any point."""
        select.select([self._socket], [], [])
        if not self.exit and not self._socket.recv(1, socket.MSG_PEEK):
            self.exit = os.wait4(self.pid, 0)

    def answer(self) -> str | None:
        raised: str | None = Frames(self._socket).read()[0]
        return raised

    def kill(self) -> None:
        """With whatever its jobs have left running in its group."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def dismiss(self) -> None:
        if not self.exit:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self._socket.close()


def _serve(parent: socket.socket, perform: Perform) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.register_at_fork(after_in_child=parent.close)  # A job's own fork must not hide this process's death.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        random.seed()
        _take_jobs(parent, perform)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _take_jobs(parent: socket.socket, perform: Perform) -> None:
    process, sources, frames = psutil.Process(), Sources(), Frames(parent)
    most_bytes, directory = process.memory_info().rss + GROWTH_BYTES, os.getcwd()
    checked_at = time.monotonic()
    while outputs := socket.recv_fds(parent, 1, len(_OUTPUTS))[1]:
        for given, number in zip(outputs, _OUTPUTS, strict=True):
            os.dup2(given, number)
            os.close(given)
        [(job, variables)] = frames.read()
        if time.monotonic() - checked_at > _SOURCES_CHECKED_EVERY_S:
            checked_at = time.monotonic()
            if sources.have_changed():
                return
        parent.sendall(b".")
        os.environ.update(variables)
        os.chdir(directory)
        began_ns = time.time_ns()
        raised = perform(*job)
        sources.note_imports(began_ns)
        with suppress(OSError, ValueError, AttributeError):  # A job may have closed or replaced either stream.
            sys.stdout.flush()
            sys.stderr.flush()
        parent.sendall(framed(raised))
        if process.memory_info().rss > most_bytes:
            return
