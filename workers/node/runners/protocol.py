"""How a kind of work runs on a node.

The node owns the protocol: time limits, leases, stops, memory and reports. A runner only gets a slot's tasks into
processes, and says what became of each. Everything here is called on the node's event loop, and must not block it.
"""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any, NamedTuple, Protocol, TypeVar

from ....events.errors import CohortqError
from ....events.log import Ending
from ....events.orders import StartOrder
from ....events.transport.connection import Command, Link
from ....services.node.instructions import Task

T = TypeVar("T")


class Exit(NamedTuple):
    """The end of a process and of all its descendants. Pass its fields on to `Slot.finished`."""

    code: int | None  # 128 + n after signal n.
    seconds: float
    # None if it ended by itself, `stopped` if it was told to, `lost` if its guard was killed, and
    # `unstartable` or `node_fault` if it never ran.
    ending: Ending | None = None
    reason: str | None = None


class Process(Protocol):
    """A child under a guard, which ends its whole tree when it exits, is stopped, or the node worker dies."""

    stopping: bool  # Whether `stop` was called.

    def stop(self, grace_s: float) -> None:
        """SIGTERM, and SIGKILL after the grace. Its `on_exit` follows. It does nothing once the process has ended."""


class Slot(Protocol):
    """One grant's tasks, to run one at a time and in order. Each must end in one `finished` or one `returned`."""

    order: StartOrder
    tasks: list[Task]
    # Set this before `started`. The node measures it against the memory limit, and stops it on a timeout or an order,
    # but only after a `recall`, once the task to be stopped is the slot's last.
    process: Process | None

    def started(self, task: Task) -> None:
        """Its time limit runs from now."""

    def finished(
        self, task: Task, code: int | None, seconds: float, ending: Ending | None = None, reason: str | None = None
    ) -> None:
        """Give `stopped` for any stop: the node knows its cause. After the last task, other work gets the GPUs."""

    def returned(self, tasks: Sequence[Task]) -> None:
        """These never began, and never will here."""

    def environment(self, task: Task, submitted: Mapping[str, str] | None) -> dict[str, str]:
        """A task's whole environment, given its submitter's."""

    def output(self, task: Task) -> str:
        """The path, less `.out` and `.err`, from which `logs` serves the attempt. Its folder may not exist yet."""


class Host(Protocol):
    """What the node does for its runners. It reads and writes Redis for jobs, as only RQ jobs get the password."""

    name: str
    loop: AbstractEventLoop  # For pipes (`add_reader`), timers, and results from threads.
    link: Link  # For a runner's own threads, such as one that blocks on a stream.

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
    ) -> Process:
        """Start a process, in a scratch folder if there is no directory. `on_exit` is called once, and later.

        `fds` gives the child copies of our descriptors, by its own numbers (3 to 5), so close yours afterwards. Its
        stdout and stderr go to `output` (see `Slot.output`), and its stdin is /dev/null.
        One that `runs_calls` names another output for each call, with `call_process.prints`. The environment's
        `LIMITS_VARIABLE` sets its umask and limits, and isn't passed on.
        """

    def fetch(self, commands: Sequence[Command], on_replies: Callable[[list[Any]], None]) -> None:
        """Read from Redis in one round trip, waiting out any outage. A command that fails replies with its error."""

    def transfer(self, move: Callable[[Event], T], on_done: Callable[[T | CohortqError], None]) -> None:
        """Run a large upload or download in a thread, and call back with what it returns or raises."""

    def write(self, *commands: Command) -> None:
        """Write once, ahead of the next reports, so call it before `finished`. A command can't be a script."""


class Runner(Protocol):
    def run(self, slot: Slot) -> None:
        """Begin the slot's tasks."""

    def recall(self, slot: Slot) -> None:
        """Return the tasks that haven't begun, now or very soon, even while one runs. It comes at most once a slot."""

    def close(self) -> None:
        """The incarnation is over, and no slot is left. Stop idle processes and threads. It isn't used again."""
