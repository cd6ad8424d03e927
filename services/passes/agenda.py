"""The shapes that are awake in a pass, and which of them each queue's strategy tries next.

Freed quota or room doesn't wake every shape that waits for it. Their queue gets a cursor instead, which wakes them
one at a time, in order, for as long as something is left. So a completion costs little however many shapes wait.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush, heapreplace, nsmallest
from itertools import count

from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.parked import ParkedShapes, Parking
from ...projections.state.turn_order import QueuePosition
from ...projections.state.workloads import Queue, Shape, Tree
from ..admission.victim_precheck import VictimPrecheck
from ..placement.flavors import options_by_group

BEHIND_THE_HEAD = Parking("order")  # In StrictFIFO. No event wakes it: it is tried on becoming the head.
PASSERS_TRIED = 64  # How many held-back shapes of a Backfill queue one change wakes.
# Where so many equal tasks wait, each one's wait counts from when the last was served. Or no newcomer could catch up.
FLOOD_TASKS = 32
FEW_SHAPES = 64  # Up to this many, trying each shape is cheap enough not to check its victims first.

_Key = tuple[float, ...]


@dataclass(slots=True)
class _WakeCursor:
    cause: int
    first: Shape | None = None  # The last shape that woke for being the first in line.
    rest: list[Shape] | None = None  # Those yet to wake, last first.
    # If `rest` leaves out some users' shapes: the queue's newest grant when it was made. Another has it made anew.
    partial_since: int | None = None


class Agenda:
    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self.awake: dict[Shape, int] = {}  # With the fact that woke each.
        self.queues: dict[Queue, int] = {}  # Those that may have a head to try.
        self.wake_cursors: dict[Queue, _WakeCursor] = {}
        self.unsorted: dict[Shape, None] = {}  # Woken, and not yet filed under a queue, which may still change.
        self.room: dict[Node, int] = {}  # The nodes on which this pass has freed some.
        self.unoffered: Iterator[Tree] | None = None  # The trees that haven't been offered that room yet.
        self._heaps: dict[Queue, list[tuple[_Key, int, Shape]]] = {}
        # How far each queue's line has had turns since quota was freed.
        self.tried_up_to: dict[Queue, QueuePosition | tuple[()]] = {}
        self._infeasible_awake: dict[Queue, list[tuple[_Key, int, Shape]]] = {}
        self._pushes = count()
        self._latest_push: dict[Shape, int] = {}  # Earlier entries of a shape in a heap are dropped.
        self._victims = VictimPrecheck(cluster)
        self._strict_heads: dict[Queue, Shape] = {}  # The last that was tried.

    @property
    def size(self) -> int:
        return len(self.awake) + len(self.queues)

    def wake(self, shape: Shape, cause: int) -> None:
        if shape.waiting.members:
            self.awake.setdefault(shape, cause)
            self.unsorted[shape] = None

    def wake_in_turn(self, queue: Queue, cause: int) -> None:
        self.queues.setdefault(queue, cause)
        self.wake_cursors[queue] = _WakeCursor(cause)

    def wake_all_at_once(self) -> None:
        """Wake all that the cursors still could, so that a pause can list it. A cursor would start over after one."""
        for queue, cursor in self.wake_cursors.items():
            first = self.first_in_line(queue)
            if first and first is not cursor.first:
                self.wake(first, cursor.cause)
            is_whole = cursor.rest is not None and cursor.partial_since is None
            for shape in cursor.rest or () if is_whole else self._sleepers(queue, first, every_user=True):
                if self.may_start(queue, shape):
                    self.wake(shape, cursor.cause)
        self.wake_cursors.clear()

    def put_back(self, queue: Queue) -> None:
        """Note that the shape which `head` gave wasn't tried after all."""
        self._strict_heads.pop(queue, None)

    def file(self, shape: Shape, queue: Queue, cause: int) -> None:
        """Have a shape tried in its turn."""
        self.queues.setdefault(queue, self.awake.setdefault(shape, cause))
        push = self._latest_push[shape] = next(self._pushes)
        heappush(self._heaps.setdefault(queue, []), (self._key(queue, shape), push, shape))
        if shape.queue_position and shape.queue_position in queue.infeasible.members:
            heappush(self._infeasible_awake.setdefault(queue, []), (self._place_in_line(queue, shape), push, shape))

    def backfill_candidates(self, queue: Queue, shapes: list[Shape]) -> list[Shape]:
        """Which held-back shapes to try. Backfill takes only the most urgent, and more whenever one of them passes."""
        if queue.spec["strategy"] != "Backfill":
            return shapes
        self.cluster.meter.work += len(shapes)
        return nsmallest(PASSERS_TRIED, shapes, key=partial(self._key, queue))

    def head(self, queue: Queue) -> Shape | None:
        """The shape to try next, or None if the queue rests."""
        strategy, first = queue.spec["strategy"], self.first_in_line(queue)
        if queue in self.wake_cursors:
            self._wake_next(queue, first)
        if first is None:
            return None
        if first in self.awake:
            return first
        if strategy == "StrictFIFO":  # A new head is always tried, as nothing woke it while it stood behind another.
            tried, self._strict_heads[queue] = self._strict_heads.get(queue), first
            return first if first is not tried or first.parking == BEHIND_THE_HEAD else None
        if strategy == "Backfill" and first is not queue.reserver:
            return first
        return self.next_awake(queue)

    def first_in_line(self, queue: Queue) -> Shape | None:
        """The first shape in a queue's line. One that was set aside as infeasible counts for as long as it is awake."""
        first, revived = self.cluster.first_in_line(queue), self._infeasible_awake.get(queue)
        while revived:
            place, push, shape = revived[0]
            is_aside = shape.queue_position and queue.infeasible.members.get(shape.queue_position) is shape
            if push != self._latest_push[shape] or shape not in self.awake or not is_aside:
                heappop(revived)
            elif place != (fresh := self._place_in_line(queue, shape)):
                heapreplace(revived, (fresh, push, shape))
            else:
                return shape if first is None or place < self._place_in_line(queue, first) else first
        return first

    def _place_in_line(self, queue: Queue, shape: Shape) -> _Key:
        assert shape.queue_position
        return self.cluster.turn_order(queue).key(shape) if queue.takes_turns else shape.queue_position

    def next_awake(self, queue: Queue) -> Shape | None:
        heap = self._heaps.get(queue)
        while heap:
            key, push, shape = heap[0]
            if push != self._latest_push[shape] or shape not in self.awake or not shape.waiting.members:
                heappop(heap)
            elif key != (fresh := self._key(queue, shape)):
                heapreplace(heap, (fresh, push, shape))
            else:
                return shape
        return None

    def _key(self, queue: Queue, shape: Shape) -> _Key:
        """A sort key for a queue's awake shapes. In Backfill, the longest wait for its expected time goes first."""
        assert shape.queue_position
        if queue.spec["strategy"] != "Backfill":
            return shape.queue_position
        first = shape.waiting.first()
        since = max(first.since, shape.served_at) if shape.waiting_tasks >= FLOOD_TASKS else first.since
        urgency = (self.now - since) / self.cluster.estimate(first).seconds
        return shape.queue_position[0], -urgency, shape.running, shape.queue_position[1]

    def _wake_next(self, queue: Queue, first: Shape | None) -> None:
        cursor, key = self.wake_cursors[queue], partial(self._key, queue)
        if first and (first in self.awake or first is not cursor.first):
            cursor.first = first
            self.awake.setdefault(first, cursor.cause)
            return
        if cursor.rest is None:
            cursor.rest = sorted(self._sleepers(queue, first), key=key, reverse=True)
            is_partial = any(len(each.alike) < len(each.shapes) for each in queue.parked.values())
            cursor.partial_since = _newest_grant(queue) if is_partial else None
        is_anything_free = (cursor.rest or cursor.partial_since is not None) and self._wakeable(queue)
        while is_anything_free and cursor.rest:
            shape = cursor.rest[-1]
            if shape not in self.awake and self.may_start(queue, shape):
                if not ((ahead := self.next_awake(queue)) and key(ahead) < key(shape)):
                    self.file(cursor.rest.pop(), queue, cursor.cause)
                return
            cursor.rest.pop()
        if is_anything_free and cursor.partial_since not in (None, _newest_grant(queue)):
            cursor.rest = None
            self._wake_next(queue, first)
        elif cursor.partial_since is None or not self.next_awake(queue):
            del self.wake_cursors[queue]

    def _sleepers(self, queue: Queue, first: Shape | None, every_user: bool = False) -> list[Shape]:
        """The parked shapes behind a queue's first that a cursor has to look at."""
        shapes: dict[Shape, None] = {}
        for parked in self._wakeable(queue) if queue.spec["strategy"] != "StrictFIFO" else ():
            shapes |= dict.fromkeys(parked.shapes if every_user else parked.candidates())
        self.cluster.meter.work += 2 * len(shapes)
        return [shape for shape in self.within_reach(queue, shapes) if shape is not first]

    def within_reach(self, queue: Queue, shapes: Collection[Shape]) -> Collection[Shape]:
        """Leave out those of a queue's shapes that even all their victims wouldn't make enough room for.

        A try finds that out too, and brings their logged reason up to date, so a few shapes are all kept.
        """
        return self._victims.within_reach(queue, shapes) if queue.preempts and len(shapes) > FEW_SHAPES else shapes

    def _wakeable(self, queue: Queue) -> list[ParkedShapes[Shape]]:
        """Those of a queue's sets of parked shapes for which some quota or room is still free."""
        hopeful = []
        if (parked := queue.parked["nodes"]).shapes and self.has_room_for_any(parked):
            hopeful.append(parked)
        if (parked := queue.parked["quota"]).shapes and all(map(queue.has_some, parked.needed_by_all())):
            hopeful.append(parked)
        return hopeful

    def has_room_for_any(self, parked: ParkedShapes[Shape]) -> bool:
        needed = parked.needed_by_all()
        return any(all(node.free.get(resource, 0) > 0 for resource in needed) for node in self.room)

    def has_room_for(self, shape: Shape) -> bool:
        """Whether a node with freed room could take a shape. If it may preempt, victims could make up the rest."""
        if self.room and self.may_preempt(shape):
            return True
        bundles = shape.distinct_bundles
        self.cluster.meter.work += 1 + len(self.room) * len(bundles)
        return any(any(map(node.fits, bundles)) and node.free_slots(shape.slot) > 0 for node in self.room)

    def may_preempt(self, shape: Shape) -> bool:
        return bool(shape.queue and shape.queue.preempts and self._victims.any_possible(shape.queue, shape.priority))

    def may_start(self, queue: Queue, shape: Shape) -> bool:
        """Whether what a parked shape lacked may be there now. This is far cheaper than a try."""
        self.cluster.meter.work += 3
        wakes = shape.parking.wakes if shape.parking else ()
        if shape.parking and shape.parking.reason == "order":
            return False  # Whatever frees quota wakes these through `backfill_candidates`.
        if wakes and (self.may_preempt(shape) or ("nodes" in wakes and self.has_room_for(shape))):
            return True
        groups = options_by_group(self.cluster, queue, shape) if "quota" in wakes else [[]]
        return all(any(queue.fits(option.charge) for option in options) for options in groups)


def _newest_grant(queue: Queue) -> int:
    return next(reversed(queue.grants), 0)
