"""What a guard's child has used, divided among the tasks that it runs."""

import time
from math import inf
from typing import cast

from ....events.values.used import Used, combine_used
from ...guard.gauge import Gauge
from ...guard.messages import MeasuredMessage

READ_WARM_PROCESS_EVERY_S = 0.1


class ProcessUse:
    """A command or an actor has a process to itself, whose guard tells what it used when it exits.

    A warm process outlives its calls, so it is read here when one ends. To keep short calls cheap, that is done at most
    every `READ_WARM_PROCESS_EVERY_S`, and the call that ends then is charged with the CPU time of those before it.
    """

    __slots__ = ("_charged_cpu_s", "_read_at", "_total", "is_asked", "latest")

    def __init__(self) -> None:
        self.is_asked = False  # Whether its guard has yet to answer a `measure`.
        self.latest: MeasuredMessage | None = None  # Its last answer.
        self._total: Used | None = None  # Since the process began. None again once its last task was charged.
        self._charged_cpu_s = 0.0
        self._read_at = -inf

    def note_answer(self, answer: MeasuredMessage) -> None:
        self.is_asked, self.latest, self._total = False, answer, cast(Used, answer["so_far"])

    def note_exit(self, used: dict[str, float] | None) -> None:
        """With no figures, as when the guard was killed, its last answer stands."""
        if used:
            self._total = cast(Used, used)

    def uncharged(self) -> Used | None:
        """What is known to have been used since the last task's end."""
        total = self._total
        if total is None or not self._charged_cpu_s:
            return total
        return total | {"cpu_s": round(max(0, total["cpu_s"] - self._charged_cpu_s), 6)}

    def charge_at_exit(self) -> Used | None:
        """What to report for the task that ended with the process."""
        used, self._total = self.uncharged(), None
        return used

    def charge_while_warm(self, guard_pid: int) -> Used | None:
        """What to report for a call whose process goes on, or None if that was read only just before."""
        if (now := time.monotonic()) < self._read_at + READ_WARM_PROCESS_EVERY_S:
            return None
        self._read_at, gauge = now, Gauge()
        gauge.read_processes(guard_pid)
        read = cast(Used, gauge.used())
        self._total = combine_used(self._total or {}, read) | {"cpu_s": max(read["cpu_s"], self._charged_cpu_s)}
        used, self._charged_cpu_s = self.uncharged(), self._total["cpu_s"]
        return used
