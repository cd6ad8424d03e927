"""What follows at once from each fact. Admissions come later, in the cycle."""

from collections.abc import Callable
from typing import TypeVar, assert_never

from ...events import log
from ..passes.current import Pass
from . import nodes, quotas, silence, welcome
from .attempts import on_task_finished, wake_after_release
from .deadlines import on_deadline_reached
from .dependencies import stranded_from_the_start
from .endings import end_stranded, end_tasks, end_workload, end_workloads, note_end_of_wait, stop, wait_again
from .groups import give_up_bundles
from .launch import commit
from .maintenance import on_windows_changed
from .running import on_requeued, on_signalled
from .time_limits import on_grant_renewed, on_limit_changed

Report = TypeVar("Report", log.TaskFinished, log.LeaseReturned)


def record_fact(pass_: Pass, fact: log.Fact) -> None:
    """Log a fact that is known to be valid, and react to it."""
    match fact["type"]:
        case "task.started" | "event.rejected" | "node.gpus_occupied" | "user.identified" | "token.revoked":
            pass_.log_fact(fact)
        case "actor.awaited":
            _on_actor_awaited(pass_, fact)
        case "task.finished":
            _with_loans_ended(pass_, fact, on_task_finished)
        case "workload.submitted":
            _on_submitted(pass_, fact)
        case "workload.updated":
            _on_updated(pass_, fact)
        case "workload.cancelled":
            _on_cancelled(pass_, fact)
        case "workload.requeued":
            on_requeued(pass_, fact)
        case "workload.signalled":
            on_signalled(pass_, fact)
        case "grant.renewed":
            on_grant_renewed(pass_, fact)
        case "client.left":
            _on_client_left(pass_, fact)
        case "lease.returned":
            _with_loans_ended(pass_, fact, _on_lease_returned)
        case "bundle.prepared":
            _on_prepared(pass_, fact)
        case "bundle.refused":
            _on_refused(pass_, fact)
        case "deadline.reached":
            on_deadline_reached(pass_, fact)
        case "quotas.applied" | "quotas.deleted":
            quotas.on_quotas_changed(pass_, fact)
        case "term.started":
            silence.on_term_started(pass_, fact)
        case "node.unreachable":
            silence.on_node_unreachable(pass_, fact)
        case "node.reachable":
            welcome.on_node_reachable(pass_, fact)
        case "node.joined":
            welcome.on_node_joined(pass_, fact)
        case "node.capacity_changed" | "node.uncordoned" | "node.accounts_missing":
            nodes.on_node_changed(pass_, fact)
        case "node.cordoned":
            nodes.on_node_cordoned(pass_, fact)
        case "node.maintenance_planned" | "node.maintenance_cancelled":
            on_windows_changed(pass_, fact)
        case "node.gpus_failed":
            nodes.on_gpus_failed(pass_, fact)
        case "node.lost":
            nodes.on_node_lost(pass_, fact)
        case _:
            assert_never(fact)


def _on_submitted(pass_: Pass, fact: log.WorkloadSubmitted) -> None:
    cluster, decider = pass_.cluster, pass_.log_fact(fact)
    workload = cluster.workloads[fact["workload"]]
    cluster.meter.work += 10 + len(fact["bundles"])
    pass_.triggers.expire_shields(workload.shape.queue, decider.cause)
    if workload.unmet:
        end_stranded(decider, stranded_from_the_start(cluster, workload))
    if workload.turn and workload.shape.waiting.first() is workload:  # Behind another of its shape, it needs no try.
        decider.wake(workload.shape)


def _on_updated(pass_: Pass, fact: log.WorkloadUpdated) -> None:
    workload = pass_.cluster.workloads[fact["workload"]]
    pass_.triggers.leaving_line(workload, pass_.next_seq)
    decider = pass_.log_fact(fact)
    decider.wake(workload.shape)
    for grant in (workload.grants or {}).values():
        pass_.cluster.meter.work += 4 + len(grant.placements) // 8
        if grant.queue:
            pass_.triggers.admitted.setdefault(grant.queue, decider.cause)  # At its new priority, it may be a victim.
            pass_.triggers.may_free_user(grant.queue, grant.shape.user, decider.cause)
    if "time_s" in fact:
        on_limit_changed(decider, workload)
    if workload.after_futures and fact.get("futures") == "failed":
        reason = f"It was to run after {workload.after_futures}, which didn't succeed."
        end_workload(decider, workload, "failed", None, reason)


def _on_cancelled(pass_: Pass, fact: log.WorkloadCancelled) -> None:
    workload, decider = pass_.cluster.workloads[fact["workload"]], pass_.log_fact(fact)
    pass_.triggers.expire_shields(workload.shape.queue, decider.cause)
    reason = f"It was cancelled by {fact['user']}." if "user" in fact else "It was cancelled."
    if "indexes" in fact:
        end_tasks(decider, workload, fact["indexes"], "cancelled", None, reason)
    else:
        end_workload(decider, workload, "cancelled", None, reason)


def _on_actor_awaited(pass_: Pass, fact: log.ActorAwaited) -> None:
    """A new wait needn't wake anything, as loans are tried in every pass."""
    earlier = (pass_.cluster.workloads[fact["workload"]].awaited_by or {}).get(fact["client"])
    decider = pass_.log_fact(fact)
    if earlier:
        note_end_of_wait(decider, pass_.cluster.grants[earlier])


def _on_client_left(pass_: Pass, fact: log.ClientLeft) -> None:
    end_workloads(pass_.log_fact(fact), pass_.cluster.clients.get(fact["client"], ()), "cancelled", "Its client left.")


def _with_loans_ended(pass_: Pass, fact: Report, record: Callable[[Pass, Report], None]) -> None:
    """Record a fact that may end a grant. If that has outlived its own lender, its borrowers are stopped with it.

    Otherwise calls that each leave another behind would keep CPUs for ever, whatever their time limits.
    """
    grant = pass_.cluster.grants[fact["grant"]]
    loans = grant.lent_cpus
    record(pass_, fact)
    if loans and grant.outlived_lender and "time_s" in grant.shape.requirements and not grant.tasks:
        for borrower, loan in sorted(loans.items()):
            if any(loan) and borrower in pass_.cluster.grants:
                stop(pass_.because_of(pass_.last_fact), pass_.cluster.grants[borrower], "lender_stopped")


def _on_lease_returned(pass_: Pass, fact: log.LeaseReturned) -> None:
    grant, workload = pass_.cluster.grants[fact["grant"]], pass_.cluster.workloads.get(fact["workload"])
    decider = pass_.log_fact(fact)
    wake_after_release(decider, grant, workload)
    if workload:
        wait_again(decider, workload, fact["indexes"])


def _on_prepared(pass_: Pass, fact: log.BundlesPrepared) -> None:
    grant, decider = pass_.cluster.grants[fact["grant"]], pass_.log_fact(fact)
    # Nodes tend to answer in order, so a bundle that is still awaited is found soonest from the end.
    if not any(placement and placement.phase == "placed" for placement in reversed(grant.placements)):
        commit(decider, grant)


def _on_refused(pass_: Pass, fact: log.BundlesRefused) -> None:
    reason = f"Node {fact['node']} refused a bundle: {fact.get('reason', 'it gave no reason').rstrip('.')}."
    give_up_bundles(pass_.log_fact(fact), pass_.cluster.grants[fact["grant"]], [], reason)
