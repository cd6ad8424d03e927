"""What a user can do to running tasks, short of cancelling them: requeue them, or send them a signal."""

from collections.abc import Iterable

from ...events import log
from ...projections.state.workloads import Grant, TaskState, Workload
from ..passes.current import Pass
from .endings import order_stops, stop


def running_tasks(workload: Workload, only: Iterable[int] | None, *states: TaskState) -> dict[Grant, list[int]]:
    """A workload's launched tasks in these states, or those among `only`, by their grant. None is being stopped."""
    wanted, found = None if only is None else set(only), {}
    for grant in (workload.grants or {}).values():
        indexes = grant.indexes_by_workload(*states).get(workload.id, [])
        if wanted is not None:
            indexes = sorted(wanted.intersection(indexes))
        if indexes and not grant.stopped and (grant.launched or not grant.shape.on_nodes):
            found[grant] = indexes
    return found


def on_requeued(pass_: Pass, fact: log.WorkloadRequeued) -> None:
    workload, decider = pass_.cluster.workloads[fact["workload"]], pass_.log_fact(fact)
    for grant, indexes in running_tasks(workload, fact.get("indexes"), "granted", "started").items():
        if next(iter(grant.tasks)) in ((workload.id, index) for index in indexes):
            stop(decider, grant, "requeued")
        else:  # Only its node knows how far a lease has got, and the task before these must go on.
            order_stops(pass_, grant, grant.placement.node)


def on_signalled(pass_: Pass, fact: log.WorkloadSignalled) -> None:
    workload = pass_.cluster.workloads[fact["workload"]]
    pass_.log_fact(fact)
    for grant, indexes in running_tasks(workload, fact.get("indexes"), "started").items():
        pass_.cluster.meter.work += 3 + len(grant.placements)
        for node in grant.nodes():
            pass_.order(
                node,
                {
                    "order": "signal",
                    "grant": grant.id,
                    "workload": workload.id,
                    "indexes": indexes,
                    "signal": fact["signal"],
                    "all_processes": fact.get("all_processes", False),
                },
            )
