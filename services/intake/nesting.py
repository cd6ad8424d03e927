"""Finding the caller of work that a running call or actor submits."""

from ...events import limits
from ...events.errors import Refused
from ...events.ids import WorkloadId
from ...events.requests import Submit
from ...events.workload_specs import Kind
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import callers_of
from ...projections.state.workloads import Grant

_NESTING_KINDS: tuple[Kind, ...] = ("call", "actor")


def caller_of_submission(cluster: Cluster, request: Submit, kind: Kind) -> Grant | None:
    """The grant of the task that a request names as its caller. Only a running one of the same user counts."""
    if request.caller is None or kind not in _NESTING_KINDS:
        return None
    task = WorkloadId(request.caller[0]), request.caller[1]
    workload = cluster.workloads.get(task[0])
    if workload is None or workload.user != request.user or workload.shape.kind not in _NESTING_KINDS:
        return None
    grants = (grant for grant in (workload.grants or {}).values() if grant.launched and not grant.stopped)
    caller = next((grant for grant in grants if task in grant.tasks), None)
    if caller and sum(1 for _ in callers_of(cluster, caller.shape)) >= limits.NESTED_CALLS:
        raise Refused(
            f"Calls may be nested {limits.NESTED_CALLS} deep, as each keeps a process, and this one would be deeper. "
            "To run many in a row, pass each one's future to the next."
        )
    return caller
