"""What a snapshot stores: tables of records. The names of the tables and fields below are the stored names.

Only what can't be worked out again is stored. `restore` rebuilds the indexes, heaps, books and counters.

To store something more:
1. Add a field at the end of its record, or a table at the end of `Tables`. Its default is its value in older snapshots.
2. Fill it in `capture`, and read it in `restore`.
3. If the present format has been released, raise `SNAPSHOT_FORMAT`. Either way, run `tests/fixtures/make_fixtures.py`.

Never rename a field here. Values are plain JSON, so a tuple comes back as a list, and the keys of a dict are text.
Records refer to a workload or a grant by its id, to a queue by its name, to a node by its number, and to a shape by its
row in `Tables.shapes`. Specs, requirements and programs have the form that they have in the log.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ...events.ids import GrantId, WorkloadId
from ...events.log import Condition, NodeSlots, Outcome, Reason, StopReason, TaskFinished, Wake
from ...events.quota_specs import FlavorSpec, LocalQueueSpec, MemberSpec, QueueSpec, Taint
from ...events.values.arrays import Span
from ...events.workload_specs import Kind, Requirements
from ..state.deadlines import DeadlinePurpose

SNAPSHOT_FORMAT = 2


class StoredCluster(NamedTuple):
    seq: int
    time: float
    rules: int
    latest_by_name: dict[str, dict[str, WorkloadId]]  # For each name, the id of each user's latest workload.
    keys: dict[str, dict[str, WorkloadId | Literal[""]]]  # For each key and user, the workload submitted, if any.
    spent_keys: dict[str, list[tuple[str, str | None]]]  # By owner and oldest first, each key with its user.
    ended_ids: dict[str, list[WorkloadId]]  # By owner and oldest first.
    gpu_demand: dict[str, str]  # In decimal, as these sums can pass 64 bits.
    last_start_at: float | None = None  # The deadline `last_start`.
    node_timeout_s: float = 10.0
    shared: bool = False
    users: dict[str, list[str]] | None = None  # The groups of each.
    rejections: dict[str, tuple[float, int]] | None = None  # By user: since when, and how many.
    ended_bytes: dict[str, int] | None = None  # By user.


class StoredPause(NamedTuple):
    """What a pass that was cut had still to try."""

    seq: int
    workloads: list[WorkloadId]
    queues: list[str]
    nodes: list[str]
    all_woken: bool = False
    gangs: Sequence[GrantId] = ()


class StoredPendingEnding(NamedTuple):
    """A workload that is to end, and that no pass has got to."""

    workload: WorkloadId
    outcome: Outcome
    reason: str
    cause: int


class StoredQuotas(NamedTuple):
    """The quota objects other than queues."""

    flavors: dict[str, FlavorSpec]
    cohorts: dict[str, MemberSpec]
    local_queues: dict[str, LocalQueueSpec]
    priority_classes: dict[str, int]
    fair_sharing: bool
    global_defaults: Sequence[str] = ()
    admins: Sequence[str] = ()
    rq_user: str | None = None


class StoredQueue(NamedTuple):
    name: str
    spec: QueueSpec
    declared: bool
    deleted: bool
    ever_used: list[tuple[str, str]]  # Flavors and resources. Listings go on showing them when their use is 0.
    shielded_tasks: list[tuple[WorkloadId, int]]  # Those of a whole tree are stored with its first queue.
    counted_at: float = 0.0  # The time as of which its users are put in order.


class StoredLedgerEntry(NamedTuple):
    """One user's part in one queue."""

    queue: str
    user: str
    held: dict[str, str]  # In decimal, as these sums can pass 64 bits,
    balance: dict[str, str]  # and these do.
    grants: int
    week: int


class StoredRunTimes(NamedTuple):
    """A user's last attempts of one kind of job."""

    user: str
    kind: int
    milliseconds: Sequence[int]


class StoredNode(NamedTuple):
    number: int
    name: str
    incarnation: str
    address: str
    capacity: dict[str, int]
    labels: dict[str, str]
    taints: list[Taint]
    state: Literal["alive", "dead", "forgotten"]  # A forgotten node is known only to the grants that were on it.
    cordons: dict[Literal["user", "node", "maintenance"], str]
    gpus_ever: int  # The most GPUs that it has had. Work may still run on one that it no longer offers.
    occupied_gpus: list[int]
    slots: NodeSlots | None = None
    failed_gpus: Sequence[int] = ()  # `capacity` leaves them out.
    gpu_fault: str = ""
    windows: Sequence[tuple[float, float | None, str]] = ()  # The start, end and reason of each.
    overdue: bool = False  # Its maintenance window ended while it was dead or silent.
    protocol: int = 1
    boot: str | None = None
    silent_since: float | None = None
    only_for: str | None = None
    missing_accounts: Sequence[str] = ()


class StoredLostTask(NamedTuple):
    """An attempt that may still run on a silent node."""

    node: int
    grant: GrantId
    workload: WorkloadId
    task_index: int
    attempt: int
    kind: Kind
    flavors: dict[str, str]
    gpus: list[int]
    admitted_at: float
    awaits: Sequence[tuple[WorkloadId, str]] = ()


