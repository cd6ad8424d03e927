"""What the node's state machine asks its driver to do. Where an instruction has an answer, that is a method of it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...events.ids import TaskId, WorkloadId
from ...events.log import Ending, Program
from ...events.orders import PrepareOrder, StartOrder

AlarmPurpose = Literal["lease", "time_limit", "probe", "cordon_timeout"]


class Task(NamedTuple):
    """One attempt of one task. Its first two fields are its `TaskId`."""

    workload: WorkloadId
    number: int  # Its index in the workload.
    attempt: int
    program: Program
    each: str | None  # What takes the place of `{}` in its command.
    client: str | None


class StopRequest(NamedTuple):
    """Why a task is to be ended, and how long it has between SIGTERM and SIGKILL."""

    ending: Ending
    grace_s: float
    reason: str | None = None


@dataclass(slots=True, eq=False)
class Launch:
    """One `start` order, from its arrival until each of its tasks is reported. They run in turn, in one slot."""

    order: StartOrder
    tasks: dict[TaskId, Task]  # Those that aren't reported as finished or returned yet, in order.
    rank: int | None  # In a gang.
    zero_resource: bool  # Which kind of slot it takes: see `reports.SlotCounts`.
    has_slot: bool = False
    begun: bool = False
    recalled: bool = False
    running: Task | None = None
    stop_requests: dict[TaskId, StopRequest] = field(default_factory=dict)
    signalled_grace_s: float | None = None  # That of the last `StopProcess`.


class RunTasks(NamedTuple):
    """Run these tasks in turn, and answer with `task_started`, `task_finished` and `tasks_returned`."""

    launch: Launch
    tasks: list[Task]


class Recall(NamedTuple):
    """Begin no more of the launch's tasks, and answer with `tasks_returned` for those that haven't begun."""

    launch: Launch


class StopProcess(NamedTuple):
    """End the running task's processes. Unless they have ended already, it finishes as `stopped`."""

    launch: Launch
    grace_s: float


class Release(NamedTuple):
    """All of the launch's tasks are reported: forget it, and cancel its alarms."""

    launch: Launch


class Alarm(NamedTuple):
    """Answer with `alarm_rang` after a time. It replaces any earlier alarm of the same purpose and launch."""

    purpose: AlarmPurpose
    after_s: float
    launch: Launch | None = None
    task: Task | None = None


class Probe(NamedTuple):
    """Check that the node can write a file and start a process, and answer with `probed`."""


class FindPort(NamedTuple):
    """Find a free port for a gang to meet on, and our address if the order has a `peer`. Answer with `port_found`."""

    order: PrepareOrder


class StartHeartbeats(NamedTuple):
    """The scheduler has accepted the node, and expects its heartbeats from now on."""


class TellOperator(NamedTuple):
    """Write a warning to the worker's log."""

    text: str
    is_incident: bool = False  # It shows in `cohortq status` too.


class EndIncarnation(NamedTuple):
    """Write the last reports, and then either exit or join again as a new incarnation."""

    rejoin: bool


Instruction = (
    RunTasks
    | Recall
    | StopProcess
    | Release
    | Alarm
    | Probe
    | FindPort
    | StartHeartbeats
    | TellOperator
    | EndIncarnation
)
