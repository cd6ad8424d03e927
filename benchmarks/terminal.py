"""How a job's terminal and stdin feel."""

import statistics
import subprocess
from collections.abc import Iterator
from contextlib import closing

from tests.terminal import Window

from .figures import Effort, Row, Target, seconds
from .rig import live_cluster


def terminal(effort: Effort) -> Iterator[Row]:
    """`run --pty` and `run --stdin`, through Redis on this machine."""
    with live_cluster() as cluster:
        with closing(Window(cluster.cli, "run", "--pty", "--", "sh", "-c", "echo ready; cat")) as window:
            window.shows("ready")

            def echo() -> None:
                window.type("x")
                window.shows("x")

            runs = effort.repeat(lambda: sorted(1000 * seconds(echo) for _ in range(effort.count(500))))
        target = Target("at most", 20)
        yield Row("A keystroke's echo, median", "ms", [statistics.median(run) for run in runs], target=target)
        yield Row(
            "A keystroke's echo, 99th percentile", "ms", [run[len(run) * 99 // 100] for run in runs], target=target
        )

        def pipe(megabytes: int) -> None:
            with subprocess.Popen(
                ["head", "-c", str(megabytes * 10**6), "/dev/zero"], stdout=subprocess.PIPE
            ) as source:
                job = cluster.cli.start("run", "--stdin", "--", "wc", "-c", stdin=source.stdout, stdout=subprocess.PIPE)
                if int(job.communicate()[0]) != megabytes * 10**6:
                    raise RuntimeError("The job didn't get all of its input.")

        yield Row("A gigabyte through --stdin", "MB/s", effort.rates(pipe, 1000))
