"""What a workload waits for, as the log has it. `list`, `why` and the report of past waits all ask here."""

from collections.abc import Iterator
from typing import Literal

from ...events.log import Condition, Reason
from ...events.moments import format_time
from .cluster import Cluster
from .dependencies import ALL_TASKS, SAME_INDEX, Dependency
from .workloads import Workload

# What can keep a workload waiting apart from its shape's last try, which `Shape.parking` holds.
OwnWait = Literal["hold", "dependency", "begin", "lost_bundles", "exit_of_others", "throttle"]

REASON_OF: dict[OwnWait, Reason] = {
    "hold": "held",
    "dependency": "dependency",
    "begin": "begin",
    "lost_bundles": "nodes",
    "exit_of_others": "nodes",
    "throttle": "held",
}


def wait_reason(workload: Workload) -> Reason | None:
    """The one word for why a workload waits. It is None if nothing of it waits, or if it is yet to be tried."""
    if workload.turn:
        return workload.shape.parking and workload.shape.parking.reason
    return next(map(REASON_OF.__getitem__, own_waits(workload)), None)


def own_waits(workload: Workload) -> Iterator[OwnWait]:
    """All that keeps a workload out of its shape's line, or keeps it from running though it was admitted."""
    if workload.on_hold and (workload.waiting_tasks or workload.blocked):
        yield "hold"
    if workload.blockers or workload.after_futures or (workload.blocked and not workload.waiting_tasks):
        yield "dependency"
    if workload.begin_at is not None:
        yield "begin"
    if workload.waiting_tasks:
        if workload.is_throttled:
            yield "throttle"
    elif grants := [grant for grant in (workload.grants or {}).values() if not grant.stopped]:
        if any(None in grant.placements for grant in grants):
            yield "lost_bundles"
        elif any(grant.awaiting_exit for grant in grants):
            yield "exit_of_others"


_AWAITED: dict[Condition, str] = {
    "succeeded": "{}",
    "ended": "the end of {}",
    "failed": "a failure of {}",
    "started": "the start of {}",
}


def unmet_dependencies(workload: Workload, index: int | None = None) -> Iterator[Dependency]:
    """What a workload, or one task of it, still waits for."""
    unmet = workload.unmet or {}
    for key in unmet if index is None else (ALL_TASKS, SAME_INDEX, index):
        for dependency, tasks in unmet.get(key, {}).items():
            if index is None or tasks is None or tasks.holds(index):
                yield dependency


def awaited_label(cluster: Cluster, dependency: Dependency, index: int | None = None) -> str:
    """What to call the job or the tasks that a dependency is on, for one task of the waiter or for all."""
    awaited = cluster.workloads.get(dependency.awaited) or cluster.ended.get(dependency.awaited)
    label = (awaited and awaited.name) or f"job {dependency.awaited}"
    if dependency.awaited_task == SAME_INDEX:
        return f"the same index of {label}" if index is None else f"{label}[{index}]"
    return label if dependency.awaited_task == ALL_TASKS else f"{label}[{dependency.awaited_task}]"


def awaited_texts(cluster: Cluster, workload: Workload, index: int | None = None) -> Iterator[str]:
    """Each thing that it or one task of it waits for, such as "the end of train", to follow "It runs after"."""
    if workload.after_futures:
        yield workload.after_futures
    for dependency in unmet_dependencies(workload, index):
        yield _AWAITED[dependency.until].format(awaited_label(cluster, dependency, index))


def begin_text(workload: Workload) -> str:
    return f"It doesn't start before {format_time(workload.begin_at or 0)}."


def silence_of(workload: Workload) -> str | None:
    """If a node of a workload is unreachable, a sentence on which, and until when it is waited for."""
    awaited = ((grant.awaited_until, grant) for grant in (workload.grants or {}).values())
    for until, _, grant in sorted((until, grant.id, grant) for until, grant in awaited if until is not None):
        for node in grant.silent_nodes():
            return (
                f"Its node {node.name} is unreachable. It counts as lost unless that is back by {format_time(until)}."
            )
    return None
