"""Leases: short tasks that found no free slot are handed to the grants just made, to run back to back."""

from itertools import islice, takewhile

from ...events.values.amounts import GPU
from ...projections.state.workloads import Grant, Shape, Workload
from ..passes.current import Pass
from .launch import tasks_of

TARGET_S = 0.2  # The work that a lease is meant to hold: far above a round trip, and too short for people to notice.
EXPIRY_S = 0.3  # When the node returns what it hasn't begun.
MOST_TASKS = 1000


def extend_leases(pass_: Pass) -> None:
    shares: dict[Shape, int] = {}
    for grant, start in pass_.starts.items():
        shape = grant.shape
        if not (shape.waiting and shape.task_s is not None and _leasable(pass_, grant)):
            continue
        if shape not in shares:
            shares[shape] = -(-shape.waiting_tasks // shape.running)
        most = min(MOST_TASKS, shares[shape], int(TARGET_S / max(shape.task_s, 1e-6)))
        if tasks := _next_tasks(shape, pass_.cluster.workloads[grant.workload], most):
            start["lease_s"] = EXPIRY_S
            for workload, indexes in tasks.items():
                if workload.id == grant.workload:
                    start["tasks"][0] = tasks_of(workload, start["tasks"][0]["indexes"] + indexes)
                else:
                    start["tasks"].append(tasks_of(workload, indexes))
                pass_.triggers.leaving_line(workload, pass_.cause)
            by_id = {workload.id: indexes for workload, indexes in tasks.items()}
            pass_.record({"type": "lease.extended", "grant": grant.id, "tasks": by_id})
    pass_.starts.clear()


def _leasable(pass_: Pass, grant: Grant) -> bool:
    """A task that was tried before runs alone: it may be the one that kills its process."""
    shape, first = grant.shape, pass_.cluster.workloads.get(grant.workload)
    if first is None or grant.stopped or shape.kind == "actor" or GPU in shape.request:
        return False
    return first.restarts > 0 and not (
        first.attempt_counts and any(index in first.attempt_counts for _, index in grant.tasks)
    )


def _next_tasks(shape: Shape, first: Workload, most: int) -> dict[Workload, list[int]]:
    rival = None
    if shape.queue and shape.queue.spec["strategy"] == "StrictFIFO":
        rival = next(
            (queue_position for queue_position, other in shape.queue.line.in_order() if other is not shape), None
        )
    tasks: dict[Workload, list[int]] = {}
    for turn, workload in shape.waiting.in_order():
        if not workload.restarts or workload.client != first.client or (rival and rival < (-shape.priority, turn)):
            break
        indexes = list(islice(workload.unstarted.in_order(), min(most, workload.startable)))
        if history := workload.attempt_counts:
            indexes = list(takewhile(lambda index: index not in history, indexes))
        if indexes:
            tasks[workload] = indexes
            most -= len(indexes)
        if len(indexes) < workload.startable:
            break
    return tasks
