"""Moving a large value through Redis in slices, so that no command is large and other traffic goes on beside it.

A sliced value is a hash from each slice's number to its bytes. Tell a reader of its key only once it is whole.
"""

import logging
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from math import ceil
from queue import SimpleQueue
from typing import Any, TypeVar

import redis

from ..errors import CohortqError, Refused
from .connection import Command, Link, checked
from .retry import Retrier, explained, is_full

T = TypeVar("T")

# A value above this is sliced, and a write of many values is cut after this. Twice it is still under 1 MB, which is
# the least that Redis's `proto-max-bulk-len` and `client-query-buffer-limit` can be.
SLICE_BYTES = 384 << 10
_MOST_SLICES_IN_TRIP = 32
_LARGEST_VALUE_BYTES = 2 << 30  # More than any client stores. It bounds what a user can make a node hold.
_QUICK_TRIP_S = 0.1  # A round trip takes more slices while it is this quick, and fewer when it isn't.

logger = logging.getLogger("cohortq")


def upload(link: Link, key: str, value: bytes, ttl_s: int, stop: threading.Event) -> None:
    """Store a value in slices, through any outage. If Redis won't take it, raise and leave none of it there."""
    count = ceil(len(value) / SLICE_BYTES)

    def write(number: int) -> list[Command]:
        return [("HSET", key, number, value[number * SLICE_BYTES : (number + 1) * SLICE_BYTES]), ("EXPIRE", key, ttl_s)]

    try:
        for _ in _in_trips(link, count, write, stop):
            pass
        if _exchange(link, [("HLEN", key)], stop) != [count]:
            raise Refused("Redis lost a part of it.")
    except CohortqError:
        with suppress(redis.RedisError):
            link.call("UNLINK", key)
        raise


def download(link: Link, key: str, stop: threading.Event) -> bytes:
    """Read a value a slice at a time, through any outage. It may also be a plain string. Raises if it is gone."""
    if is_plain := _exchange(link, [("TYPE", key)], stop) == [b"string"]:
        count = ceil(_exchange(link, [("STRLEN", key)], stop)[0] / SLICE_BYTES)
    else:
        [count] = _exchange(link, [("HLEN", key)], stop)

    def read(number: int) -> list[Command]:
        start = number * SLICE_BYTES
        return [("GETRANGE", key, start, start + SLICE_BYTES - 1) if is_plain else ("HGET", key, number)]

    slices, size_bytes = [], 0
    for each in _in_trips(link, count, read, stop):
        slices.append(each)
        if not each or (size_bytes := size_bytes + len(each)) > _LARGEST_VALUE_BYTES:
            break
    if size_bytes > _LARGEST_VALUE_BYTES:
        raise Refused(f"It is larger than {_LARGEST_VALUE_BYTES:,} bytes.")
    if not (slices and all(slices)):
        raise Refused("It is no longer in Redis.")
    return b"".join(slices)


def in_bounded_runs(items: list[T], sizes: Iterable[int]) -> list[tuple[list[T], int]]:
    """The items in order, cut into runs of at most a slice or else of one item, each with its size.

    With no items, there is one empty run.
    """
    starts = list(accumulate(sizes, initial=0))
    runs, first = [], 0
    while first < len(items):
        end = max(first + 1, bisect_right(starts, starts[first] + SLICE_BYTES) - 1)
        runs.append((items[first:end], starts[end] - starts[first]))
        first = end
    return runs or [([], 0)]


def _in_trips(link: Link, count: int, commands: Callable[[int], list[Command]], stop: threading.Event) -> Iterator[Any]:
    """The replies to each slice's commands. On a slow link, only one slice is on its way at a time."""
    done, in_trip = 0, 1
    while numbers := range(done, min(done + in_trip, count)):
        began_at = time.monotonic()
        yield from _exchange(link, [command for number in numbers for command in commands(number)], stop)
        was_quick = time.monotonic() - began_at < _QUICK_TRIP_S
        done, in_trip = numbers.stop, min(2 * in_trip, _MOST_SLICES_IN_TRIP) if was_quick else ceil(in_trip / 2)


def _exchange(link: Link, commands: list[Command], stop: threading.Event) -> list[Any]:
    while not stop.is_set():
        try:
            return checked(link.exchange(commands))
        except redis.RedisError as error:
            if is_full(error):  # The value itself may be what fills it, so waiting could last for ever.
                raise explained(error) from None
            Retrier(link, stop=stop).wait_out(error)
    raise Refused("Its transfer was stopped.")


class SideLane:
    """A thread for slow transfers, which runs the actions that it is given in order."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._actions: SimpleQueue[tuple[Hashable, Callable[[], object]] | None] = SimpleQueue()
        self._pending: dict[Hashable, int] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="cohortq-side-lane", daemon=True).start()

    def holds(self, owner: Hashable) -> bool:
        """Whether an action of this owner is unfinished. What must come after it has to be added to the lane too."""
        return owner in self._pending

    def add(self, action: Callable[[], object], owner: Hashable = None) -> None:
        with self._lock:
            self._pending[owner] = self._pending.get(owner, 0) + 1
        self._actions.put((owner, action))

    def close(self) -> None:
        """The actions that haven't begun are dropped."""
        self.closed.set()
        self._actions.put(None)

    def _run(self) -> None:
        while (taken := self._actions.get()) and not self.closed.is_set():
            self._perform(*taken)
            del taken  # It may hold a large value.

    def _perform(self, owner: Hashable, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception:
            if not self.closed.is_set():  # Closing takes the connection from under a transfer.
                logger.exception("A transfer failed. The others go on.")
        with self._lock:
            self._pending[owner] -= 1
            if not self._pending[owner]:
                del self._pending[owner]
