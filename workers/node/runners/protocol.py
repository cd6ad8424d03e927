"""How a kind of work runs on a node.

The node and its guards see to time limits, leases, stops, memory and reports. A runner only gets a slot's tasks into
processes, and says what became of each. Everything here is called on the node's event loop, and must not block it.
"""

import socket
from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any, Protocol, TypeVar

from ....events.errors import CohortqError
from ....events.log import Ending
from ....events.orders import StartOrder
from ....events.transport.connection import Command, Link
from ....events.values.used import Used
from ....services.node.instructions import CommandRecord, Task
from ...guard.messages import CommandExtras, CommandTerms
from ..keepers import Keepers
from ..processes.exits import Exit
from ..processes.use import ProcessUse

T = TypeVar("T")


class Process(Protocol):
    """A child under a guard, which ends its whole tree when it exits or is stopped."""

    stopping: bool  # Whether `stop` was called.
    use: ProcessUse

    def stop(self, grace_s: float, *, warn: bool = False) -> None:
        """Send SIGTERM, and SIGKILL after the grace. Its `on_exit` follows. It does nothing to an ended process.

        With `warn`, a command that has a warning signal gets that in the place of SIGTERM.
        """

    def send_signal(self, name: str, *, all_processes: bool) -> None:
        """Send a signal, such as "USR1", to it or to its whole tree. It does nothing to an ended process."""

    def limit_time(self, time_s: float) -> None:
        """Change a command's time limit, which counts from its start."""

    def measure(self, gpu_memory_bytes: int | None, gpu_busy: float | None) -> None:
        """Add a reading of its GPUs to what it has used, and have `use` brought up to date soon."""

    def connect_caller(self, name: str, connection: socket.socket) -> None:
        """Hand a command's guard the socket of a tunnel, and close it here."""

    def drop_unconnected_callers(self) -> None:
        """Tell a command's guard that the callers whom this worker hasn't connected have gone."""

    def charge_task(self) -> Used | None:
        """What to report as used by a task of it that has just ended."""

    def forget(self) -> None:
        """Drop the record of a command that has ended, once Redis has its report. Calling it again does nothing."""


class Slot(Protocol):
    """One grant's tasks, to run one at a time and in order. Each must end in one `finished` or one `returned`."""

    order: StartOrder
    tasks: list[Task]
    # Set this before `started`. The node stops it on a timeout or an order, but only after a `recall`, once the task to
    # be stopped is the slot's last.
    process: Process | None

    def started(self, task: Task) -> None:
        """Report that a task has begun. Its time limit runs from now."""

    def finished(
        self, task: Task, code: int | None, seconds: float, ending: Ending | None = None, reason: str | None = None
    ) -> None:
        """Report a task's end. After the slot's last, other work gets its GPUs.

        Give `stopped` for any stop, as the node knows its cause.
        """

    def returned(self, tasks: Sequence[Task]) -> None:
        """Report that these tasks never began, and never will here."""

    def environment(
        self, inherited: Mapping[str, str] | None, given: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """The environment of the slot's tasks, from their submitter's. Add each one's `task_environment` to it."""

    def command(self, task: Task) -> tuple[CommandRecord, CommandTerms]:
        """What `Host.spawn` needs in order to let a command outlast its worker."""

    def output(self, task: Task) -> str:
        """The path, less `.out` and `.err`, from which `logs` serves the attempt. Its folder may not exist yet."""


class Host(Protocol):
    """What the node does for its runners. It reads and writes Redis for jobs, among their owners' keys."""

    name: str
    loop: AbstractEventLoop  # For pipes (`add_reader`), timers, and results from threads.
    keepers: Keepers
    link: Link  # For a runner's own threads, such as one that blocks on a stream.

    def spawn(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        directory: str | None,
        on_exit: Callable[[Exit], None],
        *,
        owner: str | None = None,
        variables: Mapping[str, str] | None = None,
        output: str | None = None,
        memory_bytes: int | None = None,
        runs_calls: bool = False,
        fds: Mapping[int, int] | None = None,
        command: tuple[CommandRecord, CommandTerms] | None = None,
        extras: CommandExtras | None = None,
    ) -> Process:
        """Start a process, in a scratch folder if there is no directory. `on_exit` is called once, and later.

        It runs as `owner`, which must be that of the slot's order. With none, it runs as the worker's user.

        `fds` gives the child copies of our descriptors, by its own numbers (3 to 5), so close yours afterwards. Its
        stdout and stderr go to `output` (see `Slot.output`), and its stdin is /dev/null.
        One that `runs_calls` names another output for each call, with `call_process.prints`, and its guard
        sends a copy of that output to the socket that `fds` has under `ECHO_FD`. The environment's
        `LIMITS_VARIABLE` sets its umask and limits, and isn't passed on. `variables` are added to the environment:
        put there what differs from task to task, as a guard isn't sent the same environment twice in a row.

        The process is killed if it holds more than `memory_bytes`. It is killed when the worker ends too, unless it is
        a `command`: then a later worker can adopt it, and its guard enforces its time limit.
        """

    def fetch(self, commands: Sequence[Command], on_replies: Callable[[list[Any]], None]) -> None:
        """Read from Redis in one round trip, waiting out any outage. A command that fails replies with its error."""

    def transfer(self, move: Callable[[Event], T], on_done: Callable[[T | CohortqError], None]) -> None:
        """Run a long read in a thread, and call back with what it returns or raises."""

    def write(self, *commands: Command) -> None:
        """Write once, ahead of the next reports, so call it before `finished`. A command can't be a script."""


class Runner(Protocol):
    def run(self, slot: Slot) -> None:
        """Begin the slot's tasks."""

    def recall(self, slot: Slot) -> None:
        """Return the tasks that haven't begun, now or very soon, even while one runs. It comes at most once a slot."""

    def close(self) -> None:
        """The incarnation is over, and no slot is left. Stop idle processes and threads. It isn't used again."""
