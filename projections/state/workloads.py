"""Queues, the workloads that wait in them, and the grants under which their tasks run.

These records point at each other in both directions, so they share one file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple
from zlib import crc32

import orjson

from ...events.ids import GrantId, TaskId, WorkloadId
from ...events.log import Ending, Outcome, StopReason, TaskFinished, Wake
from ...events.quota_specs import QueueSpec, ResourceGroup, plain_queue
from ...events.values.amounts import CPU, MILLI, PODS, Amounts, kinds_of
from ...events.workload_specs import Kind, Requirements
from .calendar import UNTIMED_LEAD_S
from .deadlines import DeadlinePurpose
from .dependencies import Dependants, Milestone, Unmet
from .expected_ends import ExpectedEnds
from .keyed_heap import KeyedHeap
from .ledger import Ledger
from .nodes import Node, OwnedSlot, Room, SlotKind
from .parked import ParkedShapes, Parking
from .quotas import Charge, FlavorOption, Member
from .run_times import Estimate, Outlook, outlook_of
from .task_ranges import TaskRanges
from .task_sets import ArrayTasks, TaskSet, joined
from .turn_order import QueuePosition, TurnOrder

_WAKES_BY_QUEUE: tuple[Wake, ...] = ("quota", "admission", "nodes")


@dataclass(slots=True, eq=False, repr=False)
class Queue(Member):
    tree: Tree = field(init=False)
    spec: QueueSpec = field(default_factory=plain_queue)
    deleted: bool = False  # It is removed when its last grant ends.
    inactive: str = ""  # Why it admits nothing, or empty if it does.
    preempts: bool = False  # Whether any policy lets its work preempt.
    group_of: dict[str, ResourceGroup] = field(default_factory=dict)  # By resource. One not here is unlimited.
    line: KeyedHeap[QueuePosition, Shape] = field(default_factory=KeyedHeap)  # Its waiting shapes.
    # Shapes that could never fit, or are at their user's limit, wait here instead, so that they hold nobody back.
    # In StrictFIFO, those that could never fit stay in line.
    infeasible: KeyedHeap[QueuePosition, Shape] = field(default_factory=KeyedHeap)
    parked: dict[Wake, ParkedShapes[Shape]] = field(
        default_factory=lambda: {wake: ParkedShapes() for wake in _WAKES_BY_QUEUE}
    )
    reserver: Shape | None = None  # In Backfill, the blocked shape that others may pass but not delay.
    grants: dict[GrantId, Grant] = field(default_factory=dict)  # Not the stopped ones,
    exiting: int = 0  # of which this many are still exiting.
    # An index of `grants`, kept once preemption has read it.
    by_priority: dict[int, dict[GrantId, Grant]] | None = None
    expected_ends: ExpectedEnds[Grant] | None = None  # Another, kept once a reservation has read it.
    # In a cohort, its grants of which no quota lists any resource. They count as borrowing.
    unlisted: dict[GrantId, Grant] = field(default_factory=dict)
    ledger: Ledger | None = field(default_factory=Ledger)  # Kept in Backfill, and where `per_user` is set.
    turn_order: TurnOrder[Shape] | None = None  # An index of `line`, kept once a cycle has read it.
    at_user_limit: dict[str, dict[Shape, None]] = field(default_factory=dict)  # The shapes parked for that, by user.

    @property
    def takes_turns(self) -> bool:
        """Whether its users take turns by their usage."""
        return self.ledger is not None and self.spec["strategy"] == "Backfill"

    def size_of(self, resource: str, on_nodes: Amounts) -> int:
        """The most of a resource that its work could have: by quota, or where none limits it, what the nodes have."""
        if group := self.group_of.get(resource):
            return sum(self.most((flavor, resource)) for flavor in group["flavors"])
        return on_nodes.get(resource, 0)

    def held_by(self, user: str) -> Amounts:
        return entry.held if self.ledger and (entry := self.ledger.by_user.get(user)) else {}

    def over_user_limit(self, shape: Shape, if_idle: bool = False) -> list[str]:
        """The resources of which one more task would take its user past `per_user`."""
        held, request = {} if if_idle else self.held_by(shape.user), shape.request
        limits = self.spec.get("per_user", {})
        return [name for name in request if name in limits and held.get(name, 0) + request[name] > limits[name]]

    def add_grant(self, grant: Grant) -> None:
        self.grants[grant.id] = grant
        if self.parent and self.group_of.keys().isdisjoint(grant.flavors):
            self.unlisted[grant.id] = grant
        if self.by_priority is not None:
            self.by_priority.setdefault(grant.shape.priority, {})[grant.id] = grant

    def remove_grant(self, grant: Grant) -> None:
        del self.grants[grant.id]
        self.unlisted.pop(grant.id, None)
        if self.by_priority is not None:
            del (peers := self.by_priority[grant.shape.priority])[grant.id]
            if not peers:
                del self.by_priority[grant.shape.priority]

    def in_victim_order(self) -> Iterator[Grant]:
        """Its grants by rising priority, and then the newest first."""
        if self.by_priority is None:
            self.by_priority = {}
            for grant in self.grants.values():
                self.add_grant(grant)
        for _, peers in sorted(self.by_priority.items()):
            yield from reversed(peers.values())

    def has_some(self, resource: str) -> bool:
        """Whether any of a resource is free, in any flavor."""
        group = self.group_of.get(resource)
        return group is None or any(self.free((flavor, resource)) > 0 for flavor in group["flavors"])

    def is_entitled_to(self, request: Amounts) -> bool:
        """Whether the reservation of a request binds other queues too.

        The request must be within the queue's own quota. It must also either fit that quota now, or need more than the
        queue uses, so that the end of the queue's own work couldn't make room for it.
        """
        fits_now, exceeds_use = True, False
        for resource, amount in request.items():
            if group := self.group_of.get(resource):
                flavor_resources = [(flavor, resource) for flavor in group["flavors"]]
                uses = [
                    (self.used.get(flavor_resource, 0), self.quota.get(flavor_resource, 0))
                    for flavor_resource in flavor_resources
                ]
                if all(amount > quota for _, quota in uses):
                    return False
                fits_now &= any(used + amount <= quota for used, quota in uses)
                exceeds_use |= any(used < amount for used, _ in uses)
        return fits_now or exceeds_use

    def limited(self, charge: Charge) -> Charge:
        """The part of a charge that some quota limits."""
        return {
            flavor_resource: amount for flavor_resource, amount in charge.items() if flavor_resource[1] in self.group_of
        }


@dataclass(slots=True, eq=False, repr=False)
class Tree:
    """Queues that can borrow from each other, or a lone queue."""

    root: Member
    queues: list[Queue] = field(default_factory=list)
    strict_queues: list[Queue] = field(default_factory=list)
    # Tasks that were preempted can't be again until something happens from outside, which rules out endless circles.
    shielded_tasks: set[TaskId] = field(default_factory=set)


@dataclass(slots=True, eq=False, repr=False)
class Shape:
    """Workloads with equal needs. They wait in one line, and a failed try of the first speaks for all.

    In a queue that keeps a ledger, they have one user too.
    """

    key: bytes
    needs: bytes  # Its key without the user.
    user: str  # Empty for work that names none, and where users aren't told apart.
    requirements: Requirements
    kind: Kind
    bundles: list[Amounts]
    request: Amounts  # The sum of the bundles.
    priority: int = 0
    queue: Queue | None = None  # None in a group, and while the queue is missing or its LocalQueue is stopped.
    references: int = 0  # How many workloads and grants have it. At 0 it is forgotten.
    waiting: KeyedHeap[int, Workload] = field(default_factory=KeyedHeap)
    waiting_tasks: int = 0
    running: int = 0  # How many grants have it, not counting stopped ones.
    queue_position: QueuePosition | None = None  # That of its first waiting workload.
    parking: Parking | None = None
    reserved_seq: int = 0  # When it got its queue's reservation.
    served_at: float = 0.0  # When one of its tasks last got or gave up a grant, if its queue keeps a ledger.
    overdue_turn: int = 0  # That of a workload which stays overdue, though a later job of its user has passed it.
    task_s: float | None = None  # How long its tasks have been taking.
    options: list[list[FlavorOption]] | None = None  # A cache of the flavors that it could take, until quotas change.
    bundle_kinds: list[list[int]] = field(init=False)  # The numbers of its bundles, with equal ones together.
    slot: OwnedSlot | None = field(init=False)  # What each bundle takes on its node. None if it starts no process.
    on_nodes: bool = field(init=False)  # All work but external work is.
    two_phase: bool = field(init=False)  # Whether nodes first prepare and then commit it, as for groups and gangs.

    def __post_init__(self) -> None:
        self.bundle_kinds = kinds_of(self.bundles)
        self.on_nodes = self.kind != "external"
        self.two_phase = self.kind == "group" or (len(self.bundles) > 1 and self.on_nodes)
        if self.kind in ("group", "external"):
            self.slot = None
        else:
            kind: SlotKind = "zero_resource_tasks" if self.bundles == [{}] and self.kind != "actor" else "tasks"
            self.slot = kind, self.requirements.get("owner")

    @property
    def distinct_bundles(self) -> list[Amounts]:
        return [self.bundles[numbers[0]] for numbers in self.bundle_kinds]

    @property
    def ends_by_itself(self) -> bool:
        """Whether it runs until it is done. An actor or a group lasts until it is ended, so no history tells of it."""
        return self.kind not in ("actor", "group")

    @property
    def waits_since(self) -> float:
        return self.waiting.first().waits_since

    @property
    def lead_s(self) -> float:
        """How long before a node's maintenance its work must start there, at the latest."""
        return self.requirements.get("time_s") or (inf if "uninterruptible" in self.requirements else UNTIMED_LEAD_S)

    def charge(self, flavors: dict[str, str]) -> Charge:
        charge = {}
        for name, flavor in flavors.items():
            charge[flavor, name] = len(self.bundles) * MILLI if name == PODS else self.request[name]
        return charge


