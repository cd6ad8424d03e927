"""What the scheduler tells a node, and what it answers a producer. Neither is in the log."""

from typing import Literal, NotRequired, TypedDict

from .ids import GrantId, WorkloadId
from .values.amounts import Amounts
from .workload_specs import Kind, Program

# The version of orders, of reports, and of what nodes read from Redis. Raise it when a node and a scheduler from before
# and after a change can't work together. The first release, which didn't name its version, is 1.
NODE_PROTOCOL = 2


class Tasks(TypedDict):
    """Tasks of one workload, to run in order."""

    workload: WorkloadId
    indexes: list[int]
    attempt: int
    program: Program
    each: NotRequired[list[str]]  # In step with `indexes`.
    client: NotRequired[str]


class Gang(TypedDict):
    rank: int
    size: int
    address: str
    port: int
    nodes: NotRequired[list[str]]  # By rank. Only rank 0 of a batch job is told.


class StartOrder(TypedDict):
    """Run these tasks back to back in one slot. Each gets a `task.finished` or a `lease.returned` report."""

    order: Literal["start"]
    grant: GrantId
    kind: Kind
    amounts: Amounts
    devices: list[int]
    time_s: float | None  # For each task.
    grace_s: float
    # The least and the most that a task is waited for once its node is silent. Between the two, as long as it has run.
    patience_s: tuple[float, float]
    tasks: list[Tasks]
    lease_s: NotRequired[float]  # After this long, return the tasks not yet begun, even while one runs.
    chained: NotRequired[bool]  # Some of its calls need earlier ones, so after one has failed, return the rest.
    on_loan: NotRequired[bool]  # It runs on the CPUs of its caller, and takes no slot of its own.
    gang: NotRequired[Gang]
    queue: NotRequired[str]  # Where the work that its tasks submit goes, unless that names another.
    owner: NotRequired[str]  # The user as whom its tasks run. Without it, they run as the worker's user.


class StopOrder(TypedDict):
    """End what runs, and report it as `stopped`. Return what hasn't begun. An unknown grant is ignored."""

    order: Literal["stop"]
    grant: GrantId
    workload: NotRequired[WorkloadId]  # Only this workload's tasks,
    indexes: NotRequired[list[int]]  # or only these of them.
    warn: NotRequired[bool]  # It is preempted or drained, so a job with a `signal` gets that in the place of SIGTERM.


class LimitOrder(TypedDict):
    """Change the time limit of a workload's tasks in a grant. It still counts from the start of each."""

    order: Literal["limit"]
    grant: GrantId
    workload: WorkloadId
    time_s: float


class SignalOrder(TypedDict):
    """Send a signal to the task of a grant that runs, if it is one of these."""

    order: Literal["signal"]
    grant: GrantId
    workload: WorkloadId
    indexes: list[int]
    signal: str  # Such as "USR1".
    all_processes: bool  # Otherwise only its main process.


class PrepareOrder(TypedDict):
    """Set these bundles aside, and report `bundle.prepared` or `bundle.refused`."""

    order: Literal["prepare"]
    grant: GrantId
    bundles: list[int]
    port: NotRequired[bool]  # Report a free port too,
    peer: NotRequired[str]  # and the address from which the node reaches this other rank's.


class ConcludeOrder(TypedDict):
    """Keep prepared bundles, or give bundles up. A gang's commit is its `StartOrder` instead."""

    order: Literal["commit", "return"]
    grant: GrantId
    bundles: list[int]


class WelcomeOrder(TypedDict):
    """Answers a join, or greets a node that was silent. It must kill all else that it has, and report none of that."""

    order: Literal["welcome"]
    keep: list[GrantId]  # Every grant that the scheduler has on the node.


class MembershipOrder(TypedDict):
    """`cordoned` answers a node's own cordon: no new work is placed on it after that.

    `dismissed` ends an incarnation that was declared dead: it must kill what it runs, and join anew.
    """

    order: Literal["cordoned", "dismissed"]


Order = (
    StartOrder | StopOrder | LimitOrder | SignalOrder | PrepareOrder | ConcludeOrder | WelcomeOrder | MembershipOrder
)


class Receipt(TypedDict, total=False):
    """What became of one event of a message."""

    error: str
    unread: bool  # It was refused only because of the events before it, so it can be sent again.
    workload: WorkloadId
    index: int  # If the event named one task of it.
    repeated: bool  # Its key was known, and `workload` is the earlier one.
    notices: list[str]
    changes: list[str]  # What quotas changed.


class Reply(TypedDict):
    type: Literal["reply"]
    number: int  # The sender's count of the message.
    receipts: list[Receipt]


NODE_SENDER = "node-"  # Starts the sender id, or incarnation, of every node.
CLIENT_SENDER = "client-"  # And this, that of every Python client.
