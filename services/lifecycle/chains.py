"""Chained leases: a call that waits only for tasks of a lease joins it, and so needn't wait for the scheduler.

Its dependencies stay unmet until those tasks are reported. If it comes back before that, it is blocked again.
"""

from collections.abc import Container
from itertools import islice

from ...events.ids import TaskId
from ...projections.state.cluster import Cluster
from ...projections.state.dependencies import ALL_TASKS, SAME_INDEX
from ...projections.state.workloads import Grant, Workload
from ..passes.current import Pass

_LOOKED_AT = 8  # Of one task's dependants, and of one dependant's dependencies. It bounds the work for each task.


def followers(pass_: Pass, grant: Grant, most: int) -> dict[Workload, list[int]]:
    """The blocked calls that can run at the end of a lease, in an order in which each comes after what it needs.

    Each task brings one follower at most, so that its other dependants can run side by side.
    """
    cluster, shape = pass_.cluster, grant.shape
    if shape.kind != "call" or (shape.queue and shape.queue.spec["strategy"] == "StrictFIFO" and shape.queue.line):
        return {}
    if not any(cluster.workloads[each].dependants for each in {workload for workload, _ in grant.tasks}):
        return {}
    tasks, leased = list(grant.tasks), set(grant.tasks)
    for task in tasks:  # It grows meanwhile.
        if len(tasks) >= len(grant.tasks) + most:
            break
        if follower := _follower_of(cluster, task, cluster.workloads[grant.workload], leased):
            tasks.append(follower)
            leased.add(follower)
    found: dict[Workload, list[int]] = {}
    # A task can only depend on an older workload, or on a lower index of its own.
    for workload_id, index in sorted(tasks[len(grant.tasks) :], key=lambda task: (int(task[0]), task[1])):
        found.setdefault(cluster.workloads[workload_id], []).append(index)
    pass_.order_bytes += sum(len(workload.program) for workload in found)
    return found


def _follower_of(cluster: Cluster, task: TaskId, first: Workload, leased: Container[TaskId]) -> TaskId | None:
    awaited = cluster.workloads[task[0]]
    for dependency in islice((awaited.dependants or {}).get(task[1] if awaited.array else ALL_TASKS, ()), _LOOKED_AT):
        cluster.meter.work += 4
        waiter, index = cluster.workloads[dependency.waiter], dependency.waiter_task
        if _may_join(waiter, index, first) and _needs_only(cluster, waiter, index, leased):
            return None if (waiter.id, index) in leased else (waiter.id, index)
    return None


def _may_join(waiter: Workload, index: int, first: Workload) -> bool:
    """Whether a task is like the lease's first, is on its first attempt, and waits only for its own dependencies."""
    is_alike = (waiter.shape, waiter.client, waiter.lost_after_s) == (first.shape, first.client, first.lost_after_s)
    waits_for_more = waiter.on_hold or waiter.blockers or waiter.after_futures or waiter.deadlines or waiter.throttle
    is_blocked = waiter.blocked is not None and waiter.blocked.holds(index)
    is_untried = index not in (waiter.attempt_counts or ())
    return is_alike and is_blocked and is_untried and waiter.restarts > 0 and not (waits_for_more or waiter.each)


def _needs_only(cluster: Cluster, waiter: Workload, index: int, leased: Container[TaskId]) -> bool:
    unmet = waiter.unmet or {}
    if SAME_INDEX in unmet or len(unmet[index]) > _LOOKED_AT:
        return False
    return all(
        each.until == "succeeded"
        and (each.awaited, each.awaited_task if cluster.array_of(each.awaited) else 0) in leased
        for each in unmet[index]
    )
