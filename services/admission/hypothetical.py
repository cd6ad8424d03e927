"""Trying something out on the books: the quota that queues use, and the room that is free on nodes.

Copying the books for each try would be far too slow. So a `Hypothesis` edits the real ones, and undoes its edits when
its `with` block ends. Nothing else in `services` may edit them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self

from ...events.values.amounts import Amounts
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node, OwnedSlot, Room
from ...projections.state.quotas import Charge
from ...projections.state.workloads import Grant, Queue

_CHECKED_SINGLY = 8
_SPARING_WORK = 150_000  # After this much, `keep_only_needed` takes the rest to be needed.


class Hypothesis:
    """Its methods work only inside its `with` block.

    Every edit changes `Cluster.books_version`, so nothing that is cached for one state of the books is used in another.
    """

    __slots__ = ("_undo", "_version", "_version_before", "cluster", "removed")

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def __enter__(self) -> Self:
        self.removed: dict[Grant, None] = {}
        self._undo: list[Callable[[], object]] = []
        self._version = self._version_before = self.cluster.books_version
        return self

    def __exit__(self, *_: object) -> None:
        if self._undo:
            self._new_version()
            for undo in reversed(self._undo):
                undo()
            self.cluster.books_version = self._version_before
        del self._undo

    def remove(self, grants: Iterable[Grant]) -> None:
        """Suppose that these grants had ended."""
        for grant in grants:
            if not self.removed:
                self._undo.append(self._restore_all)
            self.removed[grant] = None
            grant.occupy(-1)
            self.cluster.meter.work += 3 + 2 * len(grant.placements)  # With its return.
        self._new_version()

    def remove_until(self, grants: Iterable[Grant], is_enough: Callable[[], bool]) -> bool:
        """Remove the fewest of the first grants for `is_enough` to hold, and say whether it ever does.

        A check can cost far more than a removal. So after the first few, one is made only when the number of removed
        grants has doubled, and what was removed in excess is then found by bisection.
        """
        unchecked: list[Grant] = []
        for count, grant in enumerate(grants, 1):
            self.remove([grant])
            unchecked.append(grant)
            if count <= _CHECKED_SINGLY or 2 * len(unchecked) >= count:
                if is_enough():
                    break
                unchecked = []
        else:
            if not (unchecked and is_enough()):
                return False
        gone = len(unchecked)

        def remove_only(count: int) -> None:
            nonlocal gone
            self.remove(unchecked[gone:count])
            for grant in unchecked[count:gone]:
                self.restore(grant)
            gone = count

        def is_enough_with(count: int) -> bool:
            remove_only(count)
            return is_enough()

        remove_only(bisect_left(range(len(unchecked)), True, lo=1, key=is_enough_with))
        return True

    def restore(self, grant: Grant) -> None:
        """Take back the removal of one grant."""
        del self.removed[grant]
        grant.occupy()
        self._new_version()

    def keep_only_needed(self, is_enough: Callable[[], bool]) -> list[Grant]:
        """Restore, last first, each removed grant that needn't be gone for `is_enough` to hold. Return the others."""
        grants, meter = list(self.removed), self.cluster.meter
        give_up_at = meter.work + _SPARING_WORK + 20 * len(grants)
        for grant in reversed(grants):
            if meter.work > give_up_at:
                break
            self.restore(grant)
            if not is_enough():
                self.remove([grant])
        return [grant for grant in grants if grant in self.removed]

    def add(self, grants: Iterable[Grant]) -> None:
        """Suppose that these stopped grants still had their quota and room."""
        for grant in grants:
            self._on_exit(partial(grant.occupy, -1))
            grant.occupy()

    def charge(self, queue: Queue, charge: Charge) -> None:
        """Suppose that the queue also used this."""
        self._on_exit(partial(queue.charge, charge, -1))
        queue.charge(charge)

    def take(self, room: Room, bundle: Amounts, devices: Sequence[int]) -> None:
        """Suppose that this bundle also ran there."""
        self._on_exit(partial(room.take, bundle, devices, -1))
        room.take(bundle, devices)

    def take_slot(self, node: Node, slot: OwnedSlot) -> None:
        """Suppose that one more task ran there."""
        self._on_exit(partial(node.take_slot, slot, -1))
        node.take_slot(slot)

    def change(self, edit: Callable[[], object], undo: Callable[[], object]) -> None:
        """Suppose anything else."""
        self._on_exit(undo)
        edit()

    def _on_exit(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)
        self._new_version()

    def _restore_all(self) -> None:
        for grant in self.removed:
            grant.occupy()
        self.removed = {}

    def _new_version(self) -> None:
        if not self._undo:
            return
        if self.cluster.books_version is not self._version:
            # An event was logged, so the books will never be as before.
            self._version_before = object()
        self._version = self.cluster.books_version = object()
