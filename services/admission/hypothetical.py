"""Trying something out on the books, which are as they were when the `with` block ends."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ...projections.state.quotas import Charge
from ...projections.state.workloads import Grant, Queue


@contextmanager
def charged(queue: Queue, charge: Charge) -> Iterator[None]:
    """Suppose that the queue also used this."""
    queue.charge(charge)
    try:
        yield
    finally:
        queue.charge(charge, -1)


class WithoutGrants:
    """Suppose that some grants were gone, until the `with` block ends."""

    def __init__(self, grants: Iterable[Grant] = ()) -> None:
        self.grants: dict[Grant, None] = {}
        for grant in grants:
            self.lift(grant)

    def lift(self, grant: Grant) -> None:
        grant.occupy(-1)
        self.grants[grant] = None

    def put_back(self, grant: Grant) -> None:
        grant.occupy()
        del self.grants[grant]

    def keep_only_needed(self, enough: Callable[[], bool]) -> list[Grant]:
        """Put back, last first, each grant that needn't be gone. Return the rest."""
        needed = []
        for grant in reversed(list(self.grants)):
            self.put_back(grant)
            if not enough():
                self.lift(grant)
                needed.append(grant)
        return needed[::-1]

    def __enter__(self) -> "WithoutGrants":
        return self

    def __exit__(self, *_: object) -> None:
        for grant in self.grants:
            grant.occupy()
