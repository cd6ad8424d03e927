"""A bounded memory of what has ended, which the users of a shared cluster divide fairly."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from .names import NO_USER

T = TypeVar("T")


class Remembered(Generic[T]):
    """Items of each owner, oldest first. Those that must go are the oldest of the owner who has the most.

    So a flood from one user pushes out nothing of a user who has less. A personal cluster has no owners, and there the
    oldest of all go.
    """

    def __init__(self, by_owner: Iterable[tuple[str, Iterable[T]]] = ()) -> None:
        self.by_owner = {owner: deque(items) for owner, items in by_owner}
        self.count = sum(map(len, self.by_owner.values()))

    def add(self, owner: str | None, item: T, most: int) -> Sequence[T]:
        """Remember an item, and return those that have to go for no more than `most` to be left."""
        if (items := self.by_owner.get(owner or NO_USER)) is None:
            items = self.by_owner[owner or NO_USER] = deque()
        items.append(item)
        self.count += 1
        # Finding the owner with the most costs a step for each owner, so as many items go at once.
        return self.take_oldest(len(self.by_owner)) if self.count > most else ()

    def take_oldest(self, count: int) -> list[T]:
        """Give up as many as `count` items of the owner who has the most, but only the older half of theirs."""
        items = max(self.by_owner.values(), key=len)
        taken = [items.popleft() for _ in range(min(count, (len(items) + 1) // 2))]
        self.count -= len(taken)
        return taken

    def take_oldest_of(self, owner: str) -> T:
        self.count -= 1
        return self.by_owner[owner].popleft()
