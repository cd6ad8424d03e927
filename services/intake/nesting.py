"""Finding the running job from which a Python client submits work, or waits for an actor."""

from ...events import limits, log
from ...events.errors import Refused
from ...events.ids import WorkloadId
from ...events.requests import AwaitActor, Submit
from ...events.workload_specs import Kind
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import caller_of
from ...projections.state.workloads import Grant


def caller_of_submission(cluster: Cluster, request: Submit, kind: Kind) -> Grant | None:
    """The grant that may be waiting for this work. A command may run for days beside work that it has detached."""
    caller = _running_grant(cluster, request.caller, request.user) if kind in ("call", "actor") else None
    if caller is None or (request.detached and caller.shape.kind == "command"):
        return None
    if _depth(cluster, caller) > limits.NESTED_CALLS:
        raise Refused(
            f"Calls may be nested {limits.NESTED_CALLS} deep, as each keeps a process, and this one would be deeper. "
            "To run many in a row, pass each one's future to the next."
        )
    return caller


def _depth(cluster: Cluster, caller: Grant | None) -> int:
    depth = 0
    while caller:
        caller, depth = caller_of(cluster, caller.shape), depth + 1
    return depth


def awaited_fact(cluster: Cluster, request: AwaitActor) -> log.ActorAwaited | None:
    """The actor or the caller may just have ended, which is no error."""
    if (actor := cluster.workloads.get(cluster.known_job(request.workload, request.user))) is None:
        return None
    if actor.shape.kind != "actor":
        raise Refused(f"{actor.label} is not an actor.")
    fact: log.ActorAwaited = {"type": "actor.awaited", "workload": actor.id, "client": request.client}
    if (caller := _running_grant(cluster, request.caller, actor.user)) is None:
        return fact if request.client in (actor.awaited_by or ()) else None
    if len(caller.awaits or ()) >= limits.ACTORS_AWAITED:
        raise Refused(f"A task lends to the calls of at most {limits.ACTORS_AWAITED:,} actors at once.")
    return fact | {"caller": caller.id}


def _running_grant(cluster: Cluster, named: tuple[str, int] | None, user: str | None) -> Grant | None:
    """The grant of a task, if that is this user's and runs on a node."""
    workload = cluster.workloads.get(WorkloadId(named[0])) if named else None
    return workload.running_grant(named[1]) if named and workload and workload.user == user else None
