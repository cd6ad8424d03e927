"""The order in which work waits, and the indexes by which a change finds the parked shapes that it can help.

Workloads wait in their shape's line. A shape waits in its queue's line, at the position of its first workload.
"""

from ...events.ids import WorkloadId
from ...events.log import Wake
from .keyed_heap import KeyedHeap
from .parked import ParkedShapes, Parking
from .workloads import Queue, Shape, Workload

_CLUSTER_WIDE_WAKES: tuple[Wake, ...] = ("nodes", "capacity", "order", "slot")


class Waiting:
    def __init__(self) -> None:
        self.parked = {wake: ParkedShapes[Shape]() for wake in _CLUSTER_WIDE_WAKES}
        self.parked_in_group: dict[WorkloadId, dict[Shape, None]] = {}
        self.wanting_room: dict[Queue, None] = {}  # The queues with shapes that wait for nodes.
        self.preferring: dict[str, dict[Shape, None]] = {}  # The shapes with an affinity, by its node.
        self.reservers: KeyedHeap[int, Shape] = KeyedHeap()  # Those whose reservations bind other queues, oldest first.

    def add_shape(self, shape: Shape) -> None:
        if affinity := shape.requirements.get("affinity"):
            self.preferring.setdefault(affinity["node"], {})[shape] = None

    def remove_shape(self, shape: Shape) -> None:
        if affinity := shape.requirements.get("affinity"):
            del self.preferring[affinity["node"]][shape]
            if not self.preferring[affinity["node"]]:
                del self.preferring[affinity["node"]]

    def line_up(self, workload: Workload, leave: bool = False) -> None:
        """Put a workload in its shape's line if it has a task to start. If not, or with `leave`, take it out."""
        shape, turn = workload.shape, 0
        if not leave and workload.startable:
            balanced = shape.queue and shape.queue.spec["strategy"] == "BalancedFIFO"
            turn = workload.enqueued if balanced else workload.submitted
        if turn != workload.turn:
            self.set_turn(workload, turn)

    def set_turn(self, workload: Workload, turn: int) -> None:
        """Move a workload to this place in its shape's line, or with 0, out of the line."""
        shape = workload.shape
        if workload.turn:
            shape.waiting.drop(workload.turn)
        if turn:
            shape.waiting.put(turn, workload)
        workload.turn = turn
        self.reposition(shape)

    def reposition(self, shape: Shape) -> None:
        """Move a shape to its first workload's position in its queue's line. With no workload left, it is unparked."""
        position = (-shape.priority, shape.waiting.first_key()) if shape.waiting.members else None
        if position == shape.queue_position:
            return
        _leave_line(shape)
        shape.queue_position = position
        _enter_line(shape)
        if position is None and shape.parking:
            self.park(shape, None)

    def withdraw(self, shape: Shape) -> None:
        """Unpark a shape and take it out of its queue's line, as must be done before its queue or priority changes."""
        self.park(shape, None)
        _leave_line(shape)
        shape.queue_position = None

    def park(self, shape: Shape, parking: Parking | None, reserved_seq: int = 0) -> None:
        """File a shape under the changes that can wake it, or with None, under none.

        If this gives it its queue's reservation, `reserved_seq` says since when it has that.
        """
        before, queue = shape.parking, shape.queue
        refiled = not (before and parking and before.wakes == parking.wakes)
        if refiled:
            self._unfile(shape)
        shape.parking = parking
        if bool(before and before.never) != bool(parking and parking.never):
            _leave_line(shape)
            _enter_line(shape)
        if refiled:
            self._file(shape)
        if queue and parking and parking.reserves:
            if queue.reserver is not shape:
                if (displaced := queue.reserver) and displaced.parking:
                    self.park(displaced, displaced.parking.reserving(False))
                queue.reserver, shape.reserved_seq = shape, reserved_seq
                self.review_reservation(queue)
        elif queue and queue.reserver is shape:
            queue.reserver = None
            self.reservers.drop(shape.reserved_seq)

    def review_reservation(self, queue: Queue) -> None:
        """Decide again whether a queue's reservation binds other queues, which depends on what the queue now uses."""
        if (shape := queue.reserver) and shape.on_nodes:
            if not queue.is_entitled_to(shape.request):
                self.reservers.drop(shape.reserved_seq)
            elif shape.reserved_seq not in self.reservers.members:
                self.reservers.put(shape.reserved_seq, shape)

    def _file(self, shape: Shape) -> None:
        if parking := shape.parking:
            needed = _needed_free(shape, parking)
            for parked in self._sets_for(shape, parking):
                parked.add(shape, needed)
            if "group" in parking.wakes:
                self.parked_in_group.setdefault(shape.requirements["group"], {})[shape] = None
            if shape.queue and "nodes" in parking.wakes:
                self.wanting_room[shape.queue] = None

    def _unfile(self, shape: Shape) -> None:
        if parking := shape.parking:
            needed = _needed_free(shape, parking)
            for parked in self._sets_for(shape, parking):
                parked.remove(shape, needed)
            if "group" in parking.wakes:
                del self.parked_in_group[group := shape.requirements["group"]][shape]
                if not self.parked_in_group[group]:
                    del self.parked_in_group[group]
            if shape.queue and not shape.queue.parked["nodes"].shapes:
                self.wanting_room.pop(shape.queue, None)

    def _sets_for(self, shape: Shape, parking: Parking) -> list[ParkedShapes[Shape]]:
        indexes = (self.parked, shape.queue.parked) if shape.queue else (self.parked,)
        return [index[wake] for wake in parking.wakes for index in indexes if wake in index]


def _needed_free(shape: Shape, parking: Parking) -> list[str]:
    """The resources of which a shape needs some to be free. One that can preempt, or is only held back, needs none."""
    if "admission" in parking.wakes:
        return []
    return [resource for resource in shape.request if all(resource in bundle for bundle in shape.bundles)]


def _enter_line(shape: Shape) -> None:
    if (queue := shape.queue) and shape.queue_position:
        steps_aside = shape.parking and shape.parking.never and queue.spec["strategy"] != "StrictFIFO"
        (queue.infeasible if steps_aside else queue.line).put(shape.queue_position, shape)


def _leave_line(shape: Shape) -> None:
    if (queue := shape.queue) and shape.queue_position:
        line = queue.infeasible if shape.queue_position in queue.infeasible.members else queue.line
        line.drop(shape.queue_position)
