"""Why a workload waits, and what some events would do."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from ..events import log
from ..events.amounts import format_amounts
from ..events.orders import Receipt
from ..projections.cluster import Cluster
from ..projections.workloads import Shape
from .obstacle import Obstacle
from .obstacles import obstacles, queue_trouble
from .shortages import impossibility


class Explanation(TypedDict):
    reason: log.Reason | None  # That of the first obstacle.
    text: str
    obstacles: list[Obstacle]


def explain(cluster: Cluster, identity: str) -> Explanation:
    workload = cluster.workloads.get(identity)
    if workload is None:
        ended = cluster.ended.get(identity)
        text = f"It has ended: {ended.outcome}." if ended else "It is not in the cluster."
        return {"reason": None, "text": text, "obstacles": []}
    found = obstacles(cluster, workload)
    if not found:
        return {"reason": None, "text": "It is running.", "obstacles": []}
    if parking := workload.shape.parking if workload.turn else None:
        found.sort(key=lambda obstacle: obstacle["reason"] != parking.reason)
    return {"reason": found[0]["reason"], "text": " ".join(each["text"] for each in found), "obstacles": found}


def summary(cluster: Cluster, shape: Shape) -> str:
    """One line on why a parked shape waits. It holds no figure that another job's start or end would change."""
    parking, asked = shape.parking, format_amounts(shape.request)
    if parking is None:
        return ""
    if parking.never and (text := impossibility(cluster, shape)):
        return text
    match parking.reason:
        case "quota":
            return f"Needs {asked}, and {shape.needs['queue']} has too little quota free."
        case "nodes":
            return f"Needs {asked}, and no node that it may use has room."
        case "order":
            return "Held back for work that goes first."
        case "group":
            return f"Waits for room in {cluster.workloads[shape.needs['group']].label}."
        case "held" | "dependency":
            return queue_trouble(cluster, shape) or ""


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
    from .cycle import settle
    from .intake import receive
    from .passes import Pass
    from .reactions import accept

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
