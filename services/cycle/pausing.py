"""Cutting a long pass in two, so that a burst of admissions stalls nothing else."""

from ..lifecycle.groups import replace_lost_bundles
from ..lifecycle.launch import clear_held
from ..passes.current import Pass
from .wakeups import wake_after_admissions, wake_parked


def pause(pass_: Pass, cause: int) -> None:
    """Log all that is still to be tried."""
    agenda = pass_.agenda
    replace_lost_bundles(pass_)
    wake_parked(pass_)
    wake_after_admissions(pass_)
    pass_.cause = cause
    clear_held(pass_)
    pass_.record(
        {
            "type": "pass.paused",
            "workloads": sorted(shape.waiting.first().id for shape in agenda.awake if shape.waiting),
            "queues": sorted(queue.name for queue in agenda.queues),
            "nodes": sorted(node.name for node in agenda.room),
        }
    )
