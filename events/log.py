"""The events of the log.

A *fact* came from outside and was accepted. A *decision* follows from the facts before it, and names one of them as
its `cause`. Amounts are integers (see `values/amounts.py`), and times are seconds since the epoch.

To add an event, define it here and put it in `Fact` or `Decision`. mypy then points at each place that must handle it.
"""

from typing import Literal, NotRequired, TypedDict, cast, get_args

from .ids import GrantId, WorkloadId
from .quota_specs import ObjectKind, Quotas, Taint
from .values.amounts import Amounts
from .values.arrays import Span
from .values.used import Used
from .workload_specs import Program, Requirements

LOG_FORMAT = 2  # Raise it when an event changes its form, and have `upcast` convert the old form.

Outcome = Literal["succeeded", "failed", "cancelled"]
# Why a workload waits.
Reason = Literal["quota", "nodes", "order", "group", "dependency", "begin", "held"]
# The kinds of change that can end a wait. `services/cycle/wakeups.py` says what brings each about.
Wake = Literal["quota", "admission", "nodes", "capacity", "order", "group", "slot", "user"]
# Why a task ended other than by its own exit code:
#   timeout, memory  it passed its limit     unstartable  its program or directory is missing
#   lost             its process vanished    node_fault   the node can't start anything
#   stopped          the node ended it, or never began it, on an order
Ending = Literal["timeout", "memory", "unstartable", "lost", "node_fault", "stopped"]
# With `finished`, a batch job has succeeded on rank 0, so its other ranks need hold their nodes no longer.
StopReason = Literal[
    "preempted", "drained", "cancelled", "failed", "lost", "returned", "finished", "requeued", "lender_stopped"
]
# What a dependency waits for. `failed` includes a cancellation, and `started` includes any end.
Condition = Literal["succeeded", "ended", "failed", "started"]

# `pass` is the `seq` of the first event of the scheduling pass, whose events share one time and one commit.
# `sender` is the user whose request a fact records. On a personal cluster a request may name none.
Envelope = TypedDict(
    "Envelope",
    {"seq": int, "time": float, "pass": int, "cause": int, "key": str, "sender": str, "crc": str},
    total=False,
)


class TermStarted(Envelope):
    type: Literal["term.started"]
    format: int
    rules: int
    scheduler: str
    node_timeout_s: NotRequired[float]  # How long a node may be silent before it is unreachable.
    shared: NotRequired[bool]  # The cluster is shared from now on, whatever later terms say.


DEFAULT_NODE_TIMEOUT_S = 10.0


class DeadlineReached(Envelope):
    type: Literal["deadline.reached"]
    until: NotRequired[float]  # If the inbox had been read only up to this earlier time, later deadlines still stand.


class EventRejected(Envelope):
    type: Literal["event.rejected"]
    reason: str


class ClientLeft(Envelope):
    type: Literal["client.left"]
    client: str


class UserIdentified(Envelope):
    """A user of a shared cluster is new, and so gets an account, or their Unix groups have changed."""

    type: Literal["user.identified"]
    name: str
    groups: list[str]


class TokenRevoked(Envelope):
    """All tokens that a user has had so far stop working."""

    type: Literal["token.revoked"]
    name: str


class QuotasApplied(Envelope, Quotas):
    type: Literal["quotas.applied"]


class QuotasDeleted(Envelope):
    type: Literal["quotas.deleted"]
    kind: ObjectKind
    name: str


class NodeSlots(TypedDict):
    """How many tasks a node can run at once: see `reports.SlotCounts`."""

    tasks: int
    zero_resource_tasks: int


class NodeJoined(Envelope):
    type: Literal["node.joined"]
    node: str
    incarnation: str
    address: str
    capacity: Amounts
    labels: dict[str, str]
    taints: list[Taint]
    slots: NotRequired[NodeSlots]  # Without it, any number.
    protocol: NotRequired[int]  # See `orders.NODE_PROTOCOL`.
    boot: NotRequired[str]  # If it is that of the node's last worker, the node goes on, with its grants.
    only_for: NotRequired[str]  # The worker's user, unless that is root. It can run no other owner's work.


