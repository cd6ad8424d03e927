"""What becomes of a shape that can't start: it is parked with its reason, or its waiting tasks fail."""

from itertools import islice

from ...events import log
from ...projections.state.parked import Parking
from ...projections.state.workloads import Shape
from ..passes.current import Decider
from .endings import end_tasks, end_workload

_TASKS_IN_EVENT = 10_000


def park(decider: Decider, shape: Shape, parking: Parking) -> None:
    """Take a shape off the agenda, and log why it waits unless the log says so already."""
    if shape not in decider.pass_.agenda.unsorted:  # If it is, it was woken again since this try.
        decider.pass_.agenda.awake.pop(shape, None)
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
    if parking.per_user:
        event["per_user"] = True
    decider.decide(event)


def fail_waiting(decider: Decider, shape: Shape, reason: str) -> None:
    """Fail the tasks that wait in a shape's line, until the pass is full. Tasks that already run go on."""
    while shape.waiting:
        workload = shape.waiting.first()
        if workload.granted:
            indexes = list(islice(workload.unstarted.in_order(), _TASKS_IN_EVENT))
            end_tasks(decider, workload, indexes, "failed", None, reason)
        else:
            end_workload(decider, workload, "failed", None, reason)
        if decider.pass_.is_full or workload.id in decider.pass_.pending_endings:
            decider.wake(shape)
            return
