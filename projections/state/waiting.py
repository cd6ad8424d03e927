"""The order in which work waits, and the indexes by which a change finds the parked shapes that it can help.

Workloads wait in their shape's line. A shape waits in its queue's line, at the position of its first workload.
"""

from ...events.ids import WorkloadId
from ...events.log import Wake
from .held_back import HeldBackShapes
from .keyed_heap import KeyedHeap
from .parked import USERS_TRIED, ParkedShapes, Parking
from .workloads import Queue, Shape, Workload

_CLUSTER_WIDE_WAKES: tuple[Wake, ...] = ("nodes", "capacity", "order", "slot")


class Waiting:
    def __init__(self) -> None:
        self.parked = {wake: ParkedShapes[Shape]() for wake in _CLUSTER_WIDE_WAKES}
        self.parked_in_group: dict[WorkloadId, dict[Shape, None]] = {}
        self.wanting_room: dict[Queue, None] = {}  # The queues with shapes that wait for nodes.
        self.preferring: dict[str, dict[Shape, None]] = {}  # The shapes with an affinity, by its node.
        self.nested: dict[Shape, None] = {}  # The shapes that have a caller.
        # The shapes that hold a reservation, oldest first: those that need nodes and no loan, and the others.
        self.reservers: KeyedHeap[int, Shape] = KeyedHeap()
        self.other_reservers: KeyedHeap[int, Shape] = KeyedHeap()
        self.held_back = HeldBackShapes()
        # Not part of the state: the queues in which, since the pass began, the turn may have left the reservation.
        # With each, the users whose claims on `per_user` may have changed.
        self.reordered: dict[Queue, dict[str, None]] = {}

    def add_shape(self, shape: Shape) -> None:
        if "caller" in shape.requirements:
            self.nested[shape] = None
        if affinity := shape.requirements.get("affinity"):
            self.preferring.setdefault(affinity["node"], {})[shape] = None

    def remove_shape(self, shape: Shape) -> None:
        self.nested.pop(shape, None)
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
        if shape.queue and shape.queue.reserver:
            self.reordered.setdefault(shape.queue, {})
        if shape.parking:
            self._note_claims(shape)
            if position is None:
                self.park(shape, None)
            elif shape.parking.reason == "order":
                self.held_back.refile(shape)

    def restart_wait(self, shape: Shape) -> None:
        """Note that a parked shape's wait counts from now. It goes behind those that differ only in their user."""
        queue = shape.queue
        self._note_claims(shape)
        if queue and queue.turn_order:
            queue.turn_order.changed[shape.user] = None
        if queue and queue.ledger and len(queue.ledger.by_user) >= USERS_TRIED:
            self._unfile(shape)
            self._file(shape)
        if shape.parking and shape.parking.reason == "order":
            self.held_back.refile(shape)

    def _note_claims(self, shape: Shape) -> None:
        """Note a change of a shape whose user has work at `per_user`, which may have been waiting for this one."""
        if (queue := shape.queue) and shape.user in queue.at_user_limit:
            self.reordered.setdefault(queue, {})[shape.user] = None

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
        held_back = bool(parking and parking.is_held_back) - bool(before and before.is_held_back)
        if held_back and queue and queue.takes_turns:
            refiled = True
        if refiled:
            self._unfile(shape)
        if queue and queue.at_user_limit and parking != before:
            self._note_claims(shape)
        shape.parking = parking
        if queue and _steps_aside(queue, before) != _steps_aside(queue, parking):
            _leave_line(shape)
            _enter_line(shape)
        if refiled:
            self._file(shape)
        if held_back and queue:
            self.held_back.count(shape, queue, held_back)
        if queue and parking and parking.reserves:
            if queue.reserver is not shape:
                if (displaced := queue.reserver) and displaced.parking:
                    self.park(displaced, displaced.parking.reserving(False))
                queue.reserver, shape.reserved_seq = shape, reserved_seq
                self.review_reservation(queue)
        elif queue and queue.reserver is shape:
            queue.reserver = None
            self.reservers.drop(shape.reserved_seq)
            self.other_reservers.drop(shape.reserved_seq)

    def review_reservation(self, queue: Queue) -> None:
        """Decide again whether a queue's reservation needs a loan, which depends on what the queue now uses."""
        if shape := queue.reserver:
            right, wrong = self.reservers, self.other_reservers
            if not (shape.on_nodes and queue.is_entitled_to(shape.request)):
                right, wrong = wrong, right
            if shape.reserved_seq not in right.members:
                wrong.drop(shape.reserved_seq)
                right.put(shape.reserved_seq, shape)

    def _file(self, shape: Shape) -> None:
        if parking := shape.parking:
            needed = _needed_free(shape, parking)
            queue = shape.queue
            # Those that are held back are kept apart, so that they don't use up the tries of those that lack room.
            likeness = shape.needs + b"+" * parking.is_held_back if queue and queue.takes_turns else shape.key
            for parked in self._sets_for(shape, parking):
                parked.add(shape, needed, likeness)
            if queue and parking.per_user and parking.wakes:
                queue.at_user_limit.setdefault(shape.user, {})[shape] = None
            if "group" in parking.wakes:
                self.parked_in_group.setdefault(shape.requirements["group"], {})[shape] = None
            if shape.queue and "nodes" in parking.wakes:
                self.wanting_room[shape.queue] = None

    def _unfile(self, shape: Shape) -> None:
        if parking := shape.parking:
            needed = _needed_free(shape, parking)
            for parked in self._sets_for(shape, parking):
                parked.remove(shape, needed)
            if shape.queue and parking.per_user and parking.wakes:
                del (limited := shape.queue.at_user_limit)[shape.user][shape]
                if not limited[shape.user]:
                    del limited[shape.user]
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


def _steps_aside(queue: Queue, parking: Parking | None) -> bool:
    return parking is not None and (parking.per_user or (parking.never and queue.spec["strategy"] != "StrictFIFO"))


def _enter_line(shape: Shape) -> None:
    if (queue := shape.queue) and shape.queue_position:
        if _steps_aside(queue, shape.parking):
            queue.infeasible.put(shape.queue_position, shape)
        else:
            queue.line.put(shape.queue_position, shape)
            if queue.turn_order:
                queue.turn_order.enter(shape.queue_position, shape)


def _leave_line(shape: Shape) -> None:
    if (queue := shape.queue) and shape.queue_position:
        if shape.queue_position in queue.infeasible.members:
            queue.infeasible.drop(shape.queue_position)
        else:
            queue.line.drop(shape.queue_position)
            if queue.turn_order:
                queue.turn_order.leave(shape.queue_position, shape)
