"""How an update changes a workload and its grants."""

from ...events import log
from ..state.cluster import Cluster
from ..state.workloads import Grant, Shape
from .grants import set_end


def workload_updated(cluster: Cluster, event: log.WorkloadUpdated) -> None:
    workload, priority, time_s = cluster.workloads[event["workload"]], event.get("priority"), event.get("time_s")
    cluster.waiting.line_up(workload, leave=True)
    workload.on_hold = event.get("held", workload.on_hold)
    if priority is not None or time_s:
        before, workload.shape = workload.shape, _changed_shape(cluster, workload.shape, priority, time_s)
        before.waiting_tasks -= workload.waiting_tasks
        workload.shape.waiting_tasks += workload.waiting_tasks
        for grant in (workload.grants or {}).values():
            # A lease that runs another workload's task keeps that one's limit.
            _update_grant(cluster, grant, priority, time_s if grant.present_workload == workload.id else None)
        cluster.release_shape(before)
    cluster.waiting.line_up(workload)


def _update_grant(cluster: Cluster, grant: Grant, priority: int | str | None, time_s: float | None) -> None:
    before, grant.shape = grant.shape, _changed_shape(cluster, grant.shape, priority, time_s)
    before.running -= not grant.stopped
    grant.shape.running += not grant.stopped
    cluster.release_shape(before)
    if grant.queue:
        grant.queue.by_priority = None
    if time_s and not grant.stopped:
        set_end(cluster, grant, grant.started_at + time_s)


def _changed_shape(cluster: Cluster, shape: Shape, priority: int | str | None, time_s: float | None) -> Shape:
    """The shape that differs from this one in the values that are given, with one more reference to it."""
    requirements = shape.requirements.copy()
    if priority is not None:
        requirements["priority"] = priority
    if time_s:
        requirements["time_s"] = time_s
        requirements.pop("uninterruptible", None)
    return cluster.use_shape(requirements)
