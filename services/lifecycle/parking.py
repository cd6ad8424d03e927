"""Putting a shape to rest: parked with its reason, or failed."""

from ...events import log
from ...projections.state.parked import Parking
from ...projections.state.workloads import Shape
from ..passes.current import Pass
from .endings import end_tasks, end_workload


def park(pass_: Pass, shape: Shape, parking: Parking) -> None:
    if shape not in pass_.agenda.unsorted:  # Or else it was woken again since this try.
        pass_.agenda.awake.pop(shape, None)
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
    pass_.record(event)


def fail_waiting(pass_: Pass, shape: Shape, reason: str) -> None:
    """Tasks that already run go on."""
    while shape.waiting:
        workload = shape.waiting.first()
        if workload.granted:
            end_tasks(pass_, workload, list(workload.unstarted.in_order()), "failed", None, reason)
        else:
            end_workload(pass_, workload, "failed", None, reason)
