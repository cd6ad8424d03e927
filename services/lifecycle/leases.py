"""Leases: short tasks that found no free slot are handed to the grants just made, to run back to back.

So are the calls that wait only for tasks of the lease, which `chains.py` finds.
"""

from itertools import accumulate, islice, takewhile

from ...events.orders import StartOrder
from ...events.values.amounts import GPU
from ...projections.state.workloads import Grant, Shape, Workload
from ..passes.current import Decider, Pass
from .chains import followers
from .launch import line_bytes, tasks_of

TARGET_S = 0.2  # The work that a lease is meant to hold: far above a round trip, and too short for people to notice.
EXPIRY_S = 0.3  # When the node returns what it hasn't begun.
MOST_TASKS = 1000
MOST_BYTES = 1 << 20  # Of the programs and lines of the tasks that are added.


def extend_leases(decider: Decider) -> None:
    """Add waiting tasks of their shapes to the start orders of this pass, as many as fit in `TARGET_S`."""
    shares: dict[Shape, int] = {}
    for grant, start in decider.pass_.starts.items():
        shape = grant.shape
        if decider.pass_.has_spent(budgets=2):
            break
        first = decider.cluster.workloads.get(grant.workload)
        if not (first and (shape.waiting or first.dependants) and shape.task_s is not None and _leasable(grant, first)):
            continue
        if shape not in shares:
            shares[shape] = -(-shape.waiting_tasks // shape.running)
        most = min(MOST_TASKS, int(TARGET_S / max(shape.task_s, 1e-6)))
        if tasks := _next_tasks(decider.pass_, shape, first, min(most, shares[shape])):
            _extend(decider, grant, start, tasks)
        if tasks := followers(decider.pass_, grant, most + 1 - len(grant.tasks)):
            start["chained"] = True
            _extend(decider, grant, start, tasks)
    decider.pass_.starts.clear()


def _extend(decider: Decider, grant: Grant, start: StartOrder, tasks: dict[Workload, list[int]]) -> None:
    start["lease_s"] = EXPIRY_S
    for workload, indexes in tasks.items():
        if workload.id == start["tasks"][-1]["workload"]:
            start["tasks"][-1] = tasks_of(workload, start["tasks"][-1]["indexes"] + indexes)
        else:
            start["tasks"].append(tasks_of(workload, indexes))
        decider.pass_.triggers.leaving_line(workload, decider.cause)
    by_id = {workload.id: indexes for workload, indexes in tasks.items()}
    decider.decide({"type": "lease.extended", "grant": grant.id, "tasks": by_id})


def _leasable(grant: Grant, first: Workload) -> bool:
    """Whether more tasks may follow this one. A task that was tried before runs alone, as it may kill its process."""
    shape = grant.shape
    if grant.stopped or shape.kind == "actor" or GPU in shape.request:
        return False
    if "group" not in shape.requirements and (shape.queue is None or shape.queue.inactive):
        return False  # Its queue was held while it waited for stopped work to exit.
    return first.restarts > 0 and not (
        first.attempt_counts and any(index in first.attempt_counts for _, index in grant.tasks)
    )


def _next_tasks(pass_: Pass, shape: Shape, first: Workload, most: int) -> dict[Workload, list[int]]:
    """The next tasks in a shape's line, up to the first that must run alone or that StrictFIFO puts another before."""
    rival = None
    if shape.queue and shape.queue.spec["strategy"] == "StrictFIFO":
        rival = next(
            (queue_position for queue_position, other in shape.queue.line.in_order() if other is not shape), None
        )
    tasks: dict[Workload, list[int]] = {}
    bytes_left = MOST_BYTES
    for turn, workload in shape.waiting.in_order():
        is_like_first = workload.client == first.client and workload.lost_after_s == first.lost_after_s
        if not (workload.restarts and is_like_first) or (rival and rival < (-shape.priority, turn)):
            break
        indexes = list(islice(workload.unstarted.in_order(), min(most, workload.startable)))
        if history := workload.attempt_counts:
            indexes = list(takewhile(lambda index: index not in history, indexes))
        program_bytes = 0 if workload is first else len(workload.program)
        indexes, size = _as_many_as_fit(workload, indexes, bytes_left - program_bytes)
        if indexes:
            tasks[workload] = indexes
            bytes_left -= program_bytes + size
            pass_.cluster.meter.work += 10 + len(indexes) // 2
            most -= len(indexes)
        if len(indexes) < workload.startable:
            break
    pass_.order_bytes += MOST_BYTES - bytes_left
    return tasks


def _as_many_as_fit(workload: Workload, indexes: list[int], most_bytes: int) -> tuple[list[int], int]:
    """The first of these tasks whose lines have no more than so many bytes, and the bytes that they have."""
    if not workload.each:
        return indexes if most_bytes >= 0 else [], 0
    sums = accumulate(line_bytes(workload, index) for index in indexes)
    fitting = list(takewhile(lambda total: total <= most_bytes, sums))
    return indexes[: len(fitting)], fitting[-1] if fitting else 0
