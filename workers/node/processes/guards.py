"""The node worker's handles on one guard, and on one child of it."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import orjson
import psutil

from ....events.values.used import Used
from ....services.node.instructions import CommandRecord
from ... import guard as guard_package
from ...access.unix_users import UnixAccount
from ...guard.journal import append_line, open_journal
from ...guard.messages import (
    AdoptMessage,
    CallerMessage,
    DropCallersMessage,
    LimitMessage,
    MeasureMessage,
    SignalMessage,
    StopMessage,
    send_json,
)
from ...guard.owner import OwnerSpec
from ...guard.process_tree import descendants
from .exits import Exit
from .guard_folder import GuardFolder
from .use import ProcessUse

# Loads the guard's package by itself, with none of the rest of cohortq.
_BOOT = """import json, sys
_, folder, node, stem, listener, scratch, output_cap_bytes, owner = sys.argv
sys.path.append(folder)
from guard.main import Guard
Guard(node, stem, int(listener), scratch, int(output_cap_bytes), json.loads(owner)).serve()"""


class GuardHandle:
    """A guard that this worker has started or adopted. One that was adopted exits with its command.

    For a guard that has a warden, `pid` and `process` are the warden's.
    """

    def __init__(self, stem: str, connection: socket.socket | None, pid: int) -> None:
        self.stem, self.pid = stem, pid
        self.connection = connection  # None once the guard has ended.
        self.process: subprocess.Popen[bytes] | None = None  # None if it was adopted.
        self.child: GuardedProcess | None = None
        self.environment: dict[str, str] | None = None  # The last that it was sent, which it keeps for more children.
        self.account: UnixAccount | None = None  # The one user whom it serves, on a shared cluster.
        self.idle_since = 0.0
        self.recorded = 0  # How many commands its journal has,
        self.unreported = 0  # and how many of those Redis doesn't know to have ended.
        self._journal: int | None = None

    @classmethod
    def start(
        cls, folder: GuardFolder, node: str, scratch: Path, output_cap_bytes: int, owner: OwnerSpec | None
    ) -> Self:
        """Its named socket is made here, so that a later worker can connect even before the guard has loaded."""
        stem = folder.new_stem()
        try:
            with folder.listen(stem) as listener:
                ours, theirs = socket.socketpair()
                package_folder = os.path.dirname(guard_package.__path__[0])
                arguments = package_folder, node, stem, listener.fileno(), scratch, output_cap_bytes, json.dumps(owner)
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, *map(str, arguments)],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        pass_fds=[listener.fileno()],
                        cwd="/",
                        # A job can read its guard's environment, so that holds only what Python may need to start.
                        env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                        start_new_session=True,  # Ctrl-C is for the worker alone.
                    )
        except OSError:
            folder.remove(stem)
            raise
        started = cls(stem, ours, process.pid)
        started.process = process
        return started

    def say(
        self, message: StopMessage | SignalMessage | LimitMessage | AdoptMessage | MeasureMessage | DropCallersMessage
    ) -> None:
        """Send a message. If the guard has left so many unread that this would block the node, its job is killed."""
        try:
            if self.connection:
                send_json(self.connection, orjson.dumps(message), socket.MSG_DONTWAIT)
        except ConnectionError:
            pass  # Its death shows when its socket is read.
        except BlockingIOError:
            self.kill_leftovers()

    def record(self, command: CommandRecord) -> None:
        """Write in the journal that a command is about to begin."""
        if self._journal is None:
            self._journal = open_journal(self.stem)
        append_line(self._journal, orjson.dumps({"began": command, "guard": self.pid}))
        self.recorded += 1
        self.unreported += 1

    def empty_journal(self) -> None:
        if self._journal is not None:
            with suppress(OSError):  # Entries that stay do no harm: the scheduler drops a repeated report.
                os.ftruncate(self._journal, 0)
        self.recorded = 0

    def retire(self) -> None:
        """Have an idle guard exit."""
        if self.connection:
            self.connection.shutdown(socket.SHUT_WR)

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        if self._journal is not None:
            os.close(self._journal)
        self.connection = self._journal = None

    def kill_leftovers(self) -> None:
        """Kill what a guard that has just died has left: the processes of its session, and their descendants.

        A warden is spared, as it does the same, and also finds those that have left the session.
        """
        leftovers = set()
        for pid in psutil.pids():
            with suppress(OSError):
                if os.getsid(pid) == self.pid:
                    leftovers |= {pid, *descendants(pid)}
        for pid in leftovers - {self.pid}:
            with suppress(psutil.Error):
                psutil.Process(pid).kill()


class GuardedProcess:
    """A guard's child. It implements `runners.protocol.Process`."""

    def __init__(self, on_exit: Callable[[Exit], None]) -> None:
        self.on_exit = on_exit
        self.stopping = False
        self.guard: GuardHandle | None = None  # None once it has ended.
        self.time_s: float | None = None  # The time limit that its guard is known to have.
        self.on_reported: Callable[[], None] | None = None  # Set while its guard's journal must keep it.
        self.use = ProcessUse()

    def stop(self, grace_s: float, *, warn: bool = False) -> None:
        self.stopping = True
        if self.guard:
            self.guard.say({"say": "stop", "grace_s": grace_s, "warn": warn})

    def send_signal(self, name: str, *, all_processes: bool) -> None:
        if self.guard:
            self.guard.say({"say": "signal", "name": name, "all_processes": all_processes})

    def limit_time(self, time_s: float) -> None:
        if self.guard and time_s != self.time_s:
            self.time_s = time_s
            self.guard.say({"say": "limit", "time_s": time_s})

    def measure(self, gpu_memory_bytes: int | None, gpu_busy: float | None) -> None:
        if self.guard and not self.use.is_asked:  # Or questions to a paused guard would fill its socket, and block us.
            self.use.is_asked = True
            self.guard.say({"say": "measure", "gpu_memory_bytes": gpu_memory_bytes, "gpu_busy": gpu_busy})

    def connect_caller(self, name: str, connection: socket.socket) -> None:
        message: CallerMessage = {"say": "caller", "name": name}
        with connection, suppress(OSError):  # The caller's next frame tries again.
            if self.guard and self.guard.connection:
                send_json(self.guard.connection, orjson.dumps(message), socket.MSG_DONTWAIT, [connection.fileno()])

    def drop_unconnected_callers(self) -> None:
        if self.guard:
            self.guard.say({"say": "drop_unconnected_callers"})

    def charge_task(self) -> Used | None:
        return self.use.charge_while_warm(self.guard.pid) if self.guard else self.use.charge_at_exit()

    def forget(self) -> None:
        on_reported, self.on_reported = self.on_reported, None
        if on_reported:
            on_reported()
