"""The state that the log adds up to: all that a decision can depend on."""

from collections import Counter, OrderedDict
from typing import Any, NamedTuple

import orjson

from ...events.log import Outcome, Requirements, Wake
from ...events.values.amounts import sum_of
from .keyed_heap import KeyedHeap
from .node_index import Nodes
from .parked import ParkedShapes
from .quotas import Queue, QuotaBook
from .workloads import Grant, Parking, Shape, Workload

ENDED_KEPT = 100_000  # How many ended workloads can still be named in `after`, and how many spent keys are known.

_NEEDS = tuple(Requirements.__annotations__)


class Ended(NamedTuple):
    name: str | None
    outcome: Outcome


class Pause(NamedTuple):
    """What a pass that was cut had still to try."""

    seq: int
    workloads: tuple[str, ...]
    queues: tuple[str, ...]
    nodes: tuple[str, ...]


class Cluster:
    def __init__(self) -> None:
        self.seq = 0
        self.now = 0.0
        self.rules = 0  # The version that the current term decides by.
        self.paused: Pause | None = None
        self.nodes = Nodes()
        self.quotas = QuotaBook()
        self.workloads: dict[str, Workload] = {}  # The unfinished.
        self.shapes: dict[bytes, Shape] = {}
        self.grants: dict[int, Grant] = {}
        self.ended: OrderedDict[str, Ended] = OrderedDict()
        self.names: dict[str, str] = {}  # The id of the latest workload with each name.
        self.live_keys: dict[str, str] = {}
        self.spent_keys: OrderedDict[str, str] = OrderedDict()
        self.gpu_demand: Counter[str] = Counter()  # All that GPU work has asked for, which guides packing.

        # Indexes, so that an event costs only what it touches.
        self.clients: dict[str, dict[str, None]] = {}  # The workloads that end with each client.
        self.parked: dict[Wake, ParkedShapes] = {
            "nodes": ParkedShapes(),
            "capacity": ParkedShapes(),
            "order": ParkedShapes(),
        }
        self.wanting_room: dict[Queue, None] = {}  # The queues with shapes that wait for nodes.
        self.parked_in_group: dict[str, dict[Shape, None]] = {}
        self.preferring: dict[str, dict[Shape, None]] = {}  # The shapes with an affinity, by node.
        self.reservers: KeyedHeap[int, Shape] = (
            KeyedHeap()
        )  # Those whose reservations may bind other queues, oldest first.
        self.awaiting_exit: dict[int, Grant] = {}
        self.exiting: dict[int, Grant] = {}  # Stopped, and not yet gone.
        self.incomplete_groups: dict[int, Grant] = {}  # Groups with lost bundles.
        self.ending: KeyedHeap[tuple[float, int], Grant] = KeyedHeap()  # Grants that have a time limit.
        self.deadlines: KeyedHeap[tuple[float, int, str], Grant] = KeyedHeap()

    def next_deadline(self) -> float | None:
        """When the scheduler must log `deadline.reached`."""
        if self.paused:
            return self.now
        return self.deadlines.first_key()[0] if self.deadlines else None

    def resolve(self, job: str) -> str | None:
        """The id of the workload, unfinished or lately ended, that has this id or name."""
        return job if job in self.workloads or job in self.ended else self.names.get(job)

    def spend_key(self, key: str, workload: str = "") -> None:
        self.spent_keys[key] = workload
        if len(self.spent_keys) > ENDED_KEPT:
            self.spent_keys.popitem(last=False)

    def use_shape(self, event: Requirements) -> Shape:
        """The shape with these needs, with one more user."""
        key = orjson.dumps([*map(event.get, _NEEDS)])
        shape = self.shapes.get(key)
        if shape is None:
            fields: Any = event
            requirements: Any = {name: fields[name] for name in _NEEDS if name in fields}
            shape = self.shapes[key] = Shape(
                key, requirements, event["kind"], event["bundles"], sum_of(event["bundles"])
            )
            self._bind(shape)
            if "affinity" in event:
                _set_member(self.preferring, event["affinity"]["node"], shape, True)
        shape.references += 1
        return shape

    def release_shape(self, shape: Shape) -> None:
        shape.references -= 1
        if not shape.references:
            del self.shapes[shape.key]
            if affinity := shape.requirements.get("affinity"):
                _set_member(self.preferring, affinity["node"], shape, False)

    def _bind(self, shape: Shape) -> None:
        """Look up what a shape's names mean under the present quotas."""
        book, priority, name = self.quotas, shape.requirements.get("priority", 0), shape.requirements["queue"]
        shape.priority = priority if isinstance(priority, int) else book.priority_classes.get(priority, shape.priority)
        stopped = name in book.local_queues and book.local_queues[name]["stop"] != "None"
        shape.queue = None if stopped or "group" in shape.requirements else book.queue_behind(name)
        shape.options = None

    def line_up(self, workload: Workload, leave: bool = False) -> None:
        """Put a workload in its shape's line if it has a task to start, and take it out if not."""
        shape, turn = workload.shape, 0
        if not leave and workload.startable:
            balanced = shape.queue and shape.queue.spec["strategy"] == "BalancedFIFO"
            turn = workload.enqueued if balanced else workload.submitted
        if turn == workload.turn:
            return
        if workload.turn:
            shape.waiting.drop(workload.turn)
        if turn:
            shape.waiting.put(turn, workload)
        workload.turn = turn
        self._reposition(shape)

    def _reposition(self, shape: Shape) -> None:
        queue_position = (-shape.priority, shape.waiting.first_key()) if shape.waiting.members else None
        if queue_position == shape.queue_position:
            return
        _leave_line(shape)
        shape.queue_position = queue_position
        _enter_line(shape)
        if queue_position is None and shape.parking:
            self.park(shape, None)

    def park(self, shape: Shape, parking: Parking | None, reserved_seq: int = 0) -> None:
        """File a shape under the events that can wake it."""
        before, queue = shape.parking, shape.queue
        refiled = not (before and parking and before.wakes == parking.wakes)
        if refiled:
            self._file(shape, -1)
        shape.parking = parking
        if bool(before and before.never) != bool(parking and parking.never):
            _leave_line(shape)
            _enter_line(shape)
        if refiled:
            self._file(shape, 1)
        if queue and parking and parking.reserves:
            if queue.reserver is not shape:
                if (displaced := queue.reserver) and displaced.parking:
                    self.park(displaced, displaced.parking._replace(reserves=False))
                queue.reserver, shape.reserved_seq = shape, reserved_seq or self.seq
                self.review_reservation(queue)
        elif queue and queue.reserver is shape:
            queue.reserver = None
            self.reservers.drop(shape.reserved_seq)

    def review_reservation(self, queue: Queue) -> None:
        """Whether it may bind other queues depends on what its own queue uses."""
        if (shape := queue.reserver) and shape.on_nodes:
            if not queue.is_entitled_to(shape.request):
                self.reservers.drop(shape.reserved_seq)
            elif shape.reserved_seq not in self.reservers.members:
                self.reservers.put(shape.reserved_seq, shape)

    def _file(self, shape: Shape, sign: int) -> None:
        queue = shape.queue
        for wake in shape.parking.wakes if shape.parking else ():
            if wake in self.parked:
                self.parked[wake].file(shape, sign)
            if queue and wake in queue.parked:
                queue.parked[wake].file(shape, sign)
            if wake == "group":
                _set_member(self.parked_in_group, shape.requirements["group"], shape, sign > 0)
        if queue and queue.parked["nodes"].shapes:
            self.wanting_room[queue] = None
        elif queue:
            self.wanting_room.pop(queue, None)

    def rebind(self) -> None:
        """Bring trees, lines and indexes up to date after quota objects changed."""
        before = {shape: (shape.parking, shape.reserved_seq, shape.queue) for shape in self.shapes.values()}
        for shape in before:
            self.park(shape, None)
            _leave_line(shape)
            shape.queue_position = None
        self.quotas.rebuild()
        for shape in before:
            self._bind(shape)
            self._reposition(shape)
        for shape, (parking, reserved_seq, queue) in before.items():
            if parking and (shape.queue is queue or parking.reason == "held"):
                self.park(shape, parking, reserved_seq)


def _enter_line(shape: Shape) -> None:
    if (queue := shape.queue) and shape.queue_position:
        aside = shape.parking and shape.parking.never and queue.spec["strategy"] != "StrictFIFO"
        (queue.infeasible if aside else queue.line).put(shape.queue_position, shape)


def _leave_line(shape: Shape) -> None:
    if (queue := shape.queue) and shape.queue_position:
        (queue.infeasible if shape.queue_position in queue.infeasible.members else queue.line).drop(
            shape.queue_position
        )


def _set_member(index: dict[str, dict[Shape, None]], key: str, shape: Shape, member: bool) -> None:
    if member:
        index.setdefault(key, {})[shape] = None
        return
    del index[key][shape]
    if not index[key]:
        del index[key]
