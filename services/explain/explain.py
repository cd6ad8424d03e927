"""Why a workload waits."""

from typing import TypedDict

from ...events import log
from ...events.ids import WorkloadId
from ...events.values.amounts import format_amounts
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Shape
from .findings import Obstacle
from .obstacles import obstacles, queue_trouble
from .shortages import impossibility


class Explanation(TypedDict):
    reason: log.Reason | None  # That of the first obstacle.
    text: str
    obstacles: list[Obstacle]


def explain(cluster: Cluster, workload_id: WorkloadId) -> Explanation:
    workload = cluster.workloads.get(workload_id)
    if workload is None:
        ended = cluster.ended.get(workload_id)
        text = f"It has ended: {ended.outcome}." if ended else "It is not in the cluster."
        return {"reason": None, "text": text, "obstacles": []}
    found = obstacles(cluster, workload)
    if not found:
        stops = [grant.stopped for grant in (workload.grants or {}).values()]
        text = f"It was stopped ({stops[0]}), and is exiting." if stops and all(stops) else "It is running."
        return {"reason": None, "text": text, "obstacles": []}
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
            return f"Needs {asked}, and {shape.requirements['queue']} has too little quota free."
        case "nodes":
            return f"Needs {asked}, and no node that it may use has room."
        case "order":
            return "Held back for work that goes first."
        case "group":
            return f"Waits for room in {cluster.workloads[shape.requirements['group']].label}."
        case "held" | "dependency":
            return queue_trouble(cluster, shape) or ""
