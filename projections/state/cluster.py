"""The state that the log adds up to. A decision may depend on this, and on nothing else."""

from collections import Counter, OrderedDict
from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple, cast

import orjson

from ...events import limits
from ...events.errors import Refused
from ...events.ids import GrantId, WorkloadId
from ...events.log import DEFAULT_NODE_TIMEOUT_S, Outcome, WorkloadSubmitted
from ...events.users import ROOT
from ...events.values.amounts import sum_of
from ...events.values.arrays import find_task, named_index, not_for_one_task
from ...events.workload_specs import Requirements
from .deadlines import DeadlineKey, Timed
from .expected_ends import ExpectedEnds
from .keyed_heap import KeyedHeap
from .meter import Meter
from .names import ByNameAndUser, drop_name, enter_name, meant_by, no_such_name, resolve_name
from .node_index import Nodes
from .quota_book import QuotaBook
from .remembered import Remembered
from .run_times import Estimate, RunTimes, estimate_without_history
from .task_sets import ArrayTasks
from .turn_order import RecentUsage, TurnOrder, recent_usage
from .waiting import Waiting
from .workloads import Grant, Queue, Shape, Workload

ENDED_KEPT = 100_000  # How many ended workloads can still be named in `after`, and how many spent keys are known.
_NAMES_SUGGESTED = 200  # The latest, among which a similar one is looked for.

KeyUse = WorkloadId | Literal[""]  # The workload that an event with a key submitted. Empty if it submitted none.

_RULES_WITHOUT_USERS = 1  # The snapshots of these rules have no usage or history, so their events add to none either.
_LONGEST_WATCHED_S = 365 * 86400.0  # No pass is run only because a grant has outlived a longer expected time.

_REQUIREMENTS = tuple(Requirements.__annotations__)


class Ended(NamedTuple):
    """What is remembered of a workload that has ended."""

    name: str | None
    outcome: Outcome
    user: str | None
    array: ArrayTasks | None = None
    size_bytes: int = 0  # An array's, on a shared cluster, as its indexes can take much memory.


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


class Rejections(NamedTuple):
    """How many of a user's events were logged as rejected in the period that began with the first of them."""

    since: float
    events: int


class UnfinishedByOwner:
    """What each user of a shared cluster has unfinished."""

    def __init__(self) -> None:
        self.workloads: Counter[str] = Counter()
        self.size_bytes: Counter[str] = Counter()
        self.shapes: Counter[str] = Counter()

    def count(self, workload: Workload, owner: str, sign: int) -> None:
        self.workloads[owner] += sign
        self.size_bytes[owner] += sign * workload.size_bytes


