"""Finding the running job from which a Python client submits work, or waits for an actor."""

from ...events import limits, log
from ...events.errors import Refused
from ...events.ids import WorkloadId
from ...events.requests import AwaitActor, Submit
from ...events.workload_specs import Kind
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import callers_of
from ...projections.state.workloads import Grant
from ..passes.current import Pass

_CLIENTS_KEPT = 100  # Of one task that wait for one actor.


def caller_of_submission(cluster: Cluster, request: Submit, kind: Kind) -> Grant | None:
    """The grant that may be waiting for this work. A command may run for days beside work that it has detached."""
    caller = _running_grant(cluster, request.caller, request.user) if kind in ("call", "actor") else None
    if caller is None or (request.detached and caller.shape.kind == "command"):
        return None
    if sum(1 for _ in callers_of(cluster, caller.shape)) >= limits.NESTED_CALLS:
        raise Refused(
            f"Calls may be nested {limits.NESTED_CALLS} deep, as each keeps a process, and this one would be deeper. "
            "To run many in a row, pass each one's future to the next."
        )
    return caller


def awaited_fact(pass_: Pass, request: AwaitActor) -> log.ActorAwaited | None:
    """The actor or the caller may just have ended, which is no error."""
    cluster = pass_.cluster
    if (actor := cluster.workloads.get(cluster.known_job(request.workload, request.user))) is None:
        return None
    if actor.shape.kind != "actor":
        raise Refused(f"{actor.label} is not an actor.")
    known = actor.awaited_by or {}
    pass_.intake_work += len(known) // 8
    fact: log.ActorAwaited = {"type": "actor.awaited", "workload": actor.id, "client": request.client}
    if (caller := _running_grant(cluster, request.caller, actor.user)) is None:
        return fact if request.client in known else None
    fact["caller"] = caller.id
    return fact if [*known.values()].count(caller.id) < _CLIENTS_KEPT else None


def _running_grant(cluster: Cluster, named: tuple[str, int] | None, user: str | None) -> Grant | None:
    """The grant of a task, if that is this user's and runs on a node."""
    workload = cluster.workloads.get(WorkloadId(named[0])) if named else None
    return workload.running_grant(named[1]) if named and workload and workload.user == user else None
