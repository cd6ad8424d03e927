"""Counting work, which is how a core with no clock knows when to stop."""


class Meter:
    """A running count of work. A unit is about a microsecond on a present-day core.

    Any loop whose length depends on the input or on the cluster adds to `work`. Decisions depend on how much is added,
    so that must follow from the log alone: a cache must add the same whether it hits or misses.
    """

    __slots__ = ("work",)

    def __init__(self) -> None:
        self.work = 0
