"""All of a cluster's nodes, indexed by what they have free."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection

from ...events.log import NodeJoined
from ...events.quota_specs import Taint
from ...events.values.amounts import Amounts
from .calendar import Calendar
from .nodes import Node, Vacancy

DEAD_NODES_KEPT = 1000
_TOTAL_BITS = 6  # How many leading bits of each total are kept.


class Nodes:
    """All nodes, with an index of the ready ones by what they have free.

    The index catches up only when it is read, so a fold that decides nothing never pays for it.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Node] = {}  # In the order of their numbers.
        self.by_incarnation: dict[str, Node] = {}  # Only those that are alive.
        self.silent: dict[str, Node] = {}  # By incarnation: those that are unreachable, or died so, and may return.
        self.by_number: dict[int, Node] = {}
        self.calendar = Calendar()
        self.missing_accounts: dict[str, frozenset[str]] = {}  # By node, the users that it can't find, if any.
        # Whether the empty nodes could hold a request, and the work of finding out. Valid until any node changes.
        self.could_hold: dict[bytes, tuple[bool, int]] = {}
        self._changed: dict[int, Node] = {}
        self._filed: dict[int, Vacancy] = {}
        # For `rough_total`: the nodes to count again, what each had when it was counted, and the sums.
        self._resized: dict[int, Node] = {}
        self._counted: dict[int, Amounts] = {}
        self._total: Counter[str] = Counter()
        self._rough_total: Amounts = {}
        self._alike: dict[Vacancy, list[int]] = {}
        self._with_free: dict[str, dict[Vacancy, list[int]]] = {}

    def add(
        self, name: str, number: int, incarnation: str, address: str, labels: dict[str, str], taints: list[Taint]
    ) -> Node:
        """Add an empty node, in the place of any earlier one of that name."""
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
        self.invalidate(node)
        return node

    def taken_over_by(self, join: NodeJoined) -> Node | None:
        """The node that a joining worker carries on, if it has looked where that node's last worker left its jobs."""
        node = self.by_name.get(join["node"])
        return node if node and node.boot and node.boot == join.get("boot") else None

    def set_missing_accounts(self, name: str, users: Collection[str]) -> None:
        if users:
            self.missing_accounts[name] = frozenset(users)
        else:
            self.missing_accounts.pop(name, None)

    def mark_silent(self, node: Node, since: float) -> None:
        node.silent_since, self.silent[node.incarnation] = since, node
        self.invalidate(node)

    def mark_heard(self, node: Node, incarnation: str) -> None:
        """Have a node alive and reachable, under this incarnation."""
        self.silent.pop(node.incarnation, None)
        self.by_incarnation.pop(node.incarnation, None)
        node.incarnation, node.alive, node.silent_since, node.lost_tasks = incarnation, True, None, {}
        self.by_incarnation[incarnation] = node
        self.invalidate(node)

    def mark_dead(self, node: Node) -> None:
        node.alive = False
        del self.by_incarnation[node.incarnation]
        self.invalidate(node)

    def forget_one_if_too_many_are_dead(self, latest: Node) -> None:
        if len(self.by_name) - len(self.by_incarnation) > DEAD_NODES_KEPT:
            spare = (each for each in self.by_name.values() if not (each.alive or each.windows or each is latest))
            if oldest := next(spare, None):
                self._forget(oldest.name)

    def _forget(self, name: str) -> None:
        if node := self.by_name.pop(name, None):
            del self.by_number[node.number]
            self.missing_accounts.pop(name, None)
            self.silent.pop(node.incarnation, None)
            if node.number not in self._counted:
                self._resized.pop(node.number, None)
            if node.number not in self._filed:
                self._changed.pop(node.number, None)

    def invalidate(self, node: Node) -> None:
        self.could_hold.clear()
        self._resized[node.number] = node
        node.touch()

    def rough_total(self) -> Amounts:
        """What the living nodes have in all, rounded up by at most 3%. It stays one object until it changes.

        Users are ranked by their shares of this, so with exact totals, any change of a node would rank all anew.
        """
        if self._resized:
            for number, node in self._resized.items():
                self._total.subtract(self._counted.pop(number, {}))
                if node.alive and number in self.by_number:
                    self._counted[number] = dict(node.capacity)
                    self._total.update(node.capacity)
            self._resized.clear()
            self._total = +self._total
            if (rough := {name: _rounded_up(amount) for name, amount in self._total.items()}) != self._rough_total:
                self._rough_total = rough
        return self._rough_total

    def alike_with_some_of(self, bundle: Amounts) -> Collection[list[int]]:
        """The ready nodes' numbers, in sets with equal room free. Sets that lack a resource may be left out."""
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


def _rounded_up(amount: int) -> int:
    unit = 1 << max(0, amount.bit_length() - _TOTAL_BITS)
    return -(-amount // unit) * unit
