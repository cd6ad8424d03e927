"""What some events would do, with nothing logged."""

from collections.abc import Sequence
from typing import TypedDict

from ..events import log
from ..events.ids import WorkloadId
from ..events.orders import Receipt
from ..projections.state.cluster import Cluster
from .explain.explain import Explanation, explain
from .explain.findings import label_of
from .forecast.estimates import StartEstimate, estimate_for
from .forecast.playing import forecast
from .intake.receive import Message
from .scheduler import run_pass


class WouldWait(Explanation, StartEstimate):
    """Why a job would wait, and until when."""


class DryRun(TypedDict):
    time: float
    receipts: list[Receipt]
    labels: dict[WorkloadId, str]  # What to call each workload below.
    admitted: list[log.WorkloadAdmitted]
    stopped: list[log.GrantStopped | log.WorkloadPreempted]
    failed: list[log.WorkloadEnded]  # Also those submitted that would be cancelled at once, as they aren't needed.
    waiting: dict[WorkloadId, WouldWait]  # Those submitted that wouldn't start, if their waits were asked for.


def dry_run(
    cluster: Cluster, events: Sequence[object], now: float = 0, with_waits: bool = False, account: str | None = None
) -> DryRun:
    """Decide on the events as the scheduler would if `account` sent them.

    This changes `cluster`, so throw it away afterwards.
    """
    outputs = run_pass(cluster, now, [Message("", events, account=account)])
    logged, receipts = outputs.events, outputs.receipts[0]
    while cluster.paused:  # No deadline is played, as what it did would be taken for an effect of the events.
        logged += run_pass(cluster, now, heard_until=0).events
    outcome = DryRun(time=cluster.now, receipts=receipts, labels={}, admitted=[], stopped=[], failed=[], waiting={})
    submitted = []
    for event in logged:
        match event["type"]:
            case "workload.submitted":
                submitted.append(event["workload"])
                outcome["labels"][event["workload"]] = event.get("name", "the job")
            case "workload.admitted":
                outcome["admitted"].append(event)
            case "workload.preempted" | "grant.stopped":
                outcome["stopped"].append(event)
            case "workload.ended" if event["outcome"] == "failed" or event["workload"] in submitted:
                outcome["failed"].append(event)
        if workload_id := log.workload_of(event):
            outcome["labels"].setdefault(workload_id, label_of(cluster, workload_id))
    if with_waits:
        outcome["waiting"] = _waits(cluster, submitted)
    return outcome


def _waits(cluster: Cluster, submitted: list[WorkloadId]) -> dict[WorkloadId, WouldWait]:
    unadmitted = (each for each in filter(None, map(cluster.workloads.get, submitted)) if not each.granted)
    explanations = {each.id: explain(cluster, each.id) for each in unadmitted}
    ahead = forecast(cluster, cluster.now, explanations)
    return {job: {**explanation, **estimate_for(ahead, job)} for job, explanation in explanations.items()}
