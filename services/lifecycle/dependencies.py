"""Finding the work that waits for what can no longer happen. The fold lets go the work whose dependencies are met."""

from collections.abc import Iterator
from typing import NamedTuple

from ...events.ids import WorkloadId
from ...events.log import Outcome
from ...projections.fold.dependencies import milestone_of_awaited, waiting_for
from ...projections.state.cluster import Cluster
from ...projections.state.dependencies import SAME_INDEX, Dependency, concerning
from ...projections.state.task_sets import TaskSet
from ...projections.state.waits import awaited_label
from ...projections.state.workloads import Workload


class Stranded(NamedTuple):
    """Work that must end, as one of its dependencies can't be met any more."""

    workload: WorkloadId
    tasks: TaskSet | None  # None for the whole workload.
    outcome: Outcome
    reason: str


def stranded_by(cluster: Cluster, awaited: Workload, outcome: Outcome, tasks: TaskSet | None) -> Iterator[Stranded]:
    """What still waits for these tasks of a workload, or with None for any of it, once their outcome is folded."""
    dependencies = list(concerning(awaited.dependants or {}, tasks))
    cluster.meter.work += len(dependencies) // 4
    for dependency in dependencies:
        if waiter := cluster.workloads.get(dependency.waiter):
            yield from _stranded(cluster, waiter, dependency, outcome, tasks)


def stranded_from_the_start(cluster: Cluster, waiter: Workload) -> Iterator[Stranded]:
    """What of a new workload waits for work that had already ended in another way."""
    for dependency in concerning(waiter.unmet or {}, None):
        if dependency.awaited == waiter.id:
            continue
        if awaited := cluster.workloads.get(dependency.awaited):
            cluster.meter.work += (len(awaited.grants or ()) + len(awaited.unstarted)) // 8
        if dependency.awaited_task == SAME_INDEX:
            array = cluster.array_of(dependency.awaited)
            for outcome, tasks in array.unsuccessful.items() if array else ():
                yield from _stranded(cluster, waiter, dependency, outcome, tasks)
        elif (milestone := milestone_of_awaited(cluster, dependency)) and milestone != "started":
            yield from _stranded(cluster, waiter, dependency, milestone, None)


def stranded_in_lease(cluster: Cluster, waiter: Workload, indexes: list[int]) -> Iterator[Stranded]:
    """Which of these tasks, now back from a chained lease, wait for one that failed while they were in it."""
    for dependency in concerning(waiter.unmet or {}, TaskSet.of(indexes)):
        if dependency.waiter_task != SAME_INDEX:
            milestone = milestone_of_awaited(cluster, dependency)
            if milestone == "failed" or milestone == "cancelled":
                yield from _stranded(cluster, waiter, dependency, milestone, None)


def _stranded(
    cluster: Cluster, waiter: Workload, dependency: Dependency, outcome: Outcome, ended: TaskSet | None
) -> Iterator[Stranded]:
    tasks = waiting_for(waiter, dependency)
    if tasks is not None:
        tasks = tasks.within(ended) if ended and dependency.awaited_task == SAME_INDEX else TaskSet(tasks)
        if not tasks:
            return
    label = awaited_label(cluster, dependency, tasks[0][0] if tasks and tasks.size == 1 else None)
    if outcome == "succeeded":  # It wasn't needed, which is no failure.
        yield Stranded(waiter.id, tasks, "cancelled", f"It was to run only if {label} failed, and that succeeded.")
    else:
        fate = "failed" if outcome == "failed" else "was cancelled"
        yield Stranded(waiter.id, tasks, "failed", f"It was to run after {label}, which {fate}.")
