"""The search for a placement of several bundles.

A greedy answer stands when it is plainly the best. Otherwise an exact search runs, within a budget that
always covers 8 bundles on 8 nodes, and much more when bundles are alike.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from heapq import heapify, heappop, heappush

from ...events.log import Spread
from ...events.values.amounts import GPU, Amounts, sum_of
from ...projections.state.nodes import Room
from .gpus import pick_devices, share_out

BUDGET_STEPS = 600_000
_STEPS_A_LOAD = 20  # Checking that a room holds some bundles costs about as much as this many steps.

Loads = dict[int, list[int]]  # The numbers of the bundles in each room that has any.


def search(bundles: Sequence[Amounts], rooms: Sequence[Room], strategy: Spread, kept: Collection[int]) -> Loads | None:
    """Find a room for each bundle. `kept` are the rooms that hold other bundles of the same group already."""
    total = sum_of(bundles)
    if any(sum(max(0, room.free.get(name, 0)) for room in rooms) < amount for name, amount in total.items()):
        return None
    problem = _Problem(bundles, rooms, kept, total)
    match strategy:
        case "STRICT_PACK":
            return problem.in_one_room()
        case "STRICT_SPREAD":
            matched = problem.one_to_a_room()
            return matched if len(matched) == len(bundles) else None
        case "SPREAD":
            return problem.spread_greedily() or problem.exactly(room_cost=-1)
        case "PACK":
            if loads := problem.in_one_room():
                return loads
            loads = problem.pack_greedily()
            if len(problem.kinds) == 1 or (loads and len(loads) == 2 and not kept):
                return loads
            return min(filter(None, (problem.exactly(room_cost=1), loads)), key=problem.new_rooms, default=None)


class _Problem:
    def __init__(self, bundles: Sequence[Amounts], rooms: Sequence[Room], kept: Collection[int], total: Amounts):
        self.bundles, self.rooms, self.kept, self.total = bundles, rooms, kept, total
        alike: dict[tuple[tuple[str, int], ...], list[int]] = {}
        for number, bundle in enumerate(bundles):
            alike.setdefault(tuple(bundle.items()), []).append(number)
        self.kinds = sorted(alike.values(), key=lambda numbers: -self.size(numbers[0]))  # Equal bundles, largest first.

    def size(self, number: int) -> float:
        return sum(amount / self.total[name] for name, amount in self.bundles[number].items())

    def new_rooms(self, loads: Loads) -> int:
        return sum(room not in self.kept for room in loads)

    def holds(self, room: int, numbers: Sequence[int]) -> bool:
        return share_out(self.rooms[room], [self.bundles[number] for number in numbers]) is not None

    def in_one_room(self) -> Loads | None:
        everything = list(range(len(self.bundles)))
        for room in sorted(self.kept) or range(len(self.rooms)):
            has_enough = all(self.rooms[room].free.get(name, 0) >= amount for name, amount in self.total.items())
            if has_enough and (GPU not in self.total or self.holds(room, everything)):
                return {room: everything}
        return None

    def one_to_a_room(self) -> Loads:
        """As many bundles as can be, each alone in a new room: a maximum matching."""
        fresh = [room for room in range(len(self.rooms)) if room not in self.kept]
        fitting = [[room for room in fresh if self.rooms[room].fits(self.bundles[kind[0]])] for kind in self.kinds]
        untried = [iter(rooms) for rooms in fitting]
        tenant: dict[int, int] = {}  # The kind in each room.
        for kind, numbers in enumerate(self.kinds):
            for _ in numbers:
                if not _augment(kind, fitting, untried, tenant):
                    break
        waiting = [iter(numbers) for numbers in self.kinds]
        return {room: [next(waiting[kind])] for room, kind in sorted(tenant.items())}

    def spread_greedily(self) -> Loads | None:
        """Put one bundle in as many rooms as can be, and the others in the emptiest. If they fit, that is the best."""
        loads, left = self.one_to_a_room(), [room.copy() for room in self.rooms]
        placed = {number for (number,) in loads.values()}
        for room, (number,) in loads.items():
            _put(left[room], self.bundles[number])
        for numbers in self.kinds:
            bundle, emptiest = self.bundles[numbers[0]], [(len(loads.get(room, ())), room) for room in range(len(left))]
            heapify(emptiest)
            for number in (number for number in numbers if number not in placed):
                while emptiest and not left[emptiest[0][1]].fits(bundle):
                    heappop(emptiest)
                if not emptiest:
                    return None
                count, room = heappop(emptiest)
                _put(left[room], bundle)
                loads.setdefault(room, []).append(number)
                heappush(emptiest, (count + 1, room))
        return loads if self._devices_agree(loads) else None

    def pack_greedily(self) -> Loads | None:
        """Fill the kept rooms, and then those that take the most."""
        waiting, loads = [list(reversed(numbers)) for numbers in self.kinds], {}
        takes = [sum(map(self.size, self._fill(room, waiting, remove=False))) for room in range(len(self.rooms))]
        for room in sorted(range(len(self.rooms)), key=lambda room: (room not in self.kept, -takes[room])):
            if load := self._fill(room, waiting, remove=True):
                loads[room] = load
            if not any(waiting):
                return loads if self._devices_agree(loads) else None
        return None

    def _fill(self, room: int, waiting: list[list[int]], remove: bool) -> list[int]:
        left = self.rooms[room].copy()
        load: list[int] = []
        for numbers in filter(None, waiting):
            bundle, count = self.bundles[numbers[0]], 0
            while count < len(numbers) and left.fits(bundle):
                _put(left, bundle)
                count += 1
            load += reversed(numbers[len(numbers) - count :])
            if remove:
                del numbers[len(numbers) - count :]
        return load

    def _devices_agree(self, loads: Loads) -> bool:
        """Whether the GPUs suffice when they are really handed out, which is in another order than a greedy fill's."""
        return all(self.holds(room, numbers) for room, numbers in loads.items())

    def exactly(self, room_cost: int) -> Loads | None:
        """Room by room, the cheapest way to have each set of bundles still unplaced.

        A set is one integer, with a field for the count of each kind, and a guard bit above each field that a
        subtraction clears if it takes more than there is.
        """
        if len(self.kinds) > 64:
            return None
        width = max(map(len, self.kinds)).bit_length() + 1
        guards = sum(1 << (width * (kind + 1) - 1) for kind in range(len(self.kinds)))
        everything = guards + sum(len(numbers) << (width * kind) for kind, numbers in enumerate(self.kinds))
        best: dict[int, tuple[int, tuple[tuple[int, list[int]], ...]]] = {everything: (0, ())}
        steps = 0
        for room in range(len(self.rooms)):
            before, cost = list(best.items()), 0 if room in self.kept else room_cost
            for kinds in self._loads_of(room):
                steps += len(before) + _STEPS_A_LOAD
                if steps > BUDGET_STEPS:
                    return self._numbered(best[guards][1]) if guards in best else None
                taken = sum(1 << (width * kind) for kind in kinds)
                for unplaced, (spent, way) in before:
                    rest = unplaced - taken
                    if rest & guards == guards and (rest not in best or spent + cost < best[rest][0]):
                        best[rest] = spent + cost, (*way, (room, kinds))
        return self._numbered(best[guards][1]) if guards in best else None

    def _loads_of(self, room: int) -> Iterator[list[int]]:
        """Each set of bundles that the room holds, as a rising list of kinds."""
        stack: list[list[int]] = [[]]
        while stack:
            load = stack.pop()
            for kind in range(load[-1] if load else 0, len(self.kinds)):
                more = [*load, kind]
                if more.count(kind) <= len(self.kinds[kind]) and self.holds(room, [self.kinds[k][0] for k in more]):
                    stack.append(more)
                    yield more

    def _numbered(self, way: Sequence[tuple[int, list[int]]]) -> Loads:
        waiting = [iter(numbers) for numbers in self.kinds]
        return {room: [next(waiting[kind]) for kind in kinds] for room, kinds in way}


def _put(room: Room, bundle: Amounts) -> None:
    room.take(bundle, pick_devices(room, bundle))


def _augment(kind: int, fitting: list[list[int]], untried: list[Iterator[int]], tenant: dict[int, int]) -> bool:
    """Find one more room for a kind, moving other kinds along if need be."""
    displaced_by: dict[int, tuple[int, int] | None] = {kind: None}
    movers = deque([kind])
    while movers:
        mover = movers.popleft()
        vacant = next((room for room in untried[mover] if room not in tenant), None)
        if vacant is not None:
            move: tuple[int, int] | None = mover, vacant
            while move:
                tenant[move[1]] = move[0]
                move = displaced_by[move[0]]
            return True
        for room in fitting[mover]:
            if tenant[room] not in displaced_by:
                displaced_by[tenant[room]] = mover, room
                movers.append(tenant[room])
    return False
