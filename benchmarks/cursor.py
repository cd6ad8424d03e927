"""How fast a consumer with a cursor is given the log."""

import json
import subprocess
import time
from collections.abc import Iterator

import psutil

from cohortq.events.transport.streams import log_head
from tests.harness import LiveCluster, eventually

from .figures import Effort, Row, Target
from .long_log import QUEUES, long_log


def cursor(effort: Effort) -> Iterator[Row]:
    """`events -f --cursor` reads a log of 500,000 events up to its end. Its start-up counts too."""
    with long_log(effort.count(500_000)) as (cluster, _):
        for flags in ["--json"], ["--json", "--queue", QUEUES[0]], []:
            runs = effort.repeat(_rates, cluster, flags)
            command = f"`{' '.join(['events -f --cursor', *flags])}`"
            yield Row(command, "events a second", [run[0] for run in runs], target=Target("at least", 20_000))
            yield Row(f"{command}, by its CPU time", "events a second", [run[1] for run in runs])


def _rates(cluster: LiveCluster, flags: list[str]) -> tuple[float, float]:
    """Events for each second that passed, and for each second of the command's CPU time."""
    file, total = cluster.cli.folder / "cursor", log_head(cluster.link).seq
    file.unlink(missing_ok=True)
    began = time.perf_counter()
    follower = cluster.cli.start("events", "-f", "--cursor", file, *flags, stdout=subprocess.DEVNULL)
    eventually(lambda: file.exists() and json.loads(file.read_text())["seq"] == total, 300)
    took_s, cpu = time.perf_counter() - began, psutil.Process(follower.pid).cpu_times()
    follower.kill()
    follower.wait()
    return total / took_s, total / (cpu.user + cpu.system)
