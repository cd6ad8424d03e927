"""Those who reach into a running command through a tunnel: `run --pty`, `run --stdin`, `exec` and `srun`.

What they start is the guard's child too, so it counts toward the job's limits and ends with it. All that a tunnel needs
is kept here, and the worker only passes frames on. So a caller's process outlasts the worker, as the job does.

Threads move the bytes. Whatever starts or signals a process is left to the guard's main loop, which calls `do_duties`.
"""

import json
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf

from .child import Child
from .descriptors import in_background, wake_guard
from .messages import frames_from, send_frame
from .process_streams import ProcessStreams
from .process_tree import LEFTOVER_GRACE_S, signal_group_and_descendants
from .spawn import Unstartable
from .tunnel import HANG_UP, KEEPALIVE_S, MOST_TUNNELS, Carries, Record, StartRequest, Tunnel

CLAIM_WITHIN_S = 30.0  # How long a job that has its caller's streams waits for that caller.
_GONE = "The command that held its terminal or input has gone."
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)  # Of a caller's record.

Start = Callable[[StartRequest, ProcessStreams], int]  # Starts a process beside the job's, and returns its id.


class Caller:
    """One tunnel, and the process at this end of it."""

    def __init__(self, name: str, tell: Callable[["Caller", Record | None], None]) -> None:
        self.name, self.tunnel, self._tell = name, Tunnel(), tell
        self.connection: socket.socket | None = None  # To the present worker.
        self.streams: ProcessStreams | None = None  # While its process runs.
        self.pid = 0  # Of a process that it has started.
        self.has_asked = False

    def connect(self, connection: socket.socket) -> None:
        self.connection = connection
        in_background(self._listen, connection)
        in_background(self._transmit, connection)

    def hang_up(self) -> None:
        self.tunnel.close()
        self._tell(self, None)

    def _listen(self, connection: socket.socket) -> None:
        try:
            for frame in frames_from(connection):
                if frame == HANG_UP:
                    self.hang_up()
                elif record := self.tunnel.take_frame(frame):
                    self._tell(self, record)
        except ValueError:
            self.hang_up()
        if self.connection is connection:
            self.connection = None

    def _transmit(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # The worker has ended, and the next one will connect anew.
            while frame := self.tunnel.next_frame(KEEPALIVE_S):
                send_frame(connection, frame)
            send_frame(connection, HANG_UP)
            connection.shutdown(socket.SHUT_RDWR)


class Callers:
    """Those of one command. `own_streams` are the command's, if it was submitted with a terminal or stdin."""

    def __init__(self, child: Child, start: Start, node: str, own_streams: ProcessStreams | None) -> None:
        self._child, self._start, self._node, self._own_streams = child, start, node, own_streams
        self._present: dict[str, Caller] = {}
        self._gone: set[str] = set()  # Remembered, so that a late frame can't start a process twice.
        self._processes: dict[int, Caller] = {}
        self._main: Caller | None = None  # The one who has the command's own streams.
        self._news: deque[tuple[Caller, Record | None]] = deque()  # From the threads. None is a hang-up.
        self._claim_by = time.monotonic() + CLAIM_WITHIN_S if own_streams else inf
        self._kill_at: dict[int, float] = {}  # By process.
        self._job_is_ending = self._job_has_ended = False

    @property
    def are_present(self) -> bool:
        return bool(self._present)

    @property
    def are_owed_own_output(self) -> bool:
        return self._claim_by < inf or (self._main is not None and self._main.name in self._present)

    def connect(self, name: str, connection: socket.socket) -> None:
        if not (caller := self._present.get(name)):
            caller = Caller(name, self._tell)
            if name in self._gone:
                caller.tunnel.close()
            else:
                self._present[name] = caller
        caller.connect(connection)

    def drop_unconnected(self) -> None:
        """Hang up on those who went away while there was no worker to notice it."""
        for caller in self._present.values():
            if not caller.connection:
                caller.hang_up()

    def note_exit(self, pid: int, code: int) -> None:
        if (caller := self._processes.pop(pid, None)) and caller.streams:
            caller.streams.note_end(json.dumps([code, None]).encode())
            caller.streams = None

    def note_end_of_job(self, code: int | None) -> None:
        self._job_has_ended = True
        self._kill_at.clear()
        if self._own_streams:
            self._own_streams.note_end(json.dumps([code, None]).encode())
        if self._main:
            self._main.streams = None

    def close(self) -> None:
        for caller in self._present.values():
            caller.tunnel.close()
        if self._own_streams and not self._main:
            self._own_streams.close()

    def next_duty_at(self) -> float:
        return min([self._claim_by, *self._kill_at.values()])

    def do_duties(self) -> None:
        for _ in range(len(self._news)):
            caller, record = self._news.popleft()
            try:
                self._obey(caller, record) if record else self._lose(caller)
            except _MALFORMED:
                caller.hang_up()
        now = time.monotonic()
        if now >= self._claim_by:
            self._claim_by = inf
            self._end_job()
        for pid in [pid for pid, kill_at in self._kill_at.items() if now >= kill_at]:
            del self._kill_at[pid]
            signal_group_and_descendants(pid, signal.SIGKILL)
        if self._child.is_ending and not (self._job_is_ending or self._job_has_ended):
            self._job_is_ending = True
            for caller in self._present.values():  # An interactive shell ignores SIGTERM.
                if caller.streams and caller.streams.is_terminal:
                    self._signal(caller, signal.SIGHUP)

    def _tell(self, caller: Caller, record: Record | None) -> None:
        self._news.append((caller, record))
        wake_guard()

    def _obey(self, caller: Caller, record: Record) -> None:
        if record.carries is Carries.START and not caller.has_asked:
            caller.has_asked = True
            try:
                self._begin(caller, json.loads(record.body))
            except Unstartable as error:
                code, problem = error.args
                caller.tunnel.send(Carries.EXIT, json.dumps([code, f"Node {self._node} can't {problem}"]).encode())
        elif record.carries is Carries.SIGNAL:
            self._signal(caller, signal.Signals[f"SIG{record.body.decode()}"])
        elif record.carries is Carries.WINDOW_SIZE and caller.streams:
            caller.streams.resize(*json.loads(record.body))

    def _begin(self, caller: Caller, request: StartRequest | None) -> None:
        if request is not None:
            streams, caller.pid = self._start_beside(request)
            caller.streams, self._processes[caller.pid] = streams, caller
        elif self._own_streams and self._claim_by < inf:
            streams, caller.pid = self._own_streams, self._child.pid
            self._main, self._claim_by, caller.streams = caller, inf, None if self._job_has_ended else streams
        else:
            raise Unstartable(126, "hand over the job's streams: it has none, or another command has taken them.")
        in_background(streams.carry, caller.tunnel)

    def _start_beside(self, request: StartRequest) -> tuple[ProcessStreams, int]:
        if self._job_has_ended:
            raise Unstartable(126, "start a command in a job that has ended.")
        if len(self._processes) >= MOST_TUNNELS:
            raise Unstartable(126, f"start more than {MOST_TUNNELS} commands at once beside one task.")
        try:
            streams = ProcessStreams(request["terminal"])
            try:
                pid = self._start(request, streams)
            except Exception:
                streams.close()
                raise
        except OSError as error:
            raise Unstartable(126, f"start the command: {error.strerror}.") from None
        streams.close_child_fds()
        return streams, pid

    def _signal(self, caller: Caller, number: int) -> None:
        if caller.streams:  # Otherwise its id may be another process's by now.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(caller.pid, number)

    def _lose(self, caller: Caller) -> None:
        if self._present.get(caller.name) is not caller:
            return
        del self._present[caller.name]
        self._gone.add(caller.name)
        if caller is self._main:
            self._end_job()
        elif caller.streams:
            signal_group_and_descendants(caller.pid, signal.SIGHUP, signal.SIGTERM, signal.SIGCONT)
            self._kill_at[caller.pid] = time.monotonic() + LEFTOVER_GRACE_S

    def _end_job(self) -> None:
        if not self._job_has_ended:
            self._child.hang_up(_GONE, has_terminal=self._own_streams is not None and self._own_streams.is_terminal)
