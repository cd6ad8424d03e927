"""What some events would do, with nothing logged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..events import log
from ..events.ids import WorkloadId
from ..events.orders import Receipt
from ..projections.state.cluster import Cluster
from .explain.explain import Explanation, explain
from .intake.receive import Message
from .scheduler import run_pass


@dataclass
class DryRun:
    receipts: list[Receipt]
    labels: dict[WorkloadId, str] = field(default_factory=dict)  # What to call each workload below.
    admitted: list[log.WorkloadAdmitted] = field(default_factory=list)
    stopped: list[log.GrantStopped | log.WorkloadPreempted] = field(default_factory=list)
    failed: list[log.WorkloadEnded] = field(default_factory=list)
    waiting: dict[WorkloadId, Explanation] = field(default_factory=dict)  # Those submitted that wouldn't start.


def dry_run(cluster: Cluster, events: Sequence[object], now: float = 0) -> DryRun:
    """Decide on the events as the scheduler would. This changes `cluster`, so throw it away afterwards."""
    labels = {workload_id: workload.label for workload_id, workload in cluster.workloads.items()}
    outputs = run_pass(cluster, now, [Message("", events)])
    outcome, logged = DryRun(outputs.receipts[0], labels), outputs.events
    while cluster.paused:  # No deadline is played, as what it did would be taken for an effect of the events.
        logged += run_pass(cluster, now, heard_until=0).events
    for event in logged:
        match event["type"]:
            case "workload.submitted":
                labels[event["workload"]] = event.get("name", "the job")
                if (workload := cluster.workloads.get(event["workload"])) and not workload.granted:
                    outcome.waiting[workload.id] = explain(cluster, workload.id)
            case "workload.admitted":
                outcome.admitted.append(event)
            case "workload.preempted" | "grant.stopped":
                outcome.stopped.append(event)
            case "workload.ended" if event["outcome"] == "failed":
                outcome.failed.append(event)
    return outcome
