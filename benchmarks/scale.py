"""A million waiting workloads, against a cluster of a hundredth the size."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cohortq.workers.access.history.history import collector_paused

from .figures import Effort, Row, Target
from .large import BareScheduler, LargeCluster, Scheduler, Size, live_scheduler
from .rig import live_cluster

SMALL = 0.01
EVENTS = {
    "A submission": LargeCluster.submit_one,
    "A completion": LargeCluster.complete_one,
    "A capacity update": LargeCluster.resize_one,
}


class Costs(NamedTuple):
    cpu_us: dict[str, list[float]]  # By event.
    bytes_each: float
    longest_wait_s: float
    most_cpu_s: float


def scale(effort: Effort) -> Iterator[Row]:
    """The scheduler's costs with a million waiting workloads and 5,000 simulated nodes."""

    def through_redis(size: Size) -> Costs:
        with live_cluster(nodes=0) as cluster, live_scheduler(cluster) as scheduler:
            return _costs(scheduler, size, effort)

    return _compare(through_redis, effort)


def core(effort: Effort) -> Iterator[Row]:
    """The same cluster on the bare core, with no Redis and no garbage collector: the one to profile."""

    def bare(size: Size) -> Costs:
        with collector_paused():
            return _costs(BareScheduler(), size, effort)

    return _compare(bare, effort)


def _compare(costs_at: Callable[[Size], Costs], effort: Effort) -> Iterator[Row]:
    size = Size().times(effort.size)
    large = costs_at(size)  # First, or on the bare core it would reuse the memory of the small one.
    small = costs_at(Size().times(SMALL))
    for event in EVENTS:
        work, flat = f"{event}, with {size.waiting:,} waiting", Target("at most", 1.5, "ratio")
        yield Row(work, "µs of CPU", large.cpu_us[event], "the small cluster", small.cpu_us[event], flat)
    yield Row("Memory for each waiting workload", "bytes", [large.bytes_each], target=Target("at most", 1000))
    yield Row("The longest wait for an answer", "ms", [large.longest_wait_s * 1000], target=Target("at most", 200))
    yield Row("The most CPU time in any wait", "ms", [large.most_cpu_s * 1000], target=Target("at most", 200))


def _costs(scheduler: Scheduler, size: Size, effort: Effort) -> Costs:
    cluster, events = LargeCluster(scheduler, size), max(200, effort.count(1000))

    def cpu_us(cause_event: Callable[[LargeCluster], None]) -> float:
        began_s = scheduler.cpu_s()
        for _ in range(events):
            cause_event(cluster)
        return (scheduler.cpu_s() - began_s) / events * 1e6

    cluster.start()
    before_bytes = scheduler.memory_bytes()
    cluster.add_waiting()
    bytes_each = (scheduler.memory_bytes() - before_bytes) / size.waiting
    costs = {event: effort.repeat(cpu_us, cause) for event, cause in EVENTS.items()}
    return Costs(costs, bytes_each, cluster.longest_wait_s, cluster.most_cpu_s)
