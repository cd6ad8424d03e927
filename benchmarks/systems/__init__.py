"""Each system's best documented way to do the same work on two slots.

A module's `started()` is a context manager. What it gives has some of these methods, each of which returns once the
work is done: `calls(count)`, `call()`, `actor_calls(count)`, `groups(count)`, `commands(count)` and `naps(seconds)`.
`trials.with_data` lists those that pass data, and `actor_call()` is one round trip to an actor.
"""

import os
from typing import Any

GROUP_CPUS = 0.01
LIVE_GROUPS = 100  # Groups are created, awaited and removed in waves of this many.


def noop(_: object = None) -> None:
    pass


def new_array(size: int) -> Any:
    import numpy

    array = numpy.ones(size, numpy.uint8)
    array[:8] = list(os.urandom(8))
    return array


def touch(array: Any) -> int:
    """Read a byte of each page, so that one that is only mapped has to be there."""
    return int(array[::4096].sum())


def increment(number: int) -> int:
    return number + 1


class Idler:
    def noop(self) -> None:
        pass


def waves(groups: int) -> list[int]:
    return [min(LIVE_GROUPS, groups - first) for first in range(0, groups, LIVE_GROUPS)]
