"""`apply`: the one way in which the state changes. It never decides."""

from collections.abc import Callable, Iterable
from typing import Any

from ...events import log
from ..state.cluster import Cluster, Pause
from . import grants as fold_grants
from . import nodes as fold_nodes
from . import quotas as fold_quotas
from . import workloads as fold_workloads


def _term_started(cluster: Cluster, event: log.TermStarted) -> None:
    cluster.rules = event["rules"]


def _pass_paused(cluster: Cluster, event: log.PassPaused) -> None:
    cluster.paused = Pause(event["seq"], tuple(event["workloads"]), tuple(event["queues"]), tuple(event["nodes"]))


def _only_recorded(cluster: Cluster, event: log.Event) -> None:
    """The decisions that follow it make the changes."""


FOLDS: dict[str, Callable[[Cluster, Any], None]] = {
    "term.started": _term_started,
    "deadline.reached": fold_grants.deadline_reached,
    "pass.paused": _pass_paused,
    "event.rejected": _only_recorded,
    "client.left": _only_recorded,
    "quotas.applied": fold_quotas.quotas_applied,
    "quotas.deleted": fold_quotas.quotas_deleted,
    "node.joined": fold_nodes.node_joined,
    "node.capacity_changed": fold_nodes.capacity_changed,
    "node.gpus_occupied": fold_nodes.gpus_occupied,
    "node.cordoned": fold_nodes.node_cordoned,
    "node.uncordoned": fold_nodes.node_uncordoned,
    "node.lost": fold_nodes.node_lost,
    "workload.submitted": fold_workloads.workload_submitted,
    "workload.updated": fold_workloads.workload_updated,
    "workload.cancelled": _only_recorded,
    "workload.parked": fold_workloads.workload_parked,
    "cohort.requeued": fold_workloads.cohort_requeued,
    "workload.admitted": fold_grants.workload_admitted,
    "workload.preempted": fold_grants.grant_stopped,
    "workload.ended": fold_workloads.workload_ended,
    "grant.cleared": fold_grants.grant_cleared,
    "grant.stopped": fold_grants.grant_stopped,
    "grant.ended": fold_grants.grant_ended,
    "lease.extended": fold_grants.lease_extended,
    "lease.returned": fold_grants.lease_returned,
    "bundle.prepared": fold_grants.bundles_prepared,
    "bundle.refused": _only_recorded,
    "bundle.committed": fold_grants.bundles_committed,
    "bundle.returned": fold_grants.bundles_returned,
    "bundle.placed": fold_grants.bundles_placed,
    "task.started": fold_grants.task_started,
    "task.finished": fold_grants.task_finished,
    "task.requeued": fold_workloads.task_requeued,
    "task.ended": fold_workloads.task_ended,
}


def apply(cluster: Cluster, event: log.Event) -> None:
    cluster.seq = event["seq"]
    cluster.now = event["time"]
    cluster.paused = None  # A pause is the last event of its pass.
    FOLDS[event["type"]](cluster, event)
    if "key" in event and event["type"] != "workload.submitted":
        cluster.spend_key(event["key"])


def fold(events: Iterable[log.Event], cluster: Cluster | None = None) -> Cluster:
    cluster = cluster or Cluster()
    for event in events:
        apply(cluster, event)
    return cluster
