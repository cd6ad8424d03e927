"""The CPUs and the memory that this machine has for jobs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ...events.values.amounts import MILLI, Amounts


def detect_cpu_and_memory(root: Path = Path("/")) -> Amounts:
    """The least of what the machine has, and what this process's affinity and control groups allow."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu, memory = [cpus * MILLI], [psutil.virtual_memory().total]
    for group in _control_groups(root):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cpu.append(quota[0] * MILLI // quota[1])
        memory += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return {"cpu": max(min(cpu), MILLI), "memory": min(memory)}  # With less than one CPU, no plain job would fit.


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of our groups and their ancestors, in either version of cgroups."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """The numbers in those of the files that exist. `max` and `-1`, which mean no limit, are left out."""
    return [
        int(word) for file in files if os.access(file, os.R_OK) for word in file.read_text().split() if word.isdigit()
    ]
