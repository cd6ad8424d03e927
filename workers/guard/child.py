"""A guard's running child: its limits, and the signals that end it."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from .gauge import Gauge
from .memory import tree_bytes
from .messages import ChildSpec, ExitMessage, WaitMessage
from .process_tree import LEFTOVER_GRACE_S, signal_named, signal_tree

MEASURE_MEMORY_EVERY_S = 0.2
LAST_OUTPUT_S = 2.0  # How long output that is still on its way may hold up the report of an end that was forced.
_KILL_AGAIN_S = 0.05


class Child:
    """The first cause to end it decides its `ending`. A later one can only bring its SIGKILL forward.

    Each `_…_at` is a time on the monotonic clock, or infinity for never.
    """

    def __init__(self, pid: int, spec: ChildSpec) -> None:
        self.pid, self._terms, self._memory_limit_bytes = pid, spec["terms"], spec["memory_bytes"]
        self._started_at = time.monotonic()
        self.gauge = Gauge()
        self._exit: ExitMessage = {"code": None, "seconds": 0, "ending": None, "reason": None, "memory_bytes": []}
        self._measure_at = self._started_at + MEASURE_MEMORY_EVERY_S if self._memory_limit_bytes else inf
        self._warn_at = self._time_out_at = self._give_up_at = self._kill_at = self._stopped_at = inf
        self._was_warned = self._was_terminated = False
        self._warning = self._terms["warning"] if self._terms else None
        if self._terms and self._terms["time_s"]:
            self.limit_time(self._terms["time_s"])

    @property
    def is_ending(self) -> bool:
        """Whether it has been told to stop, or its main process has exited."""
        return self._kill_at < inf

    def limit_time(self, time_s: float) -> None:
        """Set the time limit. A child that was warned is warned again only if the new time for that is still ahead."""
        self._time_out_at = self._started_at + time_s
        if self._warning:
            warn_at = self._time_out_at - self._warning[1]
            self._warn_at = inf if self._was_warned and warn_at <= time.monotonic() else warn_at

    def lose_worker(self) -> None:
        """Begin the wait for a new worker. Only a command has any patience."""
        now = time.monotonic()
        least_s, most_s = self._terms["patience_s"] if self._terms else (0, 0)
        self._give_up_at = min(self._give_up_at, now + min(max(now - self._started_at, least_s), most_s))

    def gain_worker(self) -> None:
        self._give_up_at = inf

    def patience_left(self) -> WaitMessage:
        left_s = 0 if self._give_up_at == inf else max(self._give_up_at - time.monotonic(), 0)
        return {"left_s": left_s, "grace_s": self._terms["grace_s"] if self._terms else 0}

    def stop(self, ending: str | None, grace_s: float, reason: str | None = None, *, warn: bool = False) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic())
        if self._kill_at == inf:
            self._exit["ending"], self._exit["reason"] = ending, reason
            if grace_s and not (warn and self._warn()):
                self._terminate()
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def hang_up(self, reason: str, *, has_terminal: bool) -> None:
        """End it, as its caller has gone. That counts as its own exit, so it doesn't start again."""
        if has_terminal:
            signal_tree(self.pid, signal.SIGHUP)
        self.stop(None, self._terms["grace_s"] if self._terms else 0, reason)

    def last_output_due_at(self, ended_at: float) -> float:
        """Until when the output of a child that has ended is waited for: for as long as the child might have run."""
        return max(min(self._stopped_at, self._time_out_at, self._give_up_at), ended_at) + LAST_OUTPUT_S

    def next_duty_at(self) -> float:
        limits_at = self._measure_at, self._warn_at, self._time_out_at, self._give_up_at, self._kill_at
        return min(self.gauge.due_at, *limits_at)

    def do_duties(self) -> None:
        """Do whatever is due."""
        now = time.monotonic()
        if now >= self.gauge.due_at:
            self.gauge.sample()
        if now >= self._measure_at and (limit_bytes := self._memory_limit_bytes):
            if (used_bytes := tree_bytes(os.getpid(), limit_bytes)) > limit_bytes:
                self.gauge.note_memory(used_bytes)
                self._exit["memory_bytes"] = [used_bytes, limit_bytes]
                self.stop("memory", 0)
            self._measure_at = time.monotonic() + MEASURE_MEMORY_EVERY_S
        if now >= self._time_out_at and self._terms:
            self._time_out_at = inf
            self.stop("timeout", self._terms["grace_s"])
        if now >= self._warn_at:
            self._warn_at = inf
            if self._kill_at == inf:
                self._warn()
        if now >= self._give_up_at:
            self._give_up_at = inf
            self.stop("lost", 0, "Its node's worker ended, and no other took its place in time.")
        if (now := time.monotonic()) >= self._kill_at:
            signal_tree(self.pid, signal.SIGKILL)
            self._kill_at = now + _KILL_AGAIN_S  # One may have forked meanwhile.

    def reap(self, note_other_exit: Callable[[int, int], None]) -> ExitMessage | None:
        """Collect the processes that have ended. Returns the child's exit once none of its tree is left."""
        main_has_just_ended = False
        try:
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                self.gauge.note_reaped(reaped[2])
                code = code if (code := os.waitstatus_to_exitcode(reaped[1])) >= 0 else 128 - code
                if reaped[0] == self.pid:
                    self._exit["code"], main_has_just_ended = code, True
                else:
                    note_other_exit(reaped[0], code)
        except ChildProcessError:
            if sys.platform != "linux":
                signal_tree(self.pid, signal.SIGKILL)
            self._exit["seconds"] = time.monotonic() - self._started_at
            self._exit["used"] = self.gauge.used()
            self._was_terminated = True  # Nothing is left, and its ids may soon be other processes'.
            return self._exit
        if main_has_just_ended:
            self._terminate()
            if self._kill_at == inf:
                self._kill_at = time.monotonic() + LEFTOVER_GRACE_S
        return None

    def _terminate(self) -> None:
        if not self._was_terminated:
            self._was_terminated = True
            signal_tree(self.pid, signal.SIGTERM, signal.SIGCONT)

    def _warn(self) -> bool:
        """Send the warning signal. Returns False if there is none, or it reaches no process."""
        self._was_warned = True
        return self._warning is not None and self.send_signal(self._warning[0])

    def send_signal(self, name: str, *, all_processes: bool = False) -> bool:
        """Signal the main process, or the whole tree, or for a name such as `srun:USR1`, the processes called `srun`.

        Returns False if this system has no such signal, or the tree has no such process.
        """
        receivers, _, name = name.rpartition(":")
        if not (number := getattr(signal, f"SIG{name}", None)):
            return False
        if receivers:
            return signal_named(receivers, number)
        if all_processes:
            signal_tree(self.pid, number)
        elif self._exit["code"] is None:  # Once it is reaped, its id may be another process's.
            with suppress(PermissionError):
                os.kill(self.pid, number)
        return True
