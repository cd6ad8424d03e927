"""How an update, a requeue or a renewal changes a workload and its grants."""

from ...events import log
from ..state.cluster import Cluster
from ..state.run_times import estimate_without_history
from ..state.workloads import Grant, Shape
from .grants import set_end
from .ledgers import reshape, reshape_grant


def workload_updated(cluster: Cluster, event: log.WorkloadUpdated) -> None:
    workload, priority, time_s = cluster.workloads[event["workload"]], event.get("priority"), event.get("time_s")
    cluster.waiting.line_up(workload, leave=True)
    if workload.on_hold and event.get("held") is False and cluster.knows_users:
        workload.since = cluster.now  # Time on hold earns no turn.
    if "held" in event:
        workload.on_hold, workload.held_by_admin = event["held"], event.get("held_by_admin", False)
    if workload.after_futures and event.get("futures") == "succeeded":
        workload.after_futures, workload.since = None, cluster.now
    if priority is not None or time_s:
        reshape(cluster, workload, _changed_shape(cluster, workload.shape, priority, time_s))
        for grant in (workload.grants or {}).values():
            # A lease that runs another workload's task keeps that one's limit.
            _update_grant(cluster, grant, priority, time_s if grant.present_workload == workload.id else None)
    cluster.waiting.line_up(workload)


def workload_requeued(cluster: Cluster, event: log.WorkloadRequeued) -> None:
    """A task that waits in a lease counts too, as its node may have begun it. Of a whole array, only the next does."""
    workload, only = cluster.workloads[event["workload"]], set(event.get("indexes", ()))
    for grant in (workload.grants or {}).values():
        if grant.launched and not grant.stopped:
            indexes = grant.indexes_by_workload("granted", "started").get(workload.id, [])
            named = [(workload.id, index) for index in (filter(only.__contains__, indexes) if only else indexes[:1])]
            grant.requeued_tasks = tuple(dict.fromkeys([*grant.requeued_tasks, *named]))


def grant_renewed(cluster: Cluster, event: log.GrantRenewed) -> None:
    """Only the grant's end moves. It keeps its shape, as otherwise each renewal would make a new one."""
    grant = cluster.grants[event["grant"]]
    if grant.estimate.basis != "history":
        grant.estimate = estimate_without_history(event["time_s"])
    set_end(cluster, grant, grant.started_at + event["time_s"])


def _update_grant(cluster: Cluster, grant: Grant, priority: int | str | None, time_s: float | None) -> None:
    reshape_grant(cluster, grant, _changed_shape(cluster, grant.shape, priority, time_s))
    if grant.queue:
        grant.queue.by_priority = None
    if time_s and not grant.stopped:
        if grant.estimate.basis != "history":
            grant.estimate = cluster.estimate(cluster.workloads[grant.present_workload])
        set_end(cluster, grant, grant.started_at + time_s)


def _changed_shape(cluster: Cluster, shape: Shape, priority: int | str | None, time_s: float | None) -> Shape:
    """The shape that differs from this one in the values that are given, with one more reference to it."""
    requirements = shape.requirements.copy()
    if priority is not None:
        requirements["priority"] = priority
    if time_s:
        requirements["time_s"] = time_s
        requirements.pop("uninterruptible", None)
    return cluster.use_shape(requirements, shape.user)
