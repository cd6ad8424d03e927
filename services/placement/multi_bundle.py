"""The search for a placement of several bundles.

A greedy answer stands when it is plainly the best, or when any answer will do. Otherwise an exact search runs, within a
budget of work that covers 8 bundles on 8 nodes, and much more when bundles are alike.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate, chain
from typing import Literal

from ...events.values.amounts import GPU, MILLI, Amounts, sum_of
from ...events.workload_specs import Spread
from ...projections.state.meter import Meter
from ...projections.state.nodes import Room
from .gpus import pick_devices, share_out

FEW_BUNDLES = 8  # The exact search is cheap for so many.
SEARCH_WORK = 100_000  # After this much, a search settles for the best that it has found.

# How hard to try: only what is quick, a search for any way if that fails, or a search for the best way.
Aim = Literal["quick", "any", "best"]
Loads = dict[int, list[int]]  # The numbers of the bundles in each room that has any.


class Packing:
    """Bundles to be put into rooms.

    `kinds` has the numbers of the bundles, with equal ones together. `kept` are the rooms that hold other bundles of
    the same group already.
    """

    def __init__(
        self,
        bundles: Sequence[Amounts],
        kinds: Sequence[list[int]],
        rooms: Sequence[Room],
        kept: Collection[int],
        meter: Meter,
    ) -> None:
        self.bundles, self.rooms, self.kept, self.meter = bundles, rooms, kept, meter
        self.total = sum_of({name: amount * len(kind) for name, amount in bundles[kind[0]].items()} for kind in kinds)
        self.kinds = sorted(kinds, key=lambda numbers: -self.size(numbers[0]))  # Largest first.
        self._fit_work = 1 + len(self.total) // 4  # Of checking one bundle against one room.
        meter.work += 10 + (len(kinds) + len(rooms)) * self._fit_work + len(bundles) // 30

    def solve(self, strategy: Spread, aim: Aim) -> Loads | None:
        """Find a room for each bundle."""
        if (fewest := self._fewest_rooms()) > len(self.rooms):
            return None
        match strategy:
            case "STRICT_PACK":
                return self.in_one_room()
            case "STRICT_SPREAD":
                matched = self.one_to_a_room() if len(self.bundles) <= len(self.rooms) else {}
                return matched if len(matched) == len(self.bundles) else None
            case "SPREAD":
                if aim == "best":
                    return self.spread_greedily() or self.exactly(room_cost=-1) or self.pack_greedily()
                loads = self.pack_greedily() or self.spread_greedily()
                return loads if loads or aim == "quick" else self.exactly(room_cost=-1)
            case "PACK":
                if loads := self.in_one_room():
                    return loads
                loads = self.pack_greedily()
                plainly_best = max(2, fewest) if len(self.bundles) > FEW_BUNDLES else 2
                will_do = loads and (aim != "best" or (len(loads) == plainly_best and not self.kept))
                if will_do or aim == "quick" or len(self.kinds) == 1:
                    return loads
                return min(filter(None, (self.exactly(room_cost=1), loads)), key=self.new_rooms, default=None)

    def _fewest_rooms(self) -> int:
        """How many rooms it takes just to add up to the total. It is more than there are if they never do."""
        fewest = 0
        for name, amount in self.total.items():
            largest_first = sorted([max(0, room.free.get(name, 0)) for room in self.rooms], reverse=True)
            fewest = max(fewest, bisect_left(list(accumulate(largest_first)), amount) + 1)
        return fewest

    def size(self, number: int) -> float:
        return sum(amount / self.total[name] for name, amount in self.bundles[number].items())

    def new_rooms(self, loads: Loads) -> int:
        return sum(room not in self.kept for room in loads)

    def holds(self, room: int, numbers: Sequence[int]) -> bool:
        return share_out(self.rooms[room], [self.bundles[number] for number in numbers], meter=self.meter) is not None

    def in_one_room(self) -> Loads | None:
        everything, give_up_at = list(range(len(self.bundles))), self.meter.work + SEARCH_WORK
        for room in sorted(self.kept) or range(len(self.rooms)):
            has_enough = all(self.rooms[room].free.get(name, 0) >= amount for name, amount in self.total.items())
            if has_enough and (GPU not in self.total or self.holds(room, everything)):
                return {room: everything}
            if self.meter.work > give_up_at:
                break
        return None

    def one_to_a_room(self) -> Loads:
        """As many bundles as can be, each alone in a new room: a maximum matching."""
        fresh = [room for room in range(len(self.rooms)) if room not in self.kept]
        fitting = [[room for room in fresh if self.rooms[room].fits(self.bundles[kind[0]])] for kind in self.kinds]
        self.meter.work += len(fresh) * len(self.kinds) * self._fit_work // 2
        untried, give_up_at = [iter(rooms) for rooms in fitting], self.meter.work + SEARCH_WORK
        tenant: dict[int, int] = {}  # The kind in each room.
        for kind, numbers in enumerate(self.kinds):
            for _ in numbers:
                if not _augment(kind, fitting, untried, tenant, self.meter, give_up_at):
                    break
        waiting = [iter(numbers) for numbers in self.kinds]
        return {room: [next(waiting[kind])] for room, kind in sorted(tenant.items())}

    def spread_greedily(self) -> Loads | None:
        """Put one bundle in as many rooms as can be, and the others in the emptiest. If they fit, that is the best."""
        loads, left = self.one_to_a_room(), [room.copy() for room in self.rooms]
        placed = {number for (number,) in loads.values()}
        for room, (number,) in loads.items():
            self._put(left[room], self.bundles[number])
        for numbers in self.kinds:
            if not (unplaced := [number for number in reversed(numbers) if number not in placed]):
                continue
            bundle, emptiest = self.bundles[numbers[0]], [(len(loads.get(room, ())), room) for room in range(len(left))]
            heapify(emptiest)
            self.meter.work += len(left) // 2
            holds: dict[int, int] = {}  # How many of this kind each room holds,
            added: Counter[int] = Counter()  # and how many it has got.
            while unplaced:
                if not emptiest:
                    return None
                count, room = heappop(emptiest)
                if room not in holds:
                    holds[room] = _put_many(left[room].copy(), bundle, len(unplaced)) if left[room].fits(bundle) else 0
                if added[room] < holds[room]:
                    added[room] += 1
                    loads.setdefault(room, []).append(unplaced.pop())
                    heappush(emptiest, (count + 1, room))
            for room, count in added.items():
                _put_many(left[room], bundle, count)
            self.meter.work += 2 * len(numbers) + 8 * len(holds) * self._fit_work
        return loads if self._devices_agree(loads) else None

    def pack_greedily(self) -> Loads | None:
        """Fill the kept rooms, and then those that take the most."""
        by_vacancy: dict[tuple[object, ...], float] = {}
        sizes, unplaced = [self.size(numbers[0]) for numbers in self.kinds], [len(numbers) for numbers in self.kinds]

        def takes(room: Room) -> float:
            vacancy = *map(room.free.get, self.total), *(sorted(room.devices.values()) if GPU in self.total else ())
            if vacancy not in by_vacancy:
                by_vacancy[vacancy] = sum(sizes[kind] * count for kind, count in self._fill(room, unplaced))
            return by_vacancy[vacancy]

        loads: Loads = {}
        for room in sorted(range(len(self.rooms)), key=lambda room: (room not in self.kept, -takes(self.rooms[room]))):
            for kind, count in self._fill(self.rooms[room], unplaced):
                placed = len(self.kinds[kind]) - unplaced[kind]
                loads.setdefault(room, []).extend(self.kinds[kind][placed : placed + count])
                unplaced[kind] -= count
            if not any(unplaced):
                return loads if self._devices_agree(loads) else None
        return None

    def _fill(self, room: Room, unplaced: list[int]) -> list[tuple[int, int]]:
        """The kinds that go into a room, each with how many, if it takes all that it can of the largest first."""
        left, load = room.copy(), []
        self.meter.work += 3 + len(unplaced) * self._fit_work // 2
        for kind, most in enumerate(unplaced):
            if most and left.fits(bundle := self.bundles[self.kinds[kind][0]]):
                load.append((kind, _put_many(left, bundle, most)))
        self.meter.work += len(load) * (2 * self._fit_work + len(room.devices) // 2)
        return load

    def _put(self, room: Room, bundle: Amounts) -> None:
        self.meter.work += 2 * self._fit_work + (len(room.devices) // 4 if GPU in bundle else 0)
        room.take(bundle, pick_devices(room, bundle))

    def _devices_agree(self, loads: Loads) -> bool:
        """Whether the GPUs suffice when they are really handed out, which is in another order than a greedy fill's."""
        return GPU not in self.total or all(self.holds(room, numbers) for room, numbers in loads.items())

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
        best: dict[int, tuple[int, _Way]] = {everything: (0, None)}
        give_up_at = self.meter.work + SEARCH_WORK
        for room in range(len(self.rooms)):
            before, cost = list(best.items()), 0 if room in self.kept else room_cost
            self.meter.work += 1 + len(before) // 20
            for taken in self._loads_of(room, width, give_up_at):
                known = len(best)
                for unplaced, (spent, way) in before:
                    rest = unplaced - taken
                    if rest & guards == guards and (rest not in best or spent + cost < best[rest][0]):
                        best[rest] = spent + cost, (room, taken, way)
                self.meter.work += len(before) * (1 + guards.bit_length() // 32) // 8 + len(best) - known
            if self.meter.work > give_up_at:
                break
        return self._numbered(best[guards][1], width) if guards in best else None

    def _loads_of(self, room: int, width: int, give_up_at: int) -> Iterator[int]:
        """Each set of bundles that the room holds. A set is grown only by its last kind or a later one."""
        firsts = [self.bundles[numbers[0]] for numbers in self.kinds]
        has_fractions = any(bundle.get(GPU, 0) % MILLI for bundle in firsts)
        stack = [(0, 0, self.rooms[room].copy())]  # A set, its last kind, and what it leaves free.
        while stack:
            load, last, left = stack.pop()
            for kind in range(last, len(firsts)):
                self.meter.work += self._fit_work
                if self.meter.work > give_up_at:
                    return
                if _count(load, kind, width) == len(self.kinds[kind]) or not left.fits(firsts[kind]):
                    continue
                more, less = load + (1 << (width * kind)), left.copy()
                if has_fractions:  # Each new one may move the others to other devices, so none is given one yet.
                    numbers = (each[: _count(more, at, width)] for at, each in enumerate(self.kinds))
                    if not self.holds(room, list(chain.from_iterable(numbers))):
                        continue
                    less.take(firsts[kind], ())
                else:
                    self._put(less, firsts[kind])
                stack.append((more, kind, less))
                yield more

    def _numbered(self, way: "_Way", width: int) -> Loads:
        taken_by_room = {}
        while way:
            room, taken_by_room[room], way = way
        waiting = [iter(numbers) for numbers in self.kinds]
        return {
            room: [next(numbers) for kind, numbers in enumerate(waiting) for _ in range(_count(taken, kind, width))]
            for room, taken in reversed(taken_by_room.items())
        }


_Way = tuple[int, int, "_Way"] | None  # A room, the set of bundles that it takes, and the way that led there.


def _count(load: int, kind: int, width: int) -> int:
    return (load >> (width * kind)) & ((1 << width) - 1)


def _put_many(room: Room, bundle: Amounts, most: int) -> int:
    """Take as many of a bundle as the room holds, up to `most`, each on the fullest devices. Return how many."""
    count = min([most, *(room.free[name] // amount for name, amount in bundle.items())])
    if gpus := bundle.get(GPU):
        share = min(gpus, MILLI)
        count = min(count, sum(left // share for left in room.devices.values() if left > 0) // (gpus // share))
        wanted = count * (gpus // share)
        for left, device in sorted((left, device) for device, left in room.devices.items() if left >= share):
            room.devices[device] -= (shares := min(wanted, left // share)) * share
            wanted -= shares
    room.take(bundle, (), count)
    return count


def _augment(
    kind: int,
    fitting: list[list[int]],
    untried: list[Iterator[int]],
    tenant: dict[int, int],
    meter: Meter,
    give_up_at: int,
) -> bool:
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
        meter.work += 1 + len(fitting[mover]) // 16
        if meter.work > give_up_at:
            break
        for room in fitting[mover]:
            if tenant[room] not in displaced_by:
                displaced_by[tenant[room]] = mover, room
                movers.append(tenant[room])
    return False
