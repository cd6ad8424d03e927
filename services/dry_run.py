"""What some events would do, with nothing logged."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..events import log
from ..events.orders import Receipt
from ..projections.cluster import Cluster
from .cycle import settle
from .explain import Explanation, explain
from .intake import receive
from .passes import Pass
from .reactions import accept


@dataclass
class DryRun:
    receipts: list[Receipt]
    labels: dict[str, str] = field(default_factory=dict)  # What to call each workload below.
    admitted: list[log.WorkloadAdmitted] = field(default_factory=list)
    stopped: list[log.GrantStopped] = field(default_factory=list)  # Preempted, or drained.
    failed: list[log.WorkloadEnded] = field(default_factory=list)
    waiting: dict[str, Explanation] = field(default_factory=dict)  # Of the submitted, those that wouldn't start.


def dry_run(cluster: Cluster, events: Iterable[object], now: float = 0) -> DryRun:
    """Decide on the events as the scheduler would. This spends the state: throw it away afterwards."""
    labels = {identity: workload.label for identity, workload in cluster.workloads.items()}
    step = Pass(cluster, max(now, cluster.now))
    outcome = DryRun(receive(step, events), labels)
    settle(step)
    logged = step.events
    while cluster.paused:
        step = Pass(cluster, step.now)
        accept(step, {"type": "deadline.reached"})
        settle(step)
        logged += step.events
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
