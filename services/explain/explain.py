"""Why a workload waits: the reason that the scheduler logged, and all that would have to change for it to start."""

from typing import NotRequired, TypedDict, assert_never

from ...events import log
from ...events.ids import WorkloadId
from ...events.values.amounts import format_amounts
from ...projections.state.cluster import Cluster
from ...projections.state.waits import silence_of, wait_reason
from ...projections.state.workloads import Shape, Workload
from ..placement.place import node_request_of
from .findings import Obstacle
from .nesting import loans_awaited, loans_in_use
from .obstacles import obstacles, queue_trouble
from .outages import outage, outage_in_group
from .shortages import impossibility
from .user_limits import user_limit_text
from .whose_turn import Turn, whose_turn

_STOPS: dict[log.StopReason, str] = {
    "preempted": "It was preempted",
    "drained": "It was stopped as its node or queue is drained",
    "cancelled": "It was cancelled",
    "failed": "It was stopped as part of it failed",
    "lost": "It was stopped as one of its nodes was lost",
    "returned": "It was stopped as its group gave up its bundle",
    "finished": "Its script has ended",
    "requeued": "It was requeued",
    "lender_stopped": "It was stopped with the job that had lent it CPUs",
}


class Explanation(TypedDict):
    reason: log.Reason | None  # As the log has it. The first obstacle has this reason too.
    text: str
    obstacles: list[Obstacle]
    turn: NotRequired[Turn]
    loans: NotRequired[str]  # For a nested call, why its caller's CPUs don't let it start.


def explain(cluster: Cluster, workload_id: WorkloadId) -> Explanation:
    workload = cluster.workloads.get(workload_id)
    if workload is None:
        ended = cluster.ended.get(workload_id)
        text = f"It has ended: {ended.outcome}." if ended else "It is not in the cluster."
        return {"reason": None, "text": text, "obstacles": []}
    if (reason := wait_reason(workload)) is None:
        return {"reason": None, "text": _progress(cluster, workload), "obstacles": []}
    found = sorted(obstacles(cluster, workload), key=lambda obstacle: obstacle["reason"] != reason)
    if not found or found[0]["reason"] != reason:
        # What stopped its last try has gone since, or it could preempt its way past that once the rest is gone.
        text = f"At its last try: {summary(cluster, workload.shape)}"
        found.insert(0, {"reason": reason, "text": text, "wakes": "its next try", "from_last_try": True})
    text = " ".join(filter(None, [silence_of(workload), *(each["text"] for each in found)]))
    explanation: Explanation = {"reason": reason, "text": text, "obstacles": found}
    if workload.turn and reason != "held" and (loans := loans_awaited(cluster, workload.shape)):
        explanation["text"], explanation["loans"] = f"{text} {loans}", loans
    if turn := whose_turn(cluster, workload):
        explanation["turn"] = turn
        if turn["workload"] != workload_id:
            explanation["text"] += f" {turn['text']}"
    return explanation


def _progress(cluster: Cluster, workload: Workload) -> str:
    """What a workload that waits for nothing is doing."""
    grants = (workload.grants or {}).values()
    if not grants:
        return "It is yet to be tried."
    if silence := silence_of(workload):
        return silence
    if all(stops := [grant.stopped for grant in grants]) and stops[0]:
        return f"{_STOPS[stops[0]]}, and is exiting."
    if workload.shape.two_phase and any(grant.bundles_in("placed") for grant in grants):
        return "It is admitted, and its nodes are preparing."
    return f"It is running.{loans_in_use(cluster, workload)}"


def summary(cluster: Cluster, shape: Shape) -> str:
    """One line on why a shape is parked. It is stored, so it has no figure that other jobs' starts and ends change."""
    parking, asked = shape.parking, format_amounts(shape.request)
    if parking is None:
        return ""
    if parking.never and (text := impossibility(cluster, shape)):
        return text
    match parking.reason:
        case "quota" if parking.per_user and shape.queue and (resources := shape.queue.over_user_limit(shape)):
            return user_limit_text(shape.queue, shape, resources)
        case "quota" if parking.per_user:
            return f"Held back for an older job of its user, by the per_user limit of {shape.requirements['queue']}."
        case "quota":
            return f"Needs {asked}, and {shape.requirements['queue']} has too little quota free."
        case "nodes":
            due = outage(cluster, shape, node_request_of(cluster, shape, {})) if shape.on_nodes else None
            return f"Needs {asked}, and no node that it may use has room.{f' {due}' if due else ''}"
        case "order":
            return "Held back for work that goes first."
        case "group":
            group = cluster.workloads[shape.requirements["group"]]
            return outage_in_group(cluster, shape) or f"Waits for room in {group.label}."
        case "held" | "dependency" | "begin":
            return queue_trouble(cluster, shape) or ""
        case _:
            assert_never(parking.reason)