@dataclass(slots=True)
class AttemptCounts:
    """The attempts that a task has had. None are kept for a task that is on its first."""

    attempts: int = 0
    retries: int = 0
    restarts: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Workload:
    id: WorkloadId
    shape: Shape
    name: str | None
    user: str | None
    key: str | None
    client: str | None
    detached: bool
    program: bytes  # As JSON, which is smaller, and nothing for the garbage collector to walk.
    each: list[str] | None
    throttle: int | None
    retries: int
    restarts: int
    on_hold: bool
    submitted: int  # The `seq` of its submission, which is its turn in most queues.
    enqueued: int  # The `seq` at which it last began to wait, which is its turn in BalancedFIFO,
    since: float  # and the time of that.
    unstarted: TaskRanges  # Not those that are `blocked`.
    waiting_tasks: int
    unfinished: int
    granted: int = 0  # How many of its tasks are in grants.
    turn: int = 0  # Its key in its shape's line, or 0 while it isn't in line.
    blockers: int = 0  # How many of its `unmet` dependencies hold back all of its tasks.
    failure: tuple[Outcome, int | None, str] | None = None  # Of the first task that didn't succeed.
    attempt_counts: dict[int, AttemptCounts] | None = None
    grants: dict[GrantId, Grant] | None = None
    dependants: Dependants | None = None
    members: dict[WorkloadId, None] | None = None  # The work in a group.
    held_by_admin: bool = False  # It is `on_hold`, and its owner can't release it.
    lost_after_s: float | None = None
    labels: dict[str, str] | None = None
    size_bytes: int = 0  # What it counts as, towards its owner's limit.
    array: ArrayTasks | None = None
    unmet: Unmet | None = None
    blocked: TaskSet | None = None  # The tasks that wait for dependencies of their own.
    after_futures: str | None = None  # In words, what all of its tasks wait for until their client says otherwise.
    deadlines: dict[DeadlinePurpose, float] | None = None  # Only `begin`, until that time has come.
    # By user, the grants that passed it on an expected run time, each with the start that was reserved for it then.
    passers: dict[str, dict[GrantId, float]] | None = None
    # By task of a batch of calls, or under `ALL_TASKS`, the node of the call that it needed which ended last.
    input_nodes: dict[int, str] | None = None
    awaited_by: dict[str, GrantId] | None = None  # The clients that wait for an actor, each with its job's grant.
    cached_kind: int | None = None

    @property
    def seq(self) -> int:
        return self.submitted

    @property
    def begin_at(self) -> float | None:
        """The time before which it may not start, while that is ahead."""
        return self.deadlines["begin"] if self.deadlines else None

    @property
    def label(self) -> str:
        return self.name or f"job {self.id}"

    @property
    def kind_of_job(self) -> int:
        """A checksum of its size, its time limit, and its command or function."""
        if self.cached_kind is None:
            program, shape = orjson.loads(self.program), self.shape
            runs = program.get("function") or program.get("command")
            self.cached_kind = crc32(orjson.dumps([shape.bundles, shape.requirements.get("time_s"), runs]))
        return self.cached_kind

    @property
    def waits_since(self) -> float:
        """From when its next task's wait counts. In an array, each task takes its own turn, after the one before it."""
        return max(self.since, self.shape.served_at) if self.array else self.since

    def was_delayed_by(self, user: str, now: float) -> bool:
        """Whether a job of this user passed it on an expected run time, and then ran past the reserved start."""
        return bool(self.passers and user in self.passers and min(self.passers[user].values()) <= now)

    @property
    def startable(self) -> int:
        """How many tasks could start now, given room."""
        if self.on_hold or self.blockers or self.after_futures or self.deadlines:
            return 0
        if self.throttle is None:
            return self.waiting_tasks
        return max(0, min(self.waiting_tasks, self.throttle - self.granted))

    @property
    def is_throttled(self) -> bool:
        return self.throttle is not None and self.granted >= self.throttle

    def attempts_of(self, index: int) -> AttemptCounts:
        return (self.attempt_counts and self.attempt_counts.get(index)) or AttemptCounts()

    def granted_indexes(self) -> Iterator[int]:
        """Its tasks that are in grants, and have no outcome yet."""
        for grant in (self.grants or {}).values():
            yield from grant.indexes_by_workload("granted", "started").get(self.id, ())

    def unfinished_among(self, indexes: Iterable[int]) -> set[int]:
        asked = set(indexes)
        blocked = filter(self.blocked.holds, asked) if self.blocked else ()
        return asked.intersection(self.granted_indexes()).union(self.unstarted.among(asked), blocked)

    def unfinished_tasks(self) -> TaskSet:
        ranges = [*self.unstarted, *(self.blocked or ()), *TaskSet.of(self.granted_indexes())]
        return TaskSet(joined(sorted(ranges, key=lambda each: each.start)))

    def has_started(self) -> bool:
        """Whether each of its tasks has started at some time, or has ended."""
        grants, tried = (self.grants or {}).values(), self.attempt_counts or {}
        if self.shape.kind == "group":
            return any(grant.bundles_in("committed") for grant in grants)
        if self.blocked or not all(index in tried for index in self.unstarted.in_order()):
            return False
        tasks = (each for grant in reversed(grants) for each in grant.tasks.items())  # The newest start last.
        return all(index in tried for (workload, index), state in tasks if workload == self.id and state == "granted")

    def milestone_of(self, index: int) -> Milestone | None:
        """How far one task of an array has got. It is None if the task has never started."""
        states = {grant.tasks.get((self.id, index)) for grant in (self.grants or {}).values()}
        if "started" in states or index in (self.attempt_counts or ()):
            return "started"
        if "granted" in states or self.unstarted.holds(index) or (self.blocked and self.blocked.holds(index)):
            return None
        return self.array.outcome_of(index) if self.array else None

    def never_started_among(self, indexes: Iterable[int]) -> set[int]:
        """Those that are sure not to have begun. Of a task that a node was told to start, only that node knows."""
        launched = (grant for grant in (self.grants or {}).values() if grant.launched or not grant.shape.on_nodes)
        may_have_begun = {index for grant in launched for workload, index in grant.tasks if workload == self.id}
        tried = self.attempt_counts or {}
        return {index for index in self.unfinished_among(indexes) - may_have_begun if index not in tried}

    def running_grant(self, index: int) -> Grant | None:
        """The one under which a node was told to run this task, unless that was stopped."""
        grants = (grant for grant in (self.grants or {}).values() if grant.launched and not grant.stopped)
        return next((grant for grant in grants if (self.id, index) in grant.tasks), None)

    def own_grant(self) -> Grant | None:
        """A group's grant, unless it waits or was stopped."""
        return next((grant for grant in (self.grants or {}).values() if not grant.stopped), None)


