"""Measuring what a guard's child and all its descendants use.

The kernel tells the CPU time and the peak size of each process that is reaped. Only samples can tell how much memory
several processes held at once, and what a child has used so far. Only Linux allows those.
"""

import os
import sys
import time
from contextlib import suppress
from resource import struct_rusage

from .memory import resident_peak_and_files, tree_bytes
from .messages import MeasuredMessage
from .process_tree import descendants

_FIRST_SAMPLES_EVERY_S = 0.2
_LATER_SAMPLES_EVERY_S = 1.0
_MOST_CPU_SHARE = 0.02  # Of one CPU. The samples of a very large job are spaced out so that they take no more.
_MAXRSS_UNIT_BYTES = 1024 if sys.platform == "linux" else 1
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_CPU_FIELDS = slice(11, 15)  # Of /proc/PID/stat, after the program's name: its own time, and its reaped children's.


class Gauge:
    """What one child has used so far."""

    def __init__(self) -> None:
        self._started_at = self._sampled_at = self._gpus_busy_at = time.monotonic()
        self.due_at = self._started_at + _FIRST_SAMPLES_EVERY_S  # When to `sample` next.
        self._reaped_cpu_s = self._sampled_cpu_s = 0.0
        self._tree_bytes = 0  # The most that all its processes were seen to hold at once.
        self._resident_bytes = 0  # The highest peak of any one process. The kernel counts mapped files in that,
        self._file_bytes = 0  # so the most of those that a process was seen to have is taken off.
        self._gpu_bytes: int | None = None
        self._gpu_busy_sum, self._gpu_readings = 0.0, 0

    def sample(self) -> None:
        began_cpu_s = time.process_time()
        self.read_processes(os.getpid())
        self.note_memory(tree_bytes(os.getpid(), limit_bytes=self._tree_bytes))
        age_s, cost_s = self._sampled_at - self._started_at, time.process_time() - began_cpu_s
        every_s = min(max(age_s / 10, _FIRST_SAMPLES_EVERY_S), _LATER_SAMPLES_EVERY_S)
        self.due_at = self._sampled_at + max(every_s, cost_s / _MOST_CPU_SHARE)

    def read_processes(self, guard: int) -> None:
        """The quick part of a sample: the CPU time of a guard's descendants, and the peak of each by itself."""
        pids = descendants(guard)  # Parents come first, so a child that is reaped meanwhile can't count twice.
        self._sampled_cpu_s = max(self._sampled_cpu_s, self._reaped_cpu_s + sum(map(_cpu_s, pids)))
        for resident_bytes, file_bytes in map(resident_peak_and_files, pids):
            self._resident_bytes = max(self._resident_bytes, resident_bytes)
            self._file_bytes = max(self._file_bytes, file_bytes)
        self._sampled_at = time.monotonic()

    def note_memory(self, held_bytes: int) -> None:
        self._tree_bytes = max(self._tree_bytes, held_bytes)

    def note_reaped(self, usage: struct_rusage) -> None:
        """Add a process that the guard has reaped. Its figures include the descendants that it had reaped itself."""
        self._reaped_cpu_s += usage.ru_utime + usage.ru_stime
        self._resident_bytes = max(self._resident_bytes, usage.ru_maxrss * _MAXRSS_UNIT_BYTES)

    def note_gpus(self, memory_bytes: int | None, busy: float | None) -> None:
        """Add the worker's reading of the child's GPUs. The guard keeps these, as it outlasts the worker."""
        if memory_bytes is not None:
            self._gpu_bytes = max(self._gpu_bytes or 0, memory_bytes)
        if busy is not None:
            self._gpu_busy_sum += busy
            self._gpu_readings += 1
        if busy != 0:
            self._gpus_busy_at = time.monotonic()

    def used(self) -> dict[str, float]:
        """The figures, as `events.values.used.Used` names them."""
        used = {
            "cpu_s": round(max(self._reaped_cpu_s, self._sampled_cpu_s), 6),
            "peak_memory_bytes": max(self._tree_bytes, self._resident_bytes - self._file_bytes),
        }
        if self._gpu_bytes is not None:
            used["peak_gpu_memory_bytes"] = self._gpu_bytes
        if self._gpu_readings:
            used["gpu_busy"] = round(self._gpu_busy_sum / self._gpu_readings, 6)
            used["gpu_readings"] = self._gpu_readings
        return used

    def so_far(self) -> MeasuredMessage:
        gpu_idle_s = time.monotonic() - self._gpus_busy_at
        return {"so_far": self.used(), "seconds": self._sampled_at - self._started_at, "gpu_idle_s": gpu_idle_s}


def _cpu_s(pid: int) -> float:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return sum(map(int, stat.read().rpartition(b")")[2].split()[_CPU_FIELDS])) / _TICKS_PER_S
    return 0
