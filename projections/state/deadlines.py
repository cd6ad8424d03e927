"""Timers: the times at which the scheduler must act though nothing has arrived."""

from typing import Literal, Protocol

DeadlinePurpose = Literal[
    "prepare",  # A grant's nodes must have prepared its bundles.
    "limit",  # The time is up of a grant that no node watches.
    "patience",  # A grant on a silent node is lost.
    "min_run",  # A grant may be preempted from now on.
    "maintenance",  # A node's first maintenance window begins or ends.
    "last_start",  # Work that holds a reservation can no longer start in time for some node's window.
    "begin",  # A workload may start from now on.
]
DeadlineKey = tuple[float, int, DeadlinePurpose]  # When it is due, its subject's `seq`, and what it is for.


class Timed(Protocol):
    """The subject of deadlines, such as a grant or a node. It has at most one for each purpose."""

    deadlines: dict[DeadlinePurpose, float] | None

    @property
    def seq(self) -> int:
        """That of the event which made it. No two subjects share one."""
