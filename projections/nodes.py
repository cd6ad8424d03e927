"""Nodes, and the room on them."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..events.amounts import GPU, MILLI, Amounts
from ..events.quotas import Taint

DEAD_NODES_KEPT = 1000


@dataclass(slots=True, eq=False)
class Room:
    """What is free on a node, or in a group's bundle."""

    free: Amounts = field(default_factory=dict)
    devices: dict[int, int] = field(default_factory=dict)  # Thousandths free, by the node's GPU number.

    def take(self, bundle: Amounts, devices: Sequence[int], sign: int = 1) -> None:
        """With a sign of -1, give it back."""
        free = self.free
        for resource, amount in bundle.items():
            free[resource] = free.get(resource, 0) - sign * amount
        for device in devices:
            self.devices[device] -= sign * min(bundle[GPU], MILLI)

    def fits(self, bundle: Amounts) -> bool:
        free = self.free
        for resource, amount in bundle.items():
            if free.get(resource, 0) < amount:
                return False
        if gpus := bundle.get(GPU):
            share = min(gpus, MILLI)
            return sum(left >= share for left in self.devices.values()) * share >= gpus
        return True

    def fits_on(self, bundle: Amounts, devices: Sequence[int]) -> bool:
        return self.fits(bundle) and all(self.devices[device] >= min(bundle[GPU], MILLI) for device in devices)

    def copy(self) -> "Room":
        return Room(dict(self.free), dict(self.devices))


def room_of(amounts: Amounts, devices: Iterable[int] | None = None) -> Room:
    """An unused room of this size."""
    gpus = amounts.get(GPU, 0)
    numbers = range(-(-gpus // MILLI)) if devices is None else devices
    return Room(dict(amounts), dict.fromkeys(numbers, min(gpus, MILLI)))


# Nodes that are alike in this are alike to placement, labels and taints aside.
Vacancy = tuple[tuple[tuple[str, int], ...], tuple[tuple[int, bool], ...], bool]


@dataclass(slots=True, eq=False, kw_only=True)
class Node(Room):
    name: str
    number: int  # Breaks ties: the `seq` of its join.
    incarnation: str
    address: str
    capacity: Amounts = field(default_factory=dict)
    labels: dict[str, str]
    taints: list[Taint]
    alive: bool = True
    cordons: dict[str, str] = field(default_factory=dict)  # The reason, by who set it.
    occupied: frozenset[int] = frozenset()  # GPUs that processes of others use.
    grants: dict[int, None] = field(default_factory=dict)
    weightless: int = 0  # Grants that ask for nothing.
    vacating: int = 0  # Stopped grants whose processes are still there.
    _changed: dict[int, "Node"] = field(repr=False)

    @property
    def ready(self) -> bool:
        return self.alive and not self.cordons

    def take(self, bundle: Amounts, devices: Sequence[int], sign: int = 1) -> None:
        Room.take(self, bundle, devices, sign)
        if not bundle:
            self.weightless += sign
        self._changed[self.number] = self

    def could_hold(self, bundle: Amounts) -> bool:
        """Whether the bundle would fit if nothing ran here."""
        return all(self.capacity.get(resource, 0) >= amount for resource, amount in bundle.items())

    def touch(self) -> None:
        """Have the index look at this node again."""
        self._changed[self.number] = self

    def resize(self, capacity: Amounts) -> None:
        """Set the named resources. What runs stays, so a node that shrinks can have less than nothing free."""
        for resource, amount in capacity.items():
            before = self.capacity.get(resource, 0)
            self.capacity[resource] = amount
            self.free[resource] = self.free.get(resource, 0) + amount - before
            if resource == GPU:
                for device in range(min(before, amount) // MILLI, max(before, amount) // MILLI):
                    self.devices[device] = self.devices.get(device, 0) + (MILLI if amount > before else -MILLI)

    def vacancy(self) -> Vacancy:
        devices = sorted((left, device in self.occupied) for device, left in self.devices.items())
        return tuple(sorted(self.free.items())), tuple(devices), self.vacating > 0


class Nodes:
    """All nodes, with an index of the ready ones by what they have free.

    The index catches up only when it is read, so a fold that decides nothing never pays for it.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Node] = {}  # In the order of their numbers.
        self.by_incarnation: dict[str, Node] = {}  # The living.
        self.by_number: dict[int, Node] = {}
        self.could_hold: dict[bytes, bool] = {}  # A cache for placement, true until any node is reshaped.
        self._changed: dict[int, Node] = {}
        self._filed: dict[int, Vacancy] = {}
        self._alike: dict[Vacancy, list[int]] = {}
        self._with_free: dict[str, dict[Vacancy, list[int]]] = {}

    def add(
        self, name: str, number: int, incarnation: str, address: str, labels: dict[str, str], taints: list[Taint]
    ) -> Node:
        """An empty node, in the place of any earlier one of that name."""
        self._forget(name)
        node = Node(
            name=name,
            number=number,
            incarnation=incarnation,
            address=address,
            labels=labels,
            taints=taints,
            _changed=self._changed,
        )
        self.by_name[name] = self.by_incarnation[incarnation] = self.by_number[number] = node
        self.reshaped(node)
        return node

    def bury(self, node: Node) -> None:
        node.alive = False
        del self.by_incarnation[node.incarnation]
        self.reshaped(node)
        if len(self.by_name) - len(self.by_incarnation) > DEAD_NODES_KEPT:
            self._forget(next(name for name, known in self.by_name.items() if not (known.alive or known is node)))

    def _forget(self, name: str) -> None:
        if node := self.by_name.pop(name, None):
            del self.by_number[node.number]
            if node.number not in self._filed:
                self._changed.pop(node.number, None)

    def reshaped(self, node: Node) -> None:
        self.could_hold.clear()
        node.touch()

    def alike_with_some_of(self, bundle: Amounts) -> Iterable[list[int]]:
        """Sets of ready nodes with the same room free, as rising numbers. All that the bundle fits are among them."""
        for node in self._changed.values():
            self._refile(node)
        self._changed.clear()
        fewest = self._alike
        for resource in bundle:
            if len(some := self._with_free.get(resource, {})) < len(fewest):
                fewest = some
        return fewest.values()

    def _refile(self, node: Node) -> None:
        before, after = self._filed.pop(node.number, None), node.vacancy() if node.ready else None
        if after is not None:
            self._filed[node.number] = after
        if before == after:
            return
        if before is not None:
            numbers = self._alike[before]
            del numbers[bisect_left(numbers, node.number)]
            if not numbers:
                for index in self._indexes_of(before):
                    del index[before]
        if after is not None:
            if after not in self._alike:
                numbers = []
                for index in self._indexes_of(after):
                    index[after] = numbers
            insort(self._alike[after], node.number)

    def _indexes_of(self, vacancy: Vacancy) -> list[dict[Vacancy, list[int]]]:
        return [self._alike] + [self._with_free.setdefault(name, {}) for name, free in vacancy[0] if free > 0]
