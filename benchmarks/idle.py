"""What a cluster costs when it does nothing."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing

import psutil

from tests.harness import Cli

from .figures import Effort, Row, Target
from .rig import SLOTS


def idle(effort: Effort) -> Iterator[Row]:
    """All the processes of `cohortq up`, after one job."""
    watch_s = max(2, effort.count(10))
    with tempfile.TemporaryDirectory(prefix="cohortq-") as folder, closing(Cli(folder)) as cli:
        cli("up", "--detach", "--resources", f"cpu={SLOTS}")
        cli("run", "--", "true")
        supervisor = psutil.Process(int(next(cli.home.rglob("supervisor.pid")).read_text()))
        processes = [supervisor, *supervisor.children(recursive=True)]

        def cpu_s() -> float:
            return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

        def cpu_percent() -> float:
            began_s = cpu_s()
            time.sleep(watch_s)
            return 100 * (cpu_s() - began_s) / watch_s

        yield Row("CPU", "% of a core", effort.repeat(cpu_percent), target=Target("at most", 1))
        resident_mb = sum(process.memory_info().rss for process in processes) / 1e6
        yield Row(f"Resident memory of {len(processes)} processes", "MB", [resident_mb], target=Target("at most", 250))