class NodeCapacityChanged(Envelope):
    type: Literal["node.capacity_changed"]
    node: str
    capacity: Amounts  # Only the resources that change.
    labels: NotRequired[dict[str, str]]
    taints: NotRequired[list[Taint]]


class NodeGpusOccupied(Envelope):
    type: Literal["node.gpus_occupied"]
    node: str
    devices: list[int]  # All that processes of others use now.


class NodeGpusFailed(Envelope):
    """The GPUs that are out of service now, in the place of any earlier list."""

    type: Literal["node.gpus_failed"]
    node: str
    devices: list[int]
    reason: str  # Empty once all work. It also names GPUs that failed before the node could offer them.


class NodeAccountsMissing(Envelope):
    """The owners of work whose Unix accounts a node can't find now, in the place of any earlier list."""

    type: Literal["node.accounts_missing"]
    node: str
    users: list[str]


class NodeCordoned(Envelope):
    type: Literal["node.cordoned"]
    node: str
    by: Literal["user", "node"]  # A user's cordon and the node's own are set and lifted separately.
    reason: str
    drain: bool


class NodeUncordoned(Envelope):
    type: Literal["node.uncordoned"]
    node: str
    by: Literal["user", "node"]


class MaintenancePlanned(Envelope):
    """A node is to be out of service for a window. It is merged with any window that it overlaps."""

    type: Literal["node.maintenance_planned"]
    node: str
    starts_at: float
    ends_at: float | None  # None if it lasts until the node is uncordoned.
    reason: str


class MaintenanceCancelled(Envelope):
    """All of a node's windows are cancelled, of which none has begun."""

    type: Literal["node.maintenance_cancelled"]
    node: str


class MaintenanceBegan(Envelope):
    """A node's first window begins, which cordons it. A user's `node.uncordoned` ends the window early."""

    type: Literal["node.maintenance_began"]
    node: str


class MaintenanceEnded(Envelope):
    """A node's first window is over. It may never have begun, if no scheduler ran during it."""

    type: Literal["node.maintenance_ended"]
    node: str


class NodeUnreachable(Envelope):
    """The node gets no new work. Each of its grants is lost only when its own patience ends."""

    type: Literal["node.unreachable"]
    node: str
    silent_s: float  # For how long it hasn't been heard.


class NodeReachable(Envelope):
    """A node that was unreachable is heard again, even if it was declared dead meanwhile."""

    type: Literal["node.reachable"]
    node: str


class NodeLost(Envelope):
    type: Literal["node.lost"]
    node: str
    reason: str


class LoggedDependency(TypedDict):
    """What a submission waits for. Without the optional keys, all of its tasks wait for all of `workload`."""

    workload: WorkloadId
    until: Condition
    index: NotRequired[int]  # It waits only for this task of `workload`.
    for_index: NotRequired[int]  # Only this one of its own tasks waits.
    each: NotRequired[bool]  # Each of its tasks waits for the one of the same index.


class WorkloadSubmitted(Envelope, Requirements):
    type: Literal["workload.submitted"]
    workload: WorkloadId  # Its id, which is this event's `seq`.
    name: NotRequired[str]
    user: NotRequired[str]
    labels: NotRequired[dict[str, str]]  # The user's own. No decision depends on them.
    program: NotRequired[Program]
    array: NotRequired[list[Span]]  # Without it, there is one task, of index 0.
    each: NotRequired[list[str]]  # By index, what takes the place of `{}`.
    throttle: NotRequired[int]
    retries: NotRequired[int]
    restarts: NotRequired[int]
    lost_after_s: NotRequired[float]  # How long its node may be silent, in the place of the usual patience.
    after: NotRequired[list[WorkloadId]]  # The short form of dependencies on the success of whole workloads.
    dependencies: NotRequired[list[LoggedDependency]]  # All others.
    after_futures: NotRequired[str]  # In words, what it waits for that is no task, such as a call to an actor.
    begin_at: NotRequired[float]  # It doesn't start before this time.
    held: NotRequired[bool]
    client: NotRequired[str]  # It is told how the workload fares. Its leaving ends the workload, unless detached.
    detached: NotRequired[bool]
    size_bytes: NotRequired[int]  # What it counts as, towards its owner's limit.


