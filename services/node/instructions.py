"""What the node's state machine asks its driver to do. The driver answers by calling the machine's methods."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NotRequired, TypedDict

from ...events.ids import GrantId, TaskId, WorkloadId
from ...events.log import Ending
from ...events.orders import PrepareOrder, StartOrder
from ...events.values.amounts import Amounts
from ...events.workload_specs import Program

AlarmPurpose = Literal["lease", "probe", "accounts", "cordon_timeout", "drain_timeout"]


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
    warn: bool = False  # Whether a command's warning signal takes the place of SIGTERM.


class CommandRecord(TypedDict):
    """What is stored of a command before it begins, so that a later worker can adopt it.

    Workers of other versions read it: see `guard.messages.GUARD_PROTOCOL` before you change it.
    """

    grant: GrantId
    workload: WorkloadId
    index: int
    attempt: int
    rank: int | None
    amounts: Amounts
    devices: list[int]
    grace_s: float
    owner: NotRequired[str]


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
    adopted: bool = False  # An earlier worker began its one task.
    discarded: bool = False  # The scheduler has given it up, so it is killed, and nothing of it is reported.
    running: Task | None = None
    stop_requests: dict[TaskId, StopRequest] = field(default_factory=dict)
    signalled_grace_s: float | None = None  # That of the last `StopProcess`.
    changed_time_s: dict[WorkloadId, float] = field(default_factory=dict)  # From `limit` orders.

    def time_limit_s(self, task: Task) -> float | None:
        return self.changed_time_s.get(task.workload, self.order["time_s"])

    def record(self, task: Task) -> CommandRecord:
        record: CommandRecord = {
            "grant": self.order["grant"],
            "workload": task.workload,
            "index": task.number,
            "attempt": task.attempt,
            "rank": self.rank,
            "amounts": self.order["amounts"],
            "devices": self.order["devices"],
            "grace_s": self.order["grace_s"],
        }
        if "owner" in self.order:
            record["owner"] = self.order["owner"]
        return record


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
    warn: bool = False


class SignalProcess(NamedTuple):
    """Send a signal to the running task's main process, or to all of its processes."""

    launch: Launch
    task: Task
    signal: str
    all_processes: bool


class LimitTime(NamedTuple):
    """End the running task once it has run this long since its start. This replaces any earlier limit.

    Answer with `time_ran_out` then, or end it with no further instruction, and have it finish as `timeout`.
    """

    launch: Launch
    task: Task
    time_s: float


class Release(NamedTuple):
    """All of the launch's tasks are reported: forget it, and cancel its alarms."""

    launch: Launch


class Alarm(NamedTuple):
    """Answer with `alarm_rang` after a time. It replaces any earlier alarm of the same purpose and launch."""

    purpose: AlarmPurpose
    after_s: float
    launch: Launch | None = None


class Probe(NamedTuple):
    """Check that the node can write a file and start a process, and answer with `probed`."""


class LookUpAccount(NamedTuple):
    """Look for a user's Unix account, and answer with `account_looked_up`."""

    user: str


class FindPort(NamedTuple):
    """Find a free port for a gang to meet on, and our address if the order has a `peer`. Answer with `port_found`."""

    order: PrepareOrder


class StartHeartbeats(NamedTuple):
    """The scheduler has accepted the node, and expects its heartbeats from now on."""


class ForgetBoot(NamedTuple):
    """Give the next join a new `boot`. Commands are about to end unreported, and must not pass for never begun."""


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
    | SignalProcess
    | LimitTime
    | Release
    | Alarm
    | Probe
    | LookUpAccount
    | FindPort
    | StartHeartbeats
    | ForgetBoot
    | TellOperator
    | EndIncarnation
)
