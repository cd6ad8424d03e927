"""What the scheduler tells a node, and what it answers a producer. Neither is in the log."""

from typing import Literal, NotRequired, TypedDict

from .ids import GrantId, WorkloadId
from .log import Kind, Program
from .values.amounts import Amounts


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


class StartOrder(TypedDict):
    """Run these tasks back to back in one slot. Each gets a `task.finished` or a `lease.returned` report."""

    order: Literal["start"]
    grant: GrantId
    kind: Kind
    amounts: Amounts
    devices: list[int]
    time_s: float | None  # For each task.
    grace_s: float
    tasks: list[Tasks]
    lease_s: NotRequired[float]  # After this long, return the tasks not yet begun, even while one runs.
    gang: NotRequired[Gang]


class StopOrder(TypedDict):
    """End what runs, and report it as `stopped`. Return what hasn't begun. An unknown grant is ignored."""

    order: Literal["stop"]
    grant: GrantId
    workload: NotRequired[WorkloadId]  # Only this workload's tasks,
    indexes: NotRequired[list[int]]  # or only these of them.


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


class MembershipOrder(TypedDict):
    """`welcome` answers a join, and `cordoned` a node's own cordon: no new work is placed on it after that.

    `dismissed` ends an incarnation that was declared dead: it must kill what it runs, and join anew.
    """

    order: Literal["welcome", "cordoned", "dismissed"]


Order = StartOrder | StopOrder | PrepareOrder | ConcludeOrder | MembershipOrder


class Receipt(TypedDict, total=False):
    """What became of one event of a message."""

    error: str
    workload: WorkloadId
    repeated: bool  # Its key was known, and `workload` is the earlier one.
    notices: list[str]
    changes: list[str]  # What quotas changed.


class Reply(TypedDict):
    type: Literal["reply"]
    number: int  # The sender's count of the message.
    receipts: list[Receipt]


NODE_SENDER = "node-"  # Starts the sender id, or incarnation, of every node.
