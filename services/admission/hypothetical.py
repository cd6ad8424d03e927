"""Trying something out on the books: the quota that queues use, and the room that is free on nodes.

Copying the books for each try would be far too slow. So a `Hypothesis` edits the real ones, and undoes its edits when
its `with` block ends. Nothing else in `services` may edit them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self

from ...events.values.amounts import Amounts
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Room
from ...projections.state.quotas import Charge
from ...projections.state.workloads import Grant, Queue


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
                self._on_exit(self._restore_all)
            self.removed[grant] = None
            grant.occupy(-1)
        self._new_version()

    def restore(self, grant: Grant) -> None:
        """Take back the removal of one grant."""
        del self.removed[grant]
        grant.occupy()
        self._new_version()

    def keep_only_needed(self, is_enough: Callable[[], bool]) -> list[Grant]:
        """Restore, last first, each removed grant that needn't be gone for `is_enough` to hold. Return the others."""
        needed = []
        for grant in reversed(list(self.removed)):
            self.restore(grant)
            if not is_enough():
                self.remove([grant])
                needed.append(grant)
        return needed[::-1]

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
        if (
            self.cluster.books_version is not self._version
        ):  # An event was logged, so the books will never be as before.
            self._version_before = object()
        self._version = self.cluster.books_version = object()