class WorkloadUpdated(Envelope):
    type: Literal["workload.updated"]
    workload: WorkloadId
    priority: NotRequired[int | str]
    held: NotRequired[bool]
    held_by_admin: NotRequired[bool]  # Beside `held`: only an admin can release it.
    time_s: NotRequired[float]  # The whole new limit, which counts from each task's start.
    futures: NotRequired[Literal["succeeded", "failed"]]  # What became of its `after_futures`, as its client says.


class WorkloadCancelled(Envelope):
    type: Literal["workload.cancelled"]
    workload: WorkloadId
    indexes: NotRequired[list[int]]  # Only these tasks.
    user: NotRequired[str]


class WorkloadRequeued(Envelope):
    """Running tasks are to be stopped, and to start again at no cost."""

    type: Literal["workload.requeued"]
    workload: WorkloadId
    indexes: NotRequired[list[int]]  # Only these tasks.
    user: NotRequired[str]


class WorkloadSignalled(Envelope):
    """Running tasks are to be sent a signal."""

    type: Literal["workload.signalled"]
    workload: WorkloadId
    signal: str  # Such as "USR1".
    all_processes: NotRequired[bool]  # Without it, only the main process of each task.
    indexes: NotRequired[list[int]]  # Only these tasks.
    user: NotRequired[str]


class WorkloadParked(Envelope):
    """A workload can't start, and neither can any other of its shape. It is logged only when that news changes."""

    type: Literal["workload.parked"]
    workload: WorkloadId
    reason: Reason
    wakes: list[Wake]
    never: NotRequired[bool]  # It wouldn't fit even if nothing ran.
    reserves: NotRequired[bool]  # It holds its Backfill queue's reservation.
    per_user: NotRequired[bool]  # It would take its user past the queue's `per_user`.


class CohortRequeued(Envelope):
    """Parked workloads of a tree are tried again. `cohort` is the root, which may be a lone queue."""

    type: Literal["cohort.requeued"]
    cohort: str
    queues: list[str]
    clears_shields: NotRequired[bool]  # Work that was preempted since the last outside event can be a victim again.


class PostponedEndings(TypedDict):
    """Workloads that must end because of the fact `cause`, and that its pass didn't get to."""

    workloads: list[WorkloadId]
    outcome: Outcome
    reason: str
    cause: int


class PassPaused(Envelope):
    """A long pass is cut, so that nothing else waits for it. The next one goes on with what was awake."""

    type: Literal["pass.paused"]
    workloads: list[WorkloadId]  # The first of each shape.
    queues: list[str]
    nodes: list[str]  # Those with freed room.
    all_woken: NotRequired[bool]  # `workloads` has every shape that is still to be tried, so the queues wake no more.
    gangs: NotRequired[list[GrantId]]  # Prepared, and yet to be committed.
    endings: NotRequired[list[PostponedEndings]]  # They add to those of earlier pauses.


class LoggedPlacement(TypedDict):
    """Where one bundle goes."""

    node: str
    devices: NotRequired[list[int]]
    bundle: NotRequired[int]  # For work in a group, the group's bundle that it draws on.


class CpuLoan(TypedDict):
    """CPUs that a running job or a group lends to a nested call. The lender stays charged for them."""

    grant: GrantId
    workload: WorkloadId
    of_quota: int  # What the borrower's queue isn't charged again,
    of_room: int  # and what its node or bundle isn't.


