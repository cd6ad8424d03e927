"""The state that the log adds up to. A decision may depend on this, and on nothing else."""

from collections import Counter, OrderedDict
from typing import Literal, NamedTuple, cast

import orjson

from ...events.ids import GrantId, WorkloadId
from ...events.log import DEFAULT_NODE_TIMEOUT_S, Outcome
from ...events.values.amounts import sum_of
from ...events.workload_specs import Requirements
from .deadlines import DeadlineKey, Timed
from .keyed_heap import KeyedHeap
from .meter import Meter
from .node_index import Nodes
from .quota_book import QuotaBook
from .task_sets import ArrayTasks
from .waiting import Waiting
from .workloads import Grant, Shape, Workload

ENDED_KEPT = 100_000  # How many ended workloads can still be named in `after`, and how many spent keys are known.

_REQUIREMENTS = tuple(Requirements.__annotations__)


class Ended(NamedTuple):
    """What is remembered of a workload that has ended."""

    name: str | None
    outcome: Outcome
    array: ArrayTasks | None = None


class Pause(NamedTuple):
    """What a pass that was cut short had still to try."""

    seq: int
    workloads: tuple[WorkloadId, ...]
    queues: tuple[str, ...]
    nodes: tuple[str, ...]
    all_woken: bool
    gangs: tuple[GrantId, ...]


class PendingEnding(NamedTuple):
    """How a workload is to end, once a pass gets to it."""

    outcome: Outcome
    reason: str
    cause: int


class Cluster:
    def __init__(self) -> None:
        self.seq = 0  # Of the last event,
        self.now = 0.0  # and that event's time.
        self.rules = 0  # The version of the rules that the current term decides by.
        self.node_timeout_s = DEFAULT_NODE_TIMEOUT_S  # The current term's.
        self.shared = False  # Whether users must prove who they are, and work runs as its owner.
        self.users: dict[str, list[str]] = {"root": []}  # Those with an account on a shared cluster, and their groups.
        self.paused: Pause | None = None
        # What passes had no budget left to end. No cycle runs until these have ended.
        self.pending_endings: OrderedDict[WorkloadId, PendingEnding] = OrderedDict()
        self.nodes = Nodes()
        self.quotas = QuotaBook()
        self.workloads: dict[WorkloadId, Workload] = {}  # Those that haven't ended.
        self.shapes: dict[bytes, Shape] = {}
        self.grants: dict[GrantId, Grant] = {}
        self.ended: OrderedDict[WorkloadId, Ended] = OrderedDict()
        self.names: dict[str, WorkloadId] = {}  # The latest workload with each name.
        self.live_keys: dict[str, WorkloadId] = {}  # The idempotency keys of workloads that haven't ended.
        self.spent_keys: OrderedDict[str, WorkloadId | Literal[""]] = OrderedDict()  # Empty if it submitted none.
        self.gpu_demand: Counter[str] = Counter()  # The sum of all that GPU work has asked for, which guides packing.

        # Indexes of the above, so that an event costs only what it touches.
        self.waiting = Waiting()
        self.clients: dict[str, dict[WorkloadId, None]] = {}  # The workloads that end when each client leaves.
        self.awaiting_exit: dict[GrantId, Grant] = {}  # Admitted, but stopped work may still be in their place.
        self.exiting: dict[GrantId, Grant] = {}  # Stopped, but their processes are still there.
        self.incomplete_groups: dict[GrantId, Grant] = {}  # Groups that have lost bundles.
        self.grants_by_end: KeyedHeap[tuple[float, GrantId], Grant] = KeyedHeap()  # Those that have a time limit.
        self.deadlines: KeyedHeap[DeadlineKey, Timed] = KeyedHeap()

        # Not part of the state: a new object whenever a pass or a hypothesis edits the books, to tell stale caches by.
        self.books_version: object = None
        self.meter = Meter()  # Nor is this: only how much it rises within one pass counts.
        # Nor this: the workloads for which the last event met a dependency, or whose time to begin it brought.
        self.unblocked: list[Workload] = []

    def next_deadline(self) -> float | None:
        """When the scheduler must run a pass even if nothing arrives."""
        if self.paused:
            return self.now
        return self.deadlines.first_key()[0] if self.deadlines else None

    def is_admin(self, user: str) -> bool:
        """On a personal cluster, everyone is."""
        return not self.shared or user == "root" or self.is_listed(user, self.quotas.admins)

    def is_listed(self, user: str, listed: list[str]) -> bool:
        """Whether a list of users and @groups includes a user."""
        return user in listed or any(f"@{group}" in listed for group in self.users.get(user, ()))

    def resolve(self, job: str) -> WorkloadId | None:
        """The id of the workload, unfinished or lately ended, that has this id or name."""
        return WorkloadId(job) if job in self.workloads or job in self.ended else self.names.get(job)

    def array_of(self, workload_id: WorkloadId) -> ArrayTasks | None:
        """The tasks of an array that is unfinished or has lately ended."""
        known = self.workloads.get(workload_id) or self.ended.get(workload_id)
        return known.array if known else None

    def spend_key(self, key: str, workload: WorkloadId | Literal[""] = "") -> None:
        self.spent_keys[key] = workload
        if len(self.spent_keys) > ENDED_KEPT:
            self.spent_keys.popitem(last=False)

    def use_shape(self, event: Requirements) -> Shape:
        """Find or make the shape with these requirements, and count one more reference to it."""
        key = orjson.dumps([*map(event.get, _REQUIREMENTS)])
        shape = self.shapes.get(key)
        if shape is None:
            requirements = cast(Requirements, {name: event.get(name) for name in _REQUIREMENTS if name in event})
            bundles = event["bundles"]
            shape = self.shapes[key] = Shape(key, requirements, event["kind"], bundles, sum_of(bundles))
            self._bind(shape)
            self.waiting.add_shape(shape)
        shape.references += 1
        return shape

    def release_shape(self, shape: Shape) -> None:
        shape.references -= 1
        if not shape.references:
            del self.shapes[shape.key]
            self.waiting.remove_shape(shape)

    def _bind(self, shape: Shape) -> None:
        """Look up the queue and the priority that a shape names, under the present quotas."""
        book, priority, name = self.quotas, shape.requirements.get("priority", 0), shape.requirements["queue"]
        shape.priority = priority if isinstance(priority, int) else book.priority_classes.get(priority, shape.priority)
        stopped = name in book.local_queues and book.local_queues[name]["stop"] != "None"
        shape.queue = None if stopped or "group" in shape.requirements else book.queue_behind(name)
        shape.options = None

    def rebind(self) -> None:
        """Bring trees, lines and indexes up to date after quota objects have changed."""
        before = {shape: (shape.parking, shape.reserved_seq, shape.queue) for shape in self.shapes.values()}
        for shape in before:
            self.waiting.withdraw(shape)
        self.quotas.rebuild()
        for shape in before:
            self._bind(shape)
            self.waiting.reposition(shape)
        for shape, (parking, reserved_seq, queue) in before.items():
            if parking and (shape.queue is queue or parking.reason == "held"):
                self.waiting.park(shape, parking, reserved_seq or self.seq)
