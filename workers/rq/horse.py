"""A horse, which is RQ's word for the process in which a job's own code runs, and how a slot talks to it."""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from ..access.calls.wire import Frames, framed
from ..call_process.leftovers import Leftovers
from ..call_process.sources import Sources
from .fork_server import ForkServer
from .tickets import Fields

GROWTH_BYTES = 64 << 20  # A reused horse that has grown by more is replaced, so that no leak adds up.
_SOURCES_CHECKED_EVERY_S = 0.5
_PID_BYTES = 4  # A horse takes a job by sending its process id.
_JOB_VARIABLES = ("COHORTQ_JOB", "COHORTQ_ATTEMPT", "RQ_JOB_ID", "RQ_WORKER_ID")


class Assignment(NamedTuple):
    """A job for a horse to run, as plain values."""

    ticket_id: str
    grant: int
    job_id: str
    fields: Fields
    execution_id: str
    began_at: float


class HorseReport(NamedTuple):
    """What a horse says once a job has ended."""

    failure: str | None = None  # Why RQ didn't record the job as finished.
    left_to_slot: bool = False  # Whether the job succeeded, and the slot is to record that.
    result: bytes | None = None  # If so, its serialized return value, unless it returned None.


class Horse:
    """The slot's end."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._socket = server.connect()
        self._frames = Frames(self._socket)
        self.pid = 0  # Known once it has taken a job.
        self.report: HorseReport | None = None  # On its latest job.
        self.goes_on = False  # Whether it said, with that report, that it stays for another job.
        self.status: int | None = None  # Its wait status, once it has exited.

    def give(self, assignment: Assignment) -> bool:
        """Send it a job, and return whether it took it. It doesn't if it has died, or must not be reused."""
        self.report, self.goes_on = None, False
        message = framed((tuple(assignment), {name: os.environ[name] for name in _JOB_VARIABLES}))
        try:
            self._socket.sendall(message)
            pid = self._socket.recv(_PID_BYTES, socket.MSG_WAITALL)
        except ConnectionError:
            return False
        self.pid = int.from_bytes(pid) or self.pid
        return bool(pid)

    def wait(self) -> None:
        """Block until it has set `report` or `status`. RQ interrupts this with SIGALRM, and then calls it again."""
        if self.report or self.status is not None:
            return
        select.select([self._socket], [], [])
        if not self._socket.recv(1, socket.MSG_PEEK):
            self._server.await_an_exit()
        signal.alarm(0)  # Nothing has been read so far. From here on, an interruption would lose what was.
        if reports := self._frames.read():
            [(report, self.goes_on)] = reports
            self.report = HorseReport(*report)
        else:
            self.status = self._server.wait(self.pid)

    def kill(self) -> None:
        """Kill its process group. The fork server ends any descendant that has left the group."""
        if self.pid and self.status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def dismiss(self) -> None:
        """End it, and wait until its descendants have ended too."""
        self.kill()
        self._socket.close()
        if self.pid and self.status is None:
            self.status = self._server.wait(self.pid)


def serve_jobs(slot: socket.socket, perform: Callable[[Assignment], HorseReport], *, reuse: bool) -> None:
    """The horse's end: run one job or, with `reuse`, one after another for as long as this process is fit to."""
    os.register_at_fork(after_in_child=slot.close)  # A job's own fork must not report, or hide this process's death.
    reused = _Reuse() if reuse else None
    for assignment in _assignments(slot):
        if reused and not reused.prepare_for(assignment):
            return
        slot.sendall(os.getpid().to_bytes(_PID_BYTES))
        report = perform(assignment)
        goes_on = bool(reused and not report.failure and reused.can_go_on())  # A failure may leave anything half done.
        with suppress(OSError, ValueError, AttributeError):  # A job may have closed or replaced either stream.
            sys.stdout.flush()
            sys.stderr.flush()
        slot.sendall(framed((tuple(report), goes_on)))
        if not goes_on:
            return


def _assignments(slot: socket.socket) -> Iterator[Assignment]:
    """Receive each job, and take on its environment variables."""
    frames = Frames(slot)
    while messages := frames.read():
        [(assignment, variables)] = messages
        for name, value in variables.items():
            os.environ[name] = value
        yield Assignment(*assignment)


class _Reuse:
    """What a horse does between jobs when it runs more than one."""

    def __init__(self) -> None:
        self._leftovers = Leftovers(guard=os.getppid())
        self._process, self._sources, self._directory = psutil.Process(), Sources(), os.getcwd()
        self._most_bytes = self._process.memory_info().rss + GROWTH_BYTES
        self._grant: int | None = None
        self._checked_at = time.monotonic()
        self._began_ns = 0

    def prepare_for(self, assignment: Assignment) -> bool:
        """Return False if code that this process has imported was edited since, so that the job needs a new one.

        The jobs of one grant were all enqueued before its first began, so they share a check if they are quick.
        """
        if assignment.grant != self._grant or time.monotonic() - self._checked_at > _SOURCES_CHECKED_EVERY_S:
            if self._grant is not None and self._sources.have_changed():
                return False
            self._grant, self._checked_at = assignment.grant, time.monotonic()
        os.chdir(self._directory)
        self._began_ns = time.time_ns()
        return True

    def can_go_on(self) -> bool:
        """After a job: return False if this process has grown too much, or must exit so that its descendants end."""
        self._sources.note_imports(self._began_ns)
        return self._process.memory_info().rss <= self._most_bytes and not self._leftovers.exist()