class StoredShape(NamedTuple):
    requirements: Requirements
    priority: int  # It keeps this number if its priority class is deleted.
    parked_for: Reason | None
    wakes: list[Wake]
    never_fits: bool
    reserves: bool
    reserved_seq: int
    task_s: float | None
    user: str = ""
    served_at: float = 0.0
    at_user_limit: bool = False
    overdue_turn: int = 0


class StoredWorkload(NamedTuple):
    """An unfinished workload."""

    id: WorkloadId
    shape: int
    name: str | None
    user: str | None
    key: str | None
    client: str | None
    detached: bool
    program: str  # As JSON.
    each: list[str] | None
    throttle: int | None
    retries: int
    restarts: int
    on_hold: bool
    enqueued_seq: int
    enqueued_at: float
    turn: int  # Its place in its shape's line, or 0. It keeps that place when its queue is deleted.
    unstarted: list[tuple[int, int, int]] | None  # Ranges, of which the last starts first. None is just the index 0.
    failure: tuple[Outcome, int | None, str] | None
    grants: list[GrantId] | None  # In the order in which they got its tasks.
    lost_after_s: float | None = None
    labels: dict[str, str] | None = None
    blocked: list[Span] | None = None
    begin_at: float | None = None
    size_bytes: int = 0
    passers: list[tuple[str, GrantId, float]] | None = None  # The user, the grant and the reserved start of each.
    input_nodes: list[tuple[int, str]] | None = None
    held_by_admin: bool = False
    after_futures: str | None = None
    awaited_by: list[tuple[str, GrantId]] | None = None


class StoredArray(NamedTuple):
    """The tasks of an array that is unfinished, or has ended and can still be named."""

    workload: WorkloadId
    spans: list[Span]
    unsuccessful: dict[Outcome, list[Span]]


class StoredDependency(NamedTuple):
    """One that is unmet. In the place of a task's index, -1 is all tasks, and -2 the same index at both ends."""

    waiter: WorkloadId
    waiter_task: int
    awaited: WorkloadId
    awaited_task: int
    until: Condition
    waiting: list[Span] | None  # The tasks that still wait for it, or None for all.


class StoredAttempts(NamedTuple):
    """What a task that is past its first attempt has used up."""

    workload: WorkloadId
    task_index: int
    attempts: int
    retries: int
    restarts: int


class StoredEnding(NamedTuple):
    """An ended workload that can still be named in `after`."""

    id: WorkloadId
    name: str | None
    outcome: Outcome
    user: str | None = None
    size_bytes: int = 0


class StoredGrant(NamedTuple):
    id: GrantId
    workload: WorkloadId
    shape: int
    queue: str | None
    flavors: dict[str, str]
    tasks: list[tuple[WorkloadId, int, Literal["granted", "started", "void"]]]
    admitted_at: float
    awaiting_exit: bool
    stopped: StopReason | None
    ends_at: float | None
    deadlines: dict[DeadlinePurpose, float]
    running_ranks: list[int] | None
    failed_rank: TaskFinished | None
    port: int
    lost_bundle_at: float | None
    started_at: float | None = None  # If None, its admission stands for it.
    estimate: tuple[float, Literal["history", "limit", "default"]] | None = None  # If None, it had no history.
    passed: Sequence[WorkloadId] = ()
    # Its lenders, each with what it lends of quota and of room.
    borrowed_cpus: list[tuple[GrantId, int, int]] | None = None
    requeued_tasks: Sequence[tuple[WorkloadId, int]] = ()
    outlived_lender: bool = False


class StoredPlacement(NamedTuple):
    """Where one bundle of a grant is. A lost bundle has no record."""

    grant: GrantId
    bundle: int
    node: int
    gpus: list[int]
    phase: Literal["placed", "prepared", "committed"]
    drawn_from: tuple[GrantId, int] | None  # For work in a group: that group's grant, and which of its bundles.


class StoredOrder(NamedTuple):
    """The order in which members entered some indexes. Their members are rebuilt, but a decision may walk them."""

    parked: dict[Wake, list[int]]
    parked_by_queue: dict[str, dict[Wake, list[int]]]
    parked_by_group: dict[WorkloadId, list[int]]
    queues_wanting_room: list[str]
    grants_by_node: dict[str, list[GrantId]]
    grants_awaiting_exit: list[GrantId]
    grants_exiting: list[GrantId]
    incomplete_groups: list[GrantId]
    clients: list[str]


class Tables(NamedTuple):
    """Each table can be read only once. Rows are oldest first, except that queues are in the order of their names."""

    cluster: Iterable[StoredCluster]  # One row.
    pause: Iterable[StoredPause]  # At most one row.
    quotas: Iterable[StoredQuotas]  # One row.
    queues: Iterable[StoredQueue]
    nodes: Iterable[StoredNode]
    shapes: Iterable[StoredShape]
    workloads: Iterable[StoredWorkload]
    attempts: Iterable[StoredAttempts]
    endings: Iterable[StoredEnding]
    grants: Iterable[StoredGrant]
    placements: Iterable[StoredPlacement]
    order: Iterable[StoredOrder]  # One row.
    dependencies: Iterable[StoredDependency]
    arrays: Iterable[StoredArray]
    pending_endings: Iterable[StoredPendingEnding] = ()
    lost_tasks: Iterable[StoredLostTask] = ()
    ledgers: Iterable[StoredLedgerEntry] = ()
    run_times: Iterable[StoredRunTimes] = ()
