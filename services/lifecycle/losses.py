"""Giving up what a grant has on a node that is dead, was silent for too long, or has a new worker."""

from ...events import log
from ...events.ids import TaskId
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Decider
from .attempts import finish, finished_unseen, wake_after_release
from .endings import abandon, requeue_tasks
from .groups import give_up_bundles


def grants_on(cluster: Cluster, node: Node) -> list[Grant]:
    """The grants on a node, oldest first. Groups come last, so that the work in them is dealt with before them."""
    grants = (cluster.grants[number] for number in node.grants)
    return sorted(grants, key=lambda grant: (grant.shape.kind == "group", grant.id))


def lose(decider: Decider, grant: Grant, node: Node, reason: str) -> None:
    """Give up a grant's bundles or processes on a node, unless the grant has ended meanwhile."""
    if grant.id not in decider.cluster.grants:
        return
    if grant.shape.kind == "group":
        give_up_bundles(decider, grant, grant.bundles_on(node), reason)
    elif grant.launched:
        _lose_processes(decider, grant, node, reason)
    else:
        abandon(decider, grant, reason)


def lost_attempt(grant: Grant, task: TaskId, node: Node, rank: int | None, reason: str) -> log.TaskFinished:
    """The event that ends an attempt, or one rank of it, whose process is gone or out of reach."""
    workload_id, index = task
    event = finished_unseen(grant, workload_id, [index])
    event |= {"node": node.name, "ending": grant.ending_if_lost, "reason": reason}
    if rank is not None:
        event["rank"] = rank
    return event


def _lose_processes(decider: Decider, grant: Grant, node: Node, reason: str) -> None:
    """End the attempts that a grant runs on a node.

    Of a lease, only the first task spends a restart. The others may have begun too, so they count an attempt.
    """
    first, *leased = grant.tasks
    for rank in grant.ranks_on(node):
        finish(decider, lost_attempt(grant, first, node, rank, reason))
    if leased and grant.id in decider.cluster.grants:
        unfinished = grant.indexes_by_workload("granted", "started")
        decider.decide({"type": "grant.ended", "grant": grant.id, "workload": grant.workload})
        for leased_id in dict.fromkeys(leased_id for leased_id, _ in leased):
            wake_after_release(decider, grant, decider.cluster.workloads.get(leased_id))
        for workload_id, indexes in unfinished.items():
            requeue_tasks(decider, decider.cluster.workloads[workload_id], indexes, reason, attempted=True)
