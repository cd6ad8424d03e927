"""Cutting a long pass in two, so that a burst of admissions stalls nothing else."""

from .groups import mend_groups
from .launch import clear_held
from .passes import Pass
from .requeue import requeue, requeue_after_admissions


def pause(step: Pass, cause: int) -> None:
    """Log all that is still to be tried."""
    agenda = step.agenda
    mend_groups(step)
    requeue(step)
    requeue_after_admissions(step)
    step.cause = cause
    clear_held(step)
    step.record(
        {
            "type": "pass.paused",
            "workloads": sorted(shape.waiting.first().id for shape in agenda.awake if shape.waiting),
            "queues": sorted(queue.name for queue in agenda.queues),
            "nodes": sorted(node.name for node in agenda.room),
        }
    )
