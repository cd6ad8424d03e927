"""What a workload waits for, as the log has it. `list`, `why` and the account of past waits all ask here."""

from collections.abc import Iterator
from typing import Literal

from ...events.log import Reason
from ...events.moments import format_time
from .workloads import Workload

# What can keep a workload waiting apart from its shape's last try, which `Shape.parking` holds.
OwnWait = Literal["hold", "dependency", "lost_bundles", "exit_of_others", "throttle"]

REASON_OF: dict[OwnWait, Reason] = {
    "hold": "held",
    "dependency": "dependency",
    "lost_bundles": "nodes",
    "exit_of_others": "nodes",
    "throttle": "held",
}


def wait_reason(workload: Workload) -> Reason | None:
    """The one word for why a workload waits. It is None if nothing of it waits, or if it is yet to be tried."""
    if workload.turn:
        return workload.shape.parking and workload.shape.parking.reason
    return next(map(REASON_OF.__getitem__, own_waits(workload)), None)


def own_waits(workload: Workload) -> Iterator[OwnWait]:
    """All that keeps a workload out of its shape's line, or keeps it from running though it was admitted."""
    if workload.on_hold and workload.waiting_tasks:
        yield "hold"
    if workload.blockers:
        yield "dependency"
    if workload.waiting_tasks:
        if workload.is_throttled:
            yield "throttle"
    elif grants := [grant for grant in (workload.grants or {}).values() if not grant.stopped]:
        if any(None in grant.placements for grant in grants):
            yield "lost_bundles"
        elif any(grant.awaiting_exit for grant in grants):
            yield "exit_of_others"


def silence_of(workload: Workload) -> str | None:
    """If a node of a workload is unreachable, a sentence on which, and until when it is waited for."""
    awaited = ((grant.awaited_until, grant) for grant in (workload.grants or {}).values())
    for until, _, grant in sorted((until, grant.id, grant) for until, grant in awaited if until is not None):
        for node in grant.silent_nodes():
            return (
                f"Its node {node.name} is unreachable. It counts as lost unless that is back by {format_time(until)}."
            )
    return None
