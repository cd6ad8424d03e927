"""What some events would do, with nothing logged."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..events import log
from ..events.ids import WorkloadId
from ..events.orders import Receipt
from ..projections.state.cluster import Cluster
from .cycle.cycle import schedule
from .explain.explain import Explanation, explain
from .intake.receive import receive
from .lifecycle.reactions import record_fact
from .passes.current import Pass


@dataclass
class DryRun:
    receipts: list[Receipt]
    labels: dict[WorkloadId, str] = field(default_factory=dict)  # What to call each workload below.
    admitted: list[log.WorkloadAdmitted] = field(default_factory=list)
    stopped: list[log.GrantStopped | log.WorkloadPreempted] = field(default_factory=list)  # Preempted, or drained.
    failed: list[log.WorkloadEnded] = field(default_factory=list)
    waiting: dict[WorkloadId, Explanation] = field(default_factory=dict)  # Of the submitted, those that wouldn't start.


def dry_run(cluster: Cluster, events: Iterable[object], now: float = 0) -> DryRun:
    """Decide on the events as the scheduler would. This spends the state: throw it away afterwards."""
    labels = {workload_id: workload.label for workload_id, workload in cluster.workloads.items()}
    pass_ = Pass(cluster, max(now, cluster.now))
    outcome = DryRun(receive(pass_, events), labels)
    schedule(pass_)
    logged = pass_.events
    while cluster.paused:
        pass_ = Pass(cluster, pass_.now)
        record_fact(pass_, {"type": "deadline.reached"})
        schedule(pass_)
        logged += pass_.events
    for event in logged:
        if event["type"] == "workload.submitted":
            labels[event["workload"]] = event.get("name", "the job")
            if (workload := cluster.workloads.get(event["workload"])) and not workload.granted:
                outcome.waiting[workload.id] = explain(cluster, workload.id)
        elif event["type"] == "workload.admitted":
            outcome.admitted.append(event)
        elif event["type"] == "workload.preempted" or event["type"] == "grant.stopped":
            outcome.stopped.append(event)
        elif event["type"] == "workload.ended" and event["outcome"] == "failed":
            outcome.failed.append(event)
    return outcome