@dataclass(slots=True, eq=False, repr=False)
class BundlePlacement:
    """Where one bundle is."""

    node: Node
    room: Room  # What it draws on: the node, or a group's bundle there.
    bundle: Amounts
    devices: list[int]
    in_bundle: int | None = None  # For work in a group, the number of the group's bundle that it draws on.
    phase: Literal["placed", "prepared", "committed"] = "placed"
    inside: Room | None = None  # For a group's own bundle, what the work inside it leaves free.


TaskState = Literal["granted", "started", "void"]  # A void task was cancelled, but its node still has it.


class Loan(NamedTuple):
    """CPUs that a nested call runs on, and that a lender is charged for."""

    of_quota: int = 0  # Lent only within one queue and flavor,
    of_room: int = 0  # and only within one node or bundle.

    @classmethod
    def total(cls, loans: Iterable[Loan]) -> Loan:
        return cls(*map(sum, zip(*loans, strict=True)))

    def less(self, other: Loan) -> Loan:
        return Loan(self.of_quota - other.of_quota, self.of_room - other.of_room)


@dataclass(slots=True, eq=False, repr=False)
class Grant:
    """Quota and room, given by one admission. With more than one task, it is a lease."""

    id: GrantId
    workload: WorkloadId  # The one that was admitted. A lease may hold tasks of others too.
    shape: Shape
    queue: Queue | None
    flavors: dict[str, str]
    charge: Charge
    placements: list[BundlePlacement | None]  # None is a lost bundle.
    tasks: dict[TaskId, TaskState]
    admitted_at: float
    started_at: float  # From when its present task's time counts: its start, or until that is known, its admission.
    estimate: Estimate  # How long it was expected to run, when it was admitted or its limit last changed.
    awaiting_exit: bool = False
    stopped: StopReason | None = None
    ends_at: float | None = None  # When its time limit ends it.
    deadlines: dict[DeadlinePurpose, float] | None = None
    ranks: set[int] | None = None  # A started gang's ranks that haven't exited,
    failure: TaskFinished | None = None  # and the first that went wrong.
    port: int = 0
    lost_bundle_at: float | None = None  # When a group last lost a bundle.
    passed: tuple[WorkloadId, ...] = ()  # The blocked workloads that it passed on its expected run time.
    in_books: bool = False  # False once it is stopped, and while a hypothesis supposes that it has ended.
    borrowed: dict[GrantId, Loan] | None = None  # By lender.
    lent_cpus: dict[GrantId, Loan] | None = None  # By borrower.
    outlived_lender: bool = False  # It is charged for CPUs for which it never waited its turn.
    awaits: set[tuple[WorkloadId, str]] | None = None  # The actors that have it in `awaited_by`, each with the client.
    requeued_tasks: tuple[TaskId, ...] = ()  # They are to start again, however they end.

    @property
    def seq(self) -> int:
        return self.id

    @property
    def request(self) -> Amounts:
        """What its queue and its user are charged for."""
        asked = self.shape.request
        if self.borrowed and CPU in asked:
            return asked | {CPU: asked[CPU] - Loan.total(self.borrowed.values()).of_quota}
        return asked

    @property
    def slot(self) -> OwnedSlot | None:
        """A borrower of CPUs shares its caller's."""
        return None if self.borrowed else self.shape.slot

    @property
    def placement(self) -> BundlePlacement:
        """Where it is, for a grant of one bundle on a node."""
        assert self.placements[0]
        return self.placements[0]

    @property
    def present_workload(self) -> WorkloadId:
        """The one whose task runs, or is the next to. In a lease, it needn't be the one that was admitted."""
        return next(iter(self.tasks))[0]

    @property
    def launched(self) -> bool:
        """Whether a node was ordered to start processes for it."""
        if self.shape.two_phase:
            return self.ranks is not None
        return self.shape.on_nodes and not self.awaiting_exit

    @property
    def awaited_until(self) -> float | None:
        """When it will be lost, if a node of it is silent."""
        return self.deadlines.get("patience") if self.deadlines else None

    @property
    def ending_if_lost(self) -> Ending:
        """How its attempt ends if its process vanishes. Work that was told to stop anyway spends no restart."""
        return "lost" if self.stopped in (None, "failed") else "stopped"

    def expected_end(self, now: float) -> float:
        return self.outlook(now).end

    def outlook(self, now: float) -> Outlook:
        return outlook_of(self.started_at, self.estimate.seconds, self.ends_at, now)

    def occupy(self, sign: int = 1) -> None:
        """Count it in the books of its queue and rooms, or with -1, take it out."""
        self.in_books = sign > 0
        if self.queue:
            self.queue.charge(self.charge, sign)
        slot = self.slot
        for placement in self.placements:
            if placement:
                placement.room.take(placement.bundle, placement.devices, sign)
                if slot:
                    placement.node.take_slot(slot, sign)

    def indexes_by_workload(self, *states: TaskState) -> dict[WorkloadId, list[int]]:
        """Its tasks, or only those in the given states."""
        indexes: dict[WorkloadId, list[int]] = {}
        for (workload, index), state in self.tasks.items():
            if not states or state in states:
                indexes.setdefault(workload, []).append(index)
        return indexes

    def bundles_in(self, *phases: str) -> list[int]:
        return [number for number, placement in enumerate(self.placements) if placement and placement.phase in phases]

    def bundles_on(self, node: Node) -> list[int]:
        """Its bundles on a node, except a gang's ranks that have exited."""
        numbers = (number for number, each in enumerate(self.placements) if each and each.node is node)
        return [number for number in numbers if self.ranks is None or number in self.ranks]

    def ranks_on(self, node: Node) -> Sequence[int | None]:
        """For a launched grant, the rank of each of its processes on a node. Unless it is a gang, that is one None."""
        return [None] if self.ranks is None else self.bundles_on(node)

    def nodes(self) -> list[Node]:
        """The nodes of its bundles, each once."""
        return list({each.node: None for each in self.placements if each})

    def silent_nodes(self) -> list[Node]:
        """The unreachable nodes on which it still has something."""
        return [node for node in self.nodes() if node.silent_since is not None and self.bundles_on(node)]

    def lost_bundles(self) -> list[int]:
        return [number for number, placement in enumerate(self.placements) if placement is None]
