"""The records that views are made of. They are plain JSON: ids are strings, and times are seconds since the epoch."""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

from ...events.ids import WorkloadId
from ...events.log import Ending, Reason, WorkloadSubmitted
from ...events.quota_specs import QueueStrategy, Taint
from ...events.values.arrays import Span
from ...events.values.used import Used
from ...events.workload_specs import Kind

WorkloadState = Literal["pending", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[WorkloadState, ...] = ("running", "pending")
FINISHED: tuple[WorkloadState, ...] = ("succeeded", "failed", "cancelled")

Units = dict[str, int | float]  # CPUs, GPUs or bytes, by resource.


class RunRecord(TypedDict):
    """One attempt of one task, on one node. A gang has one for each rank, and a group one for each bundle."""

    index: int
    attempt: int
    grant: int
    node: str | None  # None for external work.
    started_at: float
    rank: NotRequired[int]
    devices: NotRequired[list[int]]
    ended_at: NotRequired[float]
    exit_code: NotRequired[int | None]
    ending: NotRequired[Ending]
    used: NotRequired[Used]  # Only in an array, and not for short tasks whose ends were reported together.
    ran_s: NotRequired[float]
    time_s: NotRequired[float]  # Its own time limit, once its grant has been renewed.


class EndingRecord(TypedDict):
    """Why some tasks of an array failed or were cancelled."""

    indexes: list[Span]
    exit_code: int | None
    reason: str | None


class Wait(TypedDict):
    reason: Reason | None  # None once it has room, and is about to start.
    text: str
    by_admin: NotRequired[bool]  # Of a hold that only an admin can lift.


class ChangeRecord(TypedDict):
    """A request that was made about a workload after its submission."""

    time: float
    sender: str | None
    what: str  # Such as "held" or "priority set to 5".


class WorkloadRecord(TypedDict):
    id: WorkloadId
    name: str | None
    user: str | None
    queue: str
    kind: Kind
    priority: int | str
    state: WorkloadState
    exit_code: int | None
    reason: str | None  # Why it ended as it did, or last went back to waiting.
    attempts: int  # The most that any of its tasks has had.
    nodes: list[str]  # Those of its latest attempt. For an array, all that ran a task.
    ran_on: list[str]  # Every node that started any attempt, sorted.
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    ended_seq: int | None
    submission: WorkloadSubmitted  # As logged, with its present `time_s`. For `each`, see `Views.submission`.
    open_runs: dict[str, RunRecord]
    ended_runs: list[RunRecord]  # Only the latest. An array's earlier tasks ran on some of `ran_on`.
    tasks: NotRequired[dict[str, int]]  # An array's `total`, and how many are in each state.
    failed_indexes: NotRequired[list[Span]]
    cancelled_indexes: NotRequired[list[Span]]
    unfinished_indexes: NotRequired[list[Span]]
    blocked_indexes: NotRequired[list[Span]]  # Those of the unfinished that wait for dependencies of their own.
    task_endings: NotRequired[list[EndingRecord]]  # Only the latest.
    index: NotRequired[int]  # Only in the record of one task, which `task_record` makes of its array's.
    # Records that the first release stored lack these.
    used: NotRequired[Used]  # By all its runs that have ended,
    ran_s: NotRequired[float]  # and how long those ran, in all. `with_running_use` adds the open runs to both,
    gpu_idle_s: NotRequired[float]  # and says for how long the GPUs of all of those have been idle.
    shape: NotRequired[str]  # While it is queued: the key of the `Wait` that all of its shape share.
    changes: NotRequired[list[ChangeRecord]]  # Only the latest.
    waits: NotRequired[Wait]  # Stored only if the reason is its own. Else a reader looks up `shape`.


class Gpu(TypedDict):
    device: int
    free: int | float
    occupied: bool  # By a process that we didn't start.
    jobs: list[str]


class WindowRecord(TypedDict):
    starts_at: float
    ends_at: float | None  # None if it lasts until the node is uncordoned.
    reason: str
    begun: bool


class DeathRecord(TypedDict):
    time: float
    reason: str


class NodeRecord(TypedDict):
    name: str
    state: Literal["ready", "cordoned", "unreachable", "dead"]
    reason: str | None  # Why it is cordoned.
    silent_since: NotRequired[float]  # While it is unreachable,
    awaited: NotRequired[dict[str, float]]  # until when each job on it is waited for.
    death: NotRequired[DeathRecord]  # While it is dead, unless the views were made from a later snapshot.
    incarnation: str
    address: str
    capacity: Units
    free: Units  # All zero once it is dead.
    gpus: list[Gpu]  # Those that are in service.
    gpu_fault: NotRequired[str]  # Why any other isn't.
    running: int  # The number of grants on it.
    labels: dict[str, str]
    taints: list[Taint]
    only_for: NotRequired[str]  # On a shared cluster, the one user whose work it takes, as its worker isn't root.
    missing_accounts: NotRequired[list[str]]  # The users whose work it was sent, and whose accounts it can't find.
    maintenance: NotRequired[list[WindowRecord]]  # Its windows, earliest first.


class QuotaUse(TypedDict):
    flavor: str
    resource: str
    nominal: int | float | None  # None where the resource isn't limited.
    used: int | float
    borrowed: int | float
    lendable: int | float  # What is idle, up to its lending limit.
    lent: NotRequired[int | float]  # It depends on the other queues, so `with_loans` adds it.
    borrow_limit: int | float | None
    lend_limit: int | float | None


class QueueRecord(TypedDict):
    name: str
    cohort: str | None
    root: str | None  # The cohort at the top of its tree.
    strategy: QueueStrategy
    weight: float
    inactive: str | None  # Why it admits nothing.
    local_queues: list[str]
    pending: int
    running: int
    quotas: list[QuotaUse]
    default_time_s: NotRequired[float | None]
    max_time_s: NotRequired[float | None]


def runs_of(record: WorkloadRecord) -> list[RunRecord]:
    """A workload's runs: those that ended, and then those that go on."""
    return [*record["ended_runs"], *record["open_runs"].values()]


def has_labels(labels: Mapping[str, str] | None, wanted: Mapping[str, str]) -> bool:
    """Whether a workload's labels include all that are wanted."""
    return wanted.items() <= (labels or {}).items()
