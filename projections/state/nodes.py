"""Nodes, and the room on them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from ...events.ids import GrantId, WorkloadId
from ...events.log import NodeSlots
from ...events.quota_specs import Taint
from ...events.values.amounts import GPU, MILLI, Amounts
from ...events.workload_specs import Kind
from .calendar import Window
from .deadlines import DeadlinePurpose


@dataclass(slots=True, eq=False)
class Room:
    """What is free on a node, or in a group's bundle."""

    free: Amounts = field(default_factory=dict)
    devices: dict[int, int] = field(default_factory=dict)  # Thousandths free, by the node's GPU number.

    def take(self, bundle: Amounts, devices: Sequence[int], sign: int = 1) -> None:
        """Take a bundle out of what is free, or with a sign of -1, give it back."""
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


CordonSetter = Literal["user", "node", "maintenance"]
NodeState = Literal["ready", "cordoned", "unreachable", "dead"]
SlotKind = Literal["tasks", "zero_resource_tasks"]  # See `reports.SlotCounts`.
OwnedSlot = tuple[SlotKind, str | None]  # With the owner of the task that takes it, on a shared cluster.

# What a node has free. Placement treats nodes with equal vacancies alike, apart from their labels and taints.
Vacancy = tuple[tuple[tuple[str, int], ...], tuple[tuple[int, bool], ...], bool]


class LostTask(NamedTuple):
    """An attempt whose patience ended while its node was silent. It may still run there."""

    workload: WorkloadId
    number: int  # Its index in the workload.
    attempt: int
    kind: Kind
    flavors: dict[str, str]
    devices: list[int]
    admitted_at: float
    awaits: list[tuple[WorkloadId, str]]  # See `Grant.awaits`.


@dataclass(slots=True, eq=False, kw_only=True)
class Node(Room):
    name: str
    number: int  # The `seq` of its join, which breaks ties.
    incarnation: str
    address: str
    capacity: Amounts = field(default_factory=dict)
    labels: dict[str, str]
    taints: list[Taint]
    protocol: int = 1  # That of its worker.
    boot: str | None = None  # See `reports.Join`.
    only_for: str | None = None  # Its worker's user, unless that is root.
    alive: bool = True
    silent_since: float | None = None  # Set from when it is unreachable until it returns, even while it is dead.
    lost_tasks: dict[GrantId, LostTask] = field(default_factory=dict)  # Those to reinstate if it returns.
    cordons: dict[CordonSetter, str] = field(default_factory=dict)  # The reason, by who set it.
    occupied: frozenset[int] = frozenset()  # GPUs that processes of others use.
    failed_gpus: frozenset[int] = frozenset()  # Neither they nor what still runs on them count in `capacity` or `free`.
    gpu_fault: str = ""  # Why any GPU is out of service.
    grants: dict[GrantId, None] = field(default_factory=dict)
    zero_resource_grants: int = 0  # How many of its grants ask for nothing.
    slots: NodeSlots | None = None  # How many tasks it can run at once. None is any number.
    used_slots: dict[SlotKind, int] = field(default_factory=lambda: {"tasks": 0, "zero_resource_tasks": 0})
    slots_of_owners: Counter[OwnedSlot] = field(default_factory=Counter)
    exiting: int = 0  # How many stopped grants' processes are still there.
    windows: tuple[Window, ...] = ()  # Its maintenance, earliest first. Only the first can be under way.
    down_since_maintenance: bool = False  # It was dead or silent when its window ended, and still is.
    deadlines: dict[DeadlinePurpose, float] | None = None
    _changed: dict[int, "Node"] = field(repr=False)

    @property
    def seq(self) -> int:
        return self.number

    @property
    def ready(self) -> bool:
        return self.alive and not self.cordons and self.silent_since is None

    @property
    def state(self) -> NodeState:
        if not self.alive:
            return "dead"
        return "unreachable" if self.silent_since is not None else "cordoned" if self.cordons else "ready"

    @property
    def in_maintenance(self) -> bool:
        return "maintenance" in self.cordons

    @property
    def is_expected_back(self) -> bool:
        """For a dead node: whether it was taken out of service on purpose. A worker that stops cordons it first."""
        return bool(self.cordons) or self.down_since_maintenance

    def can_run_as(self, owner: str | None) -> bool:
        """Whether its worker can run this user's work. Work has an owner only on a shared cluster."""
        return owner is None or self.only_for in (None, owner)

    def is_due_before(self, time: float) -> bool:
        """Whether it has a maintenance window that starts before this time."""
        return bool(self.windows) and self.windows[0].starts_at < time

    def take(self, bundle: Amounts, devices: Sequence[int], sign: int = 1) -> None:
        Room.take(self, bundle, devices, sign)
        if devices and self.failed_gpus:
            self._count_free_gpus()
        if not bundle:
            self.zero_resource_grants += sign
        self._changed[self.number] = self

    def take_slot(self, slot: OwnedSlot, sign: int = 1) -> None:
        self.used_slots[slot[0]] += sign
        if slot[1]:
            self.slots_of_owners[slot] += sign

    def free_slots(self, slot: OwnedSlot | None, if_empty: bool = False) -> float:
        """How many more such tasks it can run. With None, which is for work that starts no process, any number.

        One owner gets at most half of the slots, as no quota bounds tasks that ask for nothing, or next to nothing.
        """
        if slot is None or self.slots is None:
            return inf
        kind, owner = slot
        free = self.slots[kind] - (0 if if_empty else self.used_slots[kind])
        if owner is None:
            return free
        return min(free, (self.slots[kind] + 1) // 2 - (0 if if_empty else self.slots_of_owners[slot]))

    def could_hold(self, bundle: Amounts) -> bool:
        """Whether the bundle would fit if nothing ran here."""
        return all(self.capacity.get(resource, 0) >= amount for resource, amount in bundle.items())

    def touch(self) -> None:
        """Have the index look at this node again."""
        self._changed[self.number] = self

    def resize(self, capacity: Amounts) -> None:
        """Set the named resources. What runs goes on, so what is free on a node that shrinks can be negative."""
        if failed := self.failed_gpus:
            self.set_failed_gpus(())
        for resource, amount in capacity.items():
            before = self.capacity.get(resource, 0)
            self.capacity[resource] = amount
            self.free[resource] = self.free.get(resource, 0) + amount - before
            if resource == GPU:
                for device in range(min(before, amount) // MILLI, max(before, amount) // MILLI):
                    self.devices[device] = self.devices.get(device, 0) + (MILLI if amount > before else -MILLI)
        if failed:
            self.set_failed_gpus(failed)

    @property
    def installed_gpus(self) -> int:
        return self.capacity.get(GPU, 0) // MILLI + len(self.failed_gpus)

    def set_failed_gpus(self, devices: Iterable[int]) -> None:
        """Take these GPUs out of service, and put any others back."""
        installed = self.installed_gpus
        failed = frozenset(device for device in devices if device < installed)
        if failed != self.failed_gpus:
            for device in failed ^ self.failed_gpus:
                self.devices[device] += -MILLI if device in failed else MILLI
            self.failed_gpus, self.capacity[GPU] = failed, (installed - len(failed)) * MILLI
            self._count_free_gpus()

    def _count_free_gpus(self) -> None:
        self.free[GPU] = sum(left for device, left in self.devices.items() if device not in self.failed_gpus)

    def vacancy(self) -> Vacancy:
        devices = sorted((left, device in self.occupied) for device, left in self.devices.items())
        return tuple(sorted(self.free.items())), tuple(devices), self.exiting > 0