class Cluster:
    def __init__(self) -> None:
        self.seq = 0  # Of the last event,
        self.now = 0.0  # and that event's time.
        self.rules = 0  # The version of the rules that the current term decides by.
        self.node_timeout_s = DEFAULT_NODE_TIMEOUT_S  # The current term's.
        self.shared = False  # Whether users must prove who they are, and work runs as its owner.
        self.users: dict[str, list[str]] = {ROOT: []}  # Those with an account on a shared cluster, and their groups.
        self.rejections: dict[str, Rejections] = {}  # By sender, on a shared cluster.
        self.paused: Pause | None = None
        # What passes had no budget left to end. No cycle runs until these have ended.
        self.pending_endings: OrderedDict[WorkloadId, PendingEnding] = OrderedDict()
        self.nodes = Nodes()
        self.quotas = QuotaBook()
        self.workloads: dict[WorkloadId, Workload] = {}  # Those that haven't ended.
        self.shapes: dict[bytes, Shape] = {}
        self.grants: dict[GrantId, Grant] = {}
        self.ended: dict[WorkloadId, Ended] = {}
        self.ended_ids: Remembered[WorkloadId] = Remembered()  # Says which of `ended` to forget next.
        self.ended_bytes: Counter[str] = Counter()  # The sum of their `size_bytes`, by user.
        self.names: ByNameAndUser[WorkloadId] = {}
        self.keys: ByNameAndUser[KeyUse] = {}  # Idempotency keys.
        # Those of `keys` that no unfinished workload has, each with its user.
        self.spent_keys: Remembered[tuple[str, str | None]] = Remembered()
        self.gpu_demand: Counter[str] = Counter()  # The sum of all that GPU work has asked for, which guides packing.
        self.run_times = RunTimes()

        # Indexes of the above, so that an event costs only what it touches.
        self.waiting = Waiting()
        self.unfinished_of = UnfinishedByOwner()
        self.clients: dict[str, dict[WorkloadId, None]] = {}  # The workloads that end when each client leaves.
        self.awaiting_exit: dict[GrantId, Grant] = {}  # Admitted, but stopped work may still be in their place.
        self.exiting: dict[GrantId, Grant] = {}  # Stopped, but their processes are still there.
        self.incomplete_groups: dict[GrantId, Grant] = {}  # Groups that have lost bundles.
        self.grants_with_limit = 0  # How many have a time limit.
        self.expected_ends: ExpectedEnds[Grant] | None = None  # Kept once a reservation has read it.
        # The unfinished workloads by name and user, oldest first. It is kept once `namesakes` has read it.
        self.unfinished_named: dict[tuple[str, str | None], dict[WorkloadId, None]] | None = None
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
        deadline, review = self.deadlines.first_key()[0] if self.deadlines else None, self.next_review()
        return review if deadline is None or (review is not None and review < deadline) else deadline

    def is_admin(self, user: str) -> bool:
        """On a personal cluster, everyone is."""
        return not self.shared or user == ROOT or self.is_listed(user, self.quotas.admins)

    def is_listed(self, user: str, listed: list[str]) -> bool:
        """Whether a list of users and @groups includes a user."""
        return user in listed or any(f"@{group}" in listed for group in self.users.get(user, ()))

    def recent_rejections(self, user: str, now: float) -> Rejections:
        past = self.rejections.get(user)
        return past if past and now < past.since + limits.REJECTION_PERIOD_S else Rejections(now, 0)

    def resolve(self, job: str, user: str | None = None) -> WorkloadId | None:
        """The id of the workload, unfinished or lately ended, that a user means by an id, NAME or USER/NAME."""
        if job in self.workloads or job in self.ended:
            return WorkloadId(job)
        return resolve_name(job, user, self.names.get)

    def known_job(self, job: str, user: str | None) -> WorkloadId:
        """As `resolve`, but a job that isn't known is refused."""
        if workload_id := self.resolve(job, user):
            return workload_id
        if (task := find_task(job, partial(self.resolve, user=user))) and self.array_of(task[0]):
            raise not_for_one_task(job)
        if job.isdecimal():
            raise Refused(f"There is no job {job}.")
        raise no_such_name(job, user, self.names.get(job), islice(reversed(self.names.items()), _NAMES_SUGGESTED))

    def known_task(self, job: str, user: str | None) -> tuple[WorkloadId, int | None]:
        """The id of a job, and if `job` names one task of it, that task's index."""
        if self.resolve(job, user) is None and (task := find_task(job, partial(self.resolve, user=user))):
            array = self.array_of(task[0])
            return task[0], named_index(job, array.spans if array else None, task[1])
        return self.known_job(job, user), None

    def array_of(self, workload_id: WorkloadId) -> ArrayTasks | None:
        """The tasks of an array that is unfinished or has lately ended."""
        known = self.workloads.get(workload_id) or self.ended.get(workload_id)
        return known.array if known else None

    def namesakes(self, name: str, user: str | None) -> Collection[WorkloadId]:
        """The unfinished workloads that have this name and this user, oldest first."""
        if self.unfinished_named is None:
            self.unfinished_named = {}
            for workload in self.workloads.values():
                self.file_by_name(workload)
        return self.unfinished_named.get((name, user), ())

    def file_by_name(self, workload: Workload) -> None:
        if workload.name and self.unfinished_named is not None:
            self.unfinished_named.setdefault((workload.name, workload.user), {})[workload.id] = None

    def unfile_by_name(self, workload: Workload) -> None:
        if workload.name and self.unfinished_named:
            del (namesakes := self.unfinished_named[workload.name, workload.user])[workload.id]
            if not namesakes:
                del self.unfinished_named[workload.name, workload.user]

    def earlier_use(self, key: str, user: str | None) -> KeyUse | None:
        """What an earlier event did that had this user's key, or None if the key is new."""
        return meant_by(user, self.keys.get(key))

    def spend_key(self, key: str, user: str | None, workload: KeyUse = "") -> None:
        enter_name(self.keys, key, user, workload)
        for old_key, its_user in self.spent_keys.add(user if self.shared else None, (key, user), ENDED_KEPT):
            drop_name(self.keys, old_key, its_user)

    @property
    def knows_users(self) -> bool:
        return self.rules != _RULES_WITHOUT_USERS

    def needs_ledger(self, queue: Queue) -> bool:
        return self.knows_users and (queue.spec["strategy"] == "Backfill" or "per_user" in queue.spec)

    def usage_of(self, queue: Queue, user: str | None, at: float) -> RecentUsage:
        """A user's recent usage of a queue. Its users are in the order of this at `queue.ledger.counted_at`."""
        if not (queue.ledger and (entry := queue.ledger.by_user.get(user or ""))):
            return RecentUsage()
        size_of = partial(queue.size_of, on_nodes=self.nodes.rough_total())
        return recent_usage(entry, max(at, queue.ledger.counted_at), size_of)

    def estimate(self, workload: Workload) -> Estimate:
        """How long one of a workload's tasks is expected to run."""
        shape, user = workload.shape, workload.user
        if user and user in self.run_times.by_user and shape.ends_by_itself:
            return self.run_times.estimate(user, workload.kind_of_job, shape.requirements.get("time_s"))
        return estimate_without_history(shape.requirements.get("time_s"))

    def first_in_line(self, queue: Queue) -> Shape | None:
        """The shape whose turn it is in a queue."""
        if len(queue.line.members) > 1 and queue.takes_turns:
            return self.turn_order(queue).first()
        return queue.line.first() if queue.line.members else None

    def turn_order(self, queue: Queue) -> TurnOrder[Shape]:
        """The order of a queue whose users take turns."""
        assert queue.ledger
        order, on_nodes = queue.turn_order, self.nodes.rough_total()
        if not (order and order.is_current(on_nodes)):
            order = queue.turn_order = TurnOrder(queue.line.members, queue.ledger, on_nodes, queue.size_of)
        return order

    def ends_of(self, queue: Queue | None = None) -> ExpectedEnds[Grant]:
        """The expected ends of a queue's grants, or of all."""
        scope = queue or self
        if scope.expected_ends is None:
            scope.expected_ends = ExpectedEnds((each for each in scope.grants.values() if not each.stopped), self.now)
        return scope.expected_ends

    def next_review(self) -> float | None:
        """When the passing of time may next let in work that a reservation holds back.

        That is when a grant's expected end is put off, or when such work has waited long enough to go first.
        """
        waiting = self.waiting
        if not (waiting.held_back.queues and (waiting.reservers or waiting.other_reservers or self.incomplete_groups)):
            return None
        at, revision = waiting.held_back.next_overdue(self.now), self.ends_of().next_revision(self.now)
        if revision and revision[0] - revision[1].started_at < _LONGEST_WATCHED_S:
            return revision[0] if at is None else min(at, revision[0])
        return at

    def shape_user(self, event: WorkloadSubmitted) -> str:
        """The user of a submission's shape, which is empty unless its queue keeps a ledger."""
        queue = None if "group" in event else self.quotas.queue_behind(event["queue"])
        return event.get("user", "") if queue and queue.ledger else ""

    def has_shape(self, event: WorkloadSubmitted) -> bool:
        return _shape_key(event, self.shape_user(event)) in self.shapes

    def use_shape(self, event: Requirements, user: str = "") -> Shape:
        """Find or make the shape with these requirements and this user, and count one more reference to it."""
        key = _shape_key(event, user)
        shape = self.shapes.get(key)
        if shape is None:
            requirements = cast(Requirements, {name: event.get(name) for name in _REQUIREMENTS if name in event})
            bundles, needs = event["bundles"], _shape_key({**event, "owner": ""}, "")
            shape = self.shapes[key] = Shape(key, needs, user, requirements, event["kind"], bundles, sum_of(bundles))
            self._bind(shape)
            self.waiting.add_shape(shape)
            if "owner" in requirements:
                self.unfinished_of.shapes[requirements["owner"]] += 1
        shape.references += 1
        return shape

    def release_shape(self, shape: Shape) -> None:
        shape.references -= 1
        if not shape.references:
            del self.shapes[shape.key]
            self.waiting.remove_shape(shape)
            if "owner" in shape.requirements:
                self.unfinished_of.shapes[shape.requirements["owner"]] -= 1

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


def _shape_key(event: Requirements, user: str) -> bytes:
    return orjson.dumps([*map(event.get, _REQUIREMENTS)]) + user.encode()
