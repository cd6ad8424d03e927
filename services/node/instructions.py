"""What the node's state machine asks of the world around it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...events.log import Ending, Program
from ...events.orders import PrepareOrder, StartOrder

TaskId = tuple[str, int]
Purpose = Literal["lease", "limit", "probe", "patience"]


class Task(NamedTuple):
    workload: str
    number: int  # Its index in the workload.
    attempt: int
    program: Program
    each: str | None
    client: str | None


class StopRequest(NamedTuple):
    """Why a task is to be ended, and how gently."""

    ending: Ending
    grace_s: float
    reason: str | None = None


@dataclass(slots=True, eq=False)
class Work:
    """One `start` order, from its arrival until each of its tasks is reported."""

    order: StartOrder
    tasks: dict[TaskId, Task]  # The unreported, in order.
    rank: int | None
    weightless: bool
    has_slot: bool = False
    begun: bool = False
    recalled: bool = False
    running: Task | None = None
    stop_requests: dict[TaskId, StopRequest] = field(default_factory=dict)
    signalled_grace_s: float | None = None


class RunTasks(NamedTuple):
    """Begin these tasks, and answer with `task_started`, `task_finished` and `tasks_returned`."""

    work: Work
    tasks: list[Task]


class Recall(NamedTuple):
    """Answer with `tasks_returned` for those that haven't begun."""

    work: Work


class Signal(NamedTuple):
    """End the running task's processes. Unless they have ended already, it finishes as `stopped`."""

    work: Work
    grace_s: float


class Release(NamedTuple):
    """The slot is done with, and so are its alarms."""

    work: Work


class Alarm(NamedTuple):
    """Answer with `alarm_rang`. It takes the place of any earlier alarm of this purpose and work."""

    purpose: Purpose
    after_s: float
    work: Work | None = None
    task: Task | None = None


class Probe(NamedTuple):
    """Write a file and start a process, and answer with `probed`."""


class FindPort(NamedTuple):
    """Answer with `port_found`."""

    order: PrepareOrder


class Beat(NamedTuple):
    """Start the heartbeats."""


class Say(NamedTuple):
    """Tell the operator."""

    text: str
    is_incident: bool = False  # It shows in `cohortq status` too.


class End(NamedTuple):
    """The incarnation is over, once its last reports are written."""

    rejoin: bool


Instruction = RunTasks | Recall | Signal | Release | Alarm | Probe | FindPort | Beat | Say | End
