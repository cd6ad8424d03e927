"""The fold: `apply` is the only way in which the state changes. It records what an event says, and never decides."""

from collections.abc import Iterable
from typing import assert_never

from ...events.log import Event
from ..state.cluster import Cluster, Rejections
from . import deadlines, grants, ledgers, maintenance, nesting, nodes, quotas, updates, workloads


def apply(cluster: Cluster, event: Event) -> None:
    """Change the state as one event says. Cases are tried in order, so the most frequent come first."""
    cluster.seq = event["seq"]
    cluster.now = event["time"]
    cluster.paused = None  # A pause is the last event of its pass, so any event after it resumes.
    if cluster.unblocked:
        cluster.unblocked = []
    match event["type"]:
        case "workload.submitted":
            workloads.workload_submitted(cluster, event)
            return  # Its idempotency key is spent only when the workload ends.
        case "task.started":
            grants.task_started(cluster, event)
        case "task.finished":
            grants.task_finished(cluster, event)
        case "workload.ended":
            workloads.workload_ended(cluster, event)
            return  # Its key is that of the submission, and has just been spent with the workload's id.
        case "workload.admitted":
            grants.workload_admitted(cluster, event)
        case "cohort.requeued":
            workloads.cohort_requeued(cluster, event)
        case "workload.parked":
            workloads.workload_parked(cluster, event)
        case "lease.extended":
            grants.lease_extended(cluster, event)
        case "lease.returned":
            grants.lease_returned(cluster, event)
        case "bundle.prepared":
            grants.bundles_prepared(cluster, event)
        case "bundle.committed":
            grants.bundles_committed(cluster, event)
        case "bundle.returned":
            grants.bundles_returned(cluster, event)
        case "grant.ended":
            grants.grant_ended(cluster, event)
        case "workload.cancelled" | "client.left" | "bundle.refused" | "token.revoked":
            pass  # These change nothing themselves. The decisions that follow from them do.
        case "workload.signalled":
            pass  # Nor does this.
        case "workload.requeued":
            updates.workload_requeued(cluster, event)
        case "bundle.placed":
            grants.bundles_placed(cluster, event)
        case "grant.stopped" | "workload.preempted":
            grants.grant_stopped(cluster, event)
        case "grant.cleared":
            grants.grant_cleared(cluster, event)
        case "task.requeued":
            workloads.task_requeued(cluster, event)
        case "task.ended":
            workloads.task_ended(cluster, event)
        case "workload.updated":
            updates.workload_updated(cluster, event)
        case "grant.renewed":
            updates.grant_renewed(cluster, event)
        case "actor.awaited":
            nesting.actor_awaited(cluster, event)
        case "deadline.reached":
            deadlines.deadline_reached(cluster, event)
            if cluster.nodes.calendar.starts and not cluster.nodes.calendar.deadlines:
                maintenance.review_last_start(cluster)
        case "pass.paused":
            workloads.pass_paused(cluster, event)
        case "node.joined":
            nodes.node_joined(cluster, event)
        case "node.capacity_changed":
            nodes.capacity_changed(cluster, event)
        case "node.accounts_missing":
            nodes.accounts_missing(cluster, event)
        case "node.gpus_occupied":
            nodes.gpus_occupied(cluster, event)
        case "node.gpus_failed":
            nodes.gpus_failed(cluster, event)
        case "node.cordoned":
            nodes.node_cordoned(cluster, event)
        case "node.uncordoned":
            nodes.node_uncordoned(cluster, event)
        case "node.maintenance_planned":
            maintenance.maintenance_planned(cluster, event)
        case "node.maintenance_cancelled":
            maintenance.maintenance_cancelled(cluster, event)
        case "node.maintenance_began":
            maintenance.maintenance_began(cluster, event)
        case "node.maintenance_ended":
            maintenance.maintenance_ended(cluster, event)
        case "node.unreachable":
            nodes.node_unreachable(cluster, event)
        case "node.reachable":
            nodes.node_reachable(cluster, event)
        case "grant.awaited":
            grants.grant_awaited(cluster, event)
        case "grant.reinstated":
            grants.grant_reinstated(cluster, event)
        case "node.lost":
            nodes.node_lost(cluster, event)
        case "quotas.applied":
            quotas.quotas_applied(cluster, event)
        case "quotas.deleted":
            quotas.quotas_deleted(cluster, event)
        case "term.started":
            ledgers.set_rules(cluster, event["rules"])
            cluster.node_timeout_s = event.get("node_timeout_s", cluster.node_timeout_s)
            cluster.shared |= event.get("shared", False)
        case "event.rejected":
            if cluster.shared and "sender" in event:
                since, count = cluster.recent_rejections(event["sender"], cluster.now)
                cluster.rejections[event["sender"]] = Rejections(since, count + 1)
        case "user.identified":
            cluster.users[event["name"]] = event["groups"]
        case _:
            assert_never(event)
    if "key" in event:
        cluster.spend_key(event["key"], event.get("sender"))


def fold(events: Iterable[Event], cluster: Cluster | None = None) -> Cluster:
    """Apply events to a state, or to an empty one, and return it."""
    cluster = cluster or Cluster()
    for event in events:
        apply(cluster, event)
    return cluster
