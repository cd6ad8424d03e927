"""Placement groups and affinity."""

import os
import statistics
import time
from collections.abc import Iterator

from cohortq import Client

from .figures import Effort, Row, Target, percentile, seconds
from .rig import live_cluster


def groups(effort: Effort) -> Iterator[Row]:
    """Creating one group, with none live and with 10,000."""
    live, samples = effort.count(10_000), effort.count(1000)
    with live_cluster(cpus=20_000) as cluster, Client() as client:

        def creation_ms() -> float:
            began = time.perf_counter()
            (group := client.group([{"cpu": 1}])).ready()
            took_s = time.perf_counter() - began
            group.remove().result()
            return took_s * 1000

        def timings() -> list[list[float]]:
            cluster.cli("nodes")  # It returns once the projector has caught up.
            return effort.repeat(lambda: [creation_ms() for _ in range(samples)])

        creation_ms()
        empty = timings()
        for group in [client.group([{"cpu": 1}]) for _ in range(live)]:
            group.ready()
        full = timings()
    for name, summary in ("mean", statistics.mean), ("p99", lambda run: percentile(run, 99)):
        work, flat = f"Creating one beside {live:,}, {name}", Target("at most", 1.2, "ratio")
        yield Row(work, "ms", [*map(summary, full)], "beside none", [*map(summary, empty)], flat)


def affinity(effort: Effort) -> Iterator[Row]:
    """64 calls of one second, with soft affinity to one of 4 nodes of 4 CPUs."""

    def nap(_: int) -> int:
        time.sleep(1)
        return os.getpid()

    def on_a_cold_cluster() -> tuple[int, float]:
        processes: set[int] = set()
        with live_cluster(nodes=4, cpus=4), Client() as client:
            took_s = seconds(lambda: processes.update(client.options(node="n1", soft=True).map(nap, range(64))))
        return len(processes), took_s

    slots, took_s = zip(*effort.repeat(on_a_cold_cluster), strict=True)
    yield Row("Slots used", "of 16", slots, target=Target("at least", 16))
    yield Row("Until the last has ended", "s", took_s, target=Target("at most", 6))
