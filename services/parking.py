"""Putting a shape to rest: parked with its reason, or failed."""

from ..events import log
from ..projections.workloads import Parking, Shape
from .endings import end_tasks, end_workload
from .passes import Pass


def park(step: Pass, shape: Shape, parking: Parking) -> None:
    if shape not in step.agenda.unsorted:  # Or else it was woken again since this try.
        step.agenda.awake.pop(shape, None)
    if parking == shape.parking:
        return
    event: log.WorkloadParked = {
        "type": "workload.parked",
        "workload": shape.waiting.first().id,
        "reason": parking.reason,
        "wakes": list(parking.wakes),
    }
    if parking.never:
        event["never"] = True
    if parking.reserves:
        event["reserves"] = True
    step.record(event)


def fail_waiting(step: Pass, shape: Shape, reason: str) -> None:
    """Tasks that already run go on."""
    while shape.waiting:
        workload = shape.waiting.first()
        if workload.granted:
            end_tasks(step, workload, list(workload.todo.in_order()), "failed", None, reason)
        else:
            end_workload(step, workload, "failed", None, reason)
