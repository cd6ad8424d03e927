"""Workloads, their shapes, and the grants under which their tasks run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...events.log import Kind, Outcome, Reason, Requirements, StopReason, TaskFinished, Wake
from ...events.values.amounts import MILLI, PODS, Amounts
from .keyed_heap import KeyedHeap
from .nodes import Node, Room
from .quotas import Charge, FlavorOption, Queue
from .task_ranges import TaskRanges

QueuePosition = tuple[int, int]  # Minus the priority, then the turn. Lower goes first.
TaskId = tuple[str, int]  # A workload's id, and an index.


class Parking(NamedTuple):
    reason: Reason
    wakes: tuple[Wake, ...] = ()
    never: bool = False
    reserves: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Shape:
    """Workloads with equal needs. They wait in one line, and a failed try of the first speaks for all."""

    key: bytes
    requirements: Requirements
    kind: Kind
    bundles: list[Amounts]
    request: Amounts  # The sum of the bundles.
    priority: int = 0
    queue: Queue | None = None  # None in a group, and while the queue is missing or its LocalQueue is stopped.
    references: int = 0  # Workloads and grants.
    waiting: "KeyedHeap[int, Workload]" = field(default_factory=KeyedHeap)
    waiting_tasks: int = 0
    running: int = 0  # Grants, but for the stopped.
    queue_position: QueuePosition | None = None  # That of its first waiting workload.
    parking: Parking | None = None
    reserved_seq: int = 0  # When it got its queue's reservation.
    task_s: float | None = None  # How long its tasks have been taking.
    options: list[list[FlavorOption]] | None = None  # A cache of the flavors that it could take, until quotas change.

    @property
    def on_nodes(self) -> bool:
        return self.kind != "external"

    @property
    def two_phase(self) -> bool:
        """Groups and gangs prepare and commit. Other work starts with one order."""
        return self.kind == "group" or (len(self.bundles) > 1 and self.on_nodes)

    def charge(self, flavors: dict[str, str]) -> Charge:
        charge = {}
        for name, flavor in flavors.items():
            charge[flavor, name] = len(self.bundles) * MILLI if name == PODS else self.request[name]
        return charge


@dataclass(slots=True)
class AttemptCounts:
    """What a task has used up. One that is on its first attempt has no history."""

    attempts: int = 0
    retries: int = 0
    restarts: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Workload:
    id: str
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
    submitted: int  # Its first turn in a queue: a `seq`.
    enqueued: int  # Its turn in a BalancedFIFO queue.
    since: float  # When it was last enqueued.
    unstarted: TaskRanges
    waiting_tasks: int
    unfinished: int
    granted: int = 0  # Tasks in grants.
    turn: int = 0  # Its key in its shape's line, or 0 while it isn't in line.
    blockers: int = 0  # Dependencies that haven't succeeded yet.
    failure: tuple[Outcome, int | None, str] | None = None  # Of the first task that didn't succeed.
    attempt_counts: dict[int, AttemptCounts] | None = None
    grants: "dict[int, Grant] | None" = None
    dependants: dict[str, None] | None = None
    members: dict[str, None] | None = None  # The work in a group.

    @property
    def label(self) -> str:
        return self.name or f"job {self.id}"

    @property
    def startable(self) -> int:
        """How many tasks could start now, given room."""
        if self.on_hold or self.blockers:
            return 0
        if self.throttle is None:
            return self.waiting_tasks
        return max(0, min(self.waiting_tasks, self.throttle - self.granted))

    def attempts_of(self, index: int) -> AttemptCounts:
        return (self.attempt_counts and self.attempt_counts.get(index)) or AttemptCounts()

    def granted_indexes(self) -> Iterator[int]:
        """Its tasks that are in grants, and have no outcome yet."""
        for grant in (self.grants or {}).values():
            yield from grant.indexes_by_workload("granted", "started").get(self.id, ())

    def unfinished_among(self, indexes: Iterable[int]) -> set[int]:
        granted = set(self.granted_indexes())
        return {index for index in indexes if index in granted or self.unstarted.holds(index)}

    def own_grant(self) -> "Grant | None":
        """A group's grant, unless it waits or was stopped."""
        return next((grant for grant in (self.grants or {}).values() if not grant.stopped), None)


@dataclass(slots=True, eq=False, repr=False)
class BundlePlacement:
    """Where one bundle is."""

    node: Node
    room: Room  # What it draws on: the node, or a group's bundle there.
    bundle: Amounts
    devices: list[int]
    in_bundle: int | None = None  # Which of the group's.
    phase: Literal["placed", "prepared", "committed"] = "placed"
    inside: Room | None = None  # In a group's bundle, what its work has left.


TaskState = Literal["granted", "started", "void"]  # A void task has its outcome, but its node hasn't let go yet.


@dataclass(slots=True, eq=False, repr=False)
class Grant:
    """Quota and room, given by one admission. With more than one task, it is a lease."""

    id: int
    workload: str  # The one that was admitted.
    shape: Shape
    queue: Queue | None
    flavors: dict[str, str]
    charge: Charge
    placements: list[BundlePlacement | None]  # None is a lost bundle.
    tasks: dict[TaskId, TaskState]
    admitted_at: float
    awaiting_exit: bool = False
    stopped: StopReason | None = None
    ends_at: float | None = None  # By its time limit.
    deadlines: dict[str, float] | None = None
    ranks: set[int] | None = None  # A started gang's ranks that haven't exited,
    failure: TaskFinished | None = None  # and the first that went wrong.
    port: int = 0
    lost_bundle_at: float | None = None  # When a group last lost a bundle.

    @property
    def launched(self) -> bool:
        """Whether a node was ordered to start processes for it."""
        if self.shape.two_phase:
            return self.ranks is not None
        return self.shape.on_nodes and not self.awaiting_exit

    def occupy(self, sign: int = 1) -> None:
        """Count it in the books of its queue and rooms, or with -1, take it out."""
        if self.queue:
            self.queue.charge(self.charge, sign)
        for placement in self.placements:
            if placement:
                placement.room.take(placement.bundle, placement.devices, sign)

    def indexes_by_workload(self, *states: TaskState) -> dict[str, list[int]]:
        """Its tasks, or only those in the given states."""
        indexes: dict[str, list[int]] = {}
        for (workload, index), state in self.tasks.items():
            if not states or state in states:
                indexes.setdefault(workload, []).append(index)
        return indexes

    def bundles_in(self, *phases: str) -> list[int]:
        return [number for number, placement in enumerate(self.placements) if placement and placement.phase in phases]

    def lost_bundles(self) -> list[int]:
        return [number for number, placement in enumerate(self.placements) if placement is None]
