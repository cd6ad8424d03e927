"""Each system's best documented way to do the same work on two slots.

A module's `started()` is a context manager. What it gives has some of these methods, each of which returns once the
work is done: `calls(count)`, `call()`, `actor_calls(count)`, `groups(count)`, `commands(count)` and `naps(seconds)`.
"""

GROUP_CPUS = 0.01
LIVE_GROUPS = 100  # Groups are created, awaited and removed in waves of this many.


def noop(_: object = None) -> None:
    pass


class Idler:
    def noop(self) -> None:
        pass


def waves(groups: int) -> list[int]:
    return [min(LIVE_GROUPS, groups - first) for first in range(0, groups, LIVE_GROUPS)]