class WorkloadAdmitted(Envelope):
    """One task is granted quota and room. The grant's id is this event's `seq`."""

    type: Literal["workload.admitted"]
    workload: WorkloadId
    index: int
    attempt: int
    queue: str
    flavors: dict[str, str]
    spots: list[LoggedPlacement]
    borrows: NotRequired[bool]
    held: NotRequired[bool]  # It waits for `grant.cleared`, as stopped work may still be in its place.
    # The blocked workloads that it passes only as it is expected to end by their reserved starts, with those times.
    passes: NotRequired[dict[WorkloadId, float]]
    cpu_loans: NotRequired[list[CpuLoan]]


class GrantCleared(Envelope):
    type: Literal["grant.cleared"]
    grant: GrantId
    workload: WorkloadId


class GrantAwaited(Envelope):
    """A grant's node is silent. Unless that is heard by `until`, what the grant has there is lost."""

    type: Literal["grant.awaited"]
    grant: GrantId
    workload: WorkloadId
    node: str
    until: float


class GrantReinstated(Envelope):
    """A lost task hadn't started again when its node came back. So that attempt goes on, and no restart is spent."""

    type: Literal["grant.reinstated"]
    grant: GrantId
    workload: WorkloadId
    index: int
    flavors: dict[str, str]
    spots: list[LoggedPlacement]
    admitted_at: float


class GrantRenewed(Envelope):
    """One attempt of external work has a new time limit. The workload keeps its own, for its other attempts."""

    type: Literal["grant.renewed"]
    grant: GrantId
    workload: WorkloadId
    time_s: float  # The whole new limit, which counts from the attempt's start.


class ActorAwaited(Envelope):
    """A client in a running job waits for an actor's answers, or with no `caller`, no longer does."""

    type: Literal["actor.awaited"]
    workload: WorkloadId
    client: str
    caller: NotRequired[GrantId]


class _Stop(Envelope):
    """A grant is told to end. Its quota and room can be promised to others now, and used once its processes exit."""

    grant: GrantId
    workload: WorkloadId
    reason: StopReason


class GrantStopped(_Stop):
    type: Literal["grant.stopped"]


class WorkloadPreempted(_Stop):
    type: Literal["workload.preempted"]
    by: WorkloadId
    rule: str  # The rule of preemption that allowed it.


class GrantEnded(Envelope):
    """A grant ends with no report from a node: it never started, has no process, or its node is gone."""

    type: Literal["grant.ended"]
    grant: GrantId
    workload: WorkloadId


class LeaseExtended(Envelope):
    type: Literal["lease.extended"]
    grant: GrantId
    tasks: dict[WorkloadId, list[int]]  # Indexes, by workload.


class LeaseReturned(Envelope):
    type: Literal["lease.returned"]
    grant: GrantId
    workload: WorkloadId
    indexes: list[int]  # Tasks that the node never began.
    node: NotRequired[str]


class _Bundles(Envelope):
    """A step in the two-phase commit of a group or gang."""

    grant: GrantId
    workload: WorkloadId
    bundles: list[int]


class BundlesPrepared(_Bundles):
    type: Literal["bundle.prepared"]
    node: str
    port: NotRequired[int]  # Where a gang's ranks meet.
    address: NotRequired[str]  # The node's from now on, if it had joined with one that other machines can't reach.


class BundlesRefused(_Bundles):
    type: Literal["bundle.refused"]
    node: str
    reason: NotRequired[str]


class BundlesCommitted(_Bundles):
    type: Literal["bundle.committed"]


class BundlesReturned(_Bundles):
    type: Literal["bundle.returned"]
    reason: str


class BundlesPlaced(Envelope):
    """A group's lost bundles are placed again."""

    type: Literal["bundle.placed"]
    grant: GrantId
    workload: WorkloadId
    bundles: list[int]
    spots: list[LoggedPlacement]
    held: NotRequired[bool]


class TaskStarted(Envelope):
    type: Literal["task.started"]
    grant: GrantId
    workload: WorkloadId
    indexes: list[int]
    node: NotRequired[str]
    rank: NotRequired[int]


