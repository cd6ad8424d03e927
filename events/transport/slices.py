"""Keeping each exchange with Redis small, so that other traffic goes on beside a large one."""

import threading
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import TypeVar

from ..errors import Refused
from .connection import Link
from .retry import Retrier

T = TypeVar("T")

# A write of many values is cut after this, and a long string is read in such slices. Twice it is still under 1 MB,
# which is the least that Redis's `proto-max-bulk-len` and `client-query-buffer-limit` can be.
SLICE_BYTES = 384 << 10
_LONGEST_STRING_BYTES = 512 << 20  # It bounds what a user can make a node hold.


def read_in_slices(link: Link, key: str, stop: threading.Event) -> bytes:
    """Read a string through any outage. It is empty if it is gone, and incomplete if it goes meanwhile."""
    slices: list[bytes] = []
    while not (slices and len(slices[-1]) < SLICE_BYTES):
        if stop.is_set() or (start := len(slices) * SLICE_BYTES) > _LONGEST_STRING_BYTES:
            raise Refused("It wasn't read to its end.")
        with Retrier(link, stop=stop):
            slices.append(link.call("GETRANGE", key, start, start + SLICE_BYTES - 1))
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