class TaskFinished(Envelope):
    """Attempts ended. `is_success` says whether they succeeded."""

    type: Literal["task.finished"]
    grant: GrantId
    workload: WorkloadId
    indexes: list[int]
    exit_code: int | None
    node: NotRequired[str]
    rank: NotRequired[int]
    seconds: NotRequired[float]  # How long they ran, in all,
    used: NotRequired[Used]  # and what they used.
    ending: NotRequired[Ending]
    reason: NotRequired[str]


class TaskRequeued(Envelope):
    type: Literal["task.requeued"]
    workload: WorkloadId
    indexes: list[int]
    reason: str
    attempted: bool
    spends: NotRequired[Literal["retry", "restart"]]


class TaskEnded(Envelope):
    """Tasks failed for good, or were cancelled. A success needs no event but its `task.finished`."""

    type: Literal["task.ended"]
    workload: WorkloadId
    indexes: list[int]
    spans: NotRequired[list[Span]]  # In the place of `indexes`, when very many tasks fail on a dependency.
    outcome: Outcome
    exit_code: int | None
    reason: str


class WorkloadEnded(Envelope):
    """A workload has its outcome. Any of its tasks that had no outcome yet get this one.

    It repeats what a consumer needs of the submission, including its `key`, so that it can be read on its own.
    """

    type: Literal["workload.ended"]
    workload: WorkloadId
    outcome: Outcome
    exit_code: int | None
    reason: NotRequired[str]
    queue: NotRequired[str]  # Only logs of the first release lack it.
    name: NotRequired[str]
    user: NotRequired[str]
    labels: NotRequired[dict[str, str]]


Fact = (
    TermStarted
    | DeadlineReached
    | EventRejected
    | ClientLeft
    | UserIdentified
    | TokenRevoked
    | QuotasApplied
    | QuotasDeleted
    | NodeJoined
    | NodeCapacityChanged
    | NodeGpusOccupied
    | NodeGpusFailed
    | NodeAccountsMissing
    | NodeCordoned
    | NodeUncordoned
    | MaintenancePlanned
    | MaintenanceCancelled
    | NodeUnreachable
    | NodeReachable
    | NodeLost
    | WorkloadSubmitted
    | WorkloadUpdated
    | WorkloadCancelled
    | WorkloadRequeued
    | WorkloadSignalled
    | GrantRenewed
    | ActorAwaited
    | BundlesPrepared
    | BundlesRefused
    | LeaseReturned
    | TaskStarted
    | TaskFinished
)
# The last three are facts when a node or a producer reports them, and decisions when nobody can.
Decision = (
    WorkloadParked
    | CohortRequeued
    | PassPaused
    | MaintenanceBegan
    | MaintenanceEnded
    | WorkloadAdmitted
    | WorkloadPreempted
    | GrantCleared
    | GrantAwaited
    | GrantReinstated
    | GrantStopped
    | GrantEnded
    | LeaseExtended
    | BundlesCommitted
    | BundlesReturned
    | BundlesPlaced
    | TaskRequeued
    | TaskEnded
    | WorkloadEnded
    | ActorAwaited
    | TaskStarted
    | TaskFinished
)
Event = Fact | Decision

EVENT_TYPES: tuple[str, ...] = tuple(get_args(event.__annotations__["type"])[0] for event in get_args(Event))


def workload_of(event: Event) -> WorkloadId | None:
    """The workload that an event is about, if it is about one."""
    return cast("WorkloadId | None", event.get("workload"))


def dependencies_of(event: WorkloadSubmitted) -> list[LoggedDependency]:
    """All that a submission waits for, in one form."""
    after: list[LoggedDependency] = [{"workload": each, "until": "succeeded"} for each in event.get("after", ())]
    return after + event.get("dependencies", [])


def is_success(event: TaskFinished) -> bool:
    """Whether attempts succeeded. One that was ended for a limit, or on an order, may have exited with 0 too."""
    return event["exit_code"] == 0 and "ending" not in event


def quotas_applied_fact(quotas: Quotas) -> QuotasApplied:
    """The fact that these quota objects are applied."""
    return cast(QuotasApplied, {"type": "quotas.applied", **quotas})
