"""What a queue asks of its users: `users`, `max_priority` and `max_time`.

They are checked when a job is submitted or changed, in the queue that it then leads to. Admins aren't bound by them.
On a personal cluster everyone is an admin, but `max_time` still holds there until an update is forced.
"""

from ...events import log, requests
from ...events.errors import Refused
from ...events.quota_specs import QueueSpec
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Workload
from ..explain.findings import listed
from .permissions import ask_an_admin


def check_submission(cluster: Cluster, fact: log.WorkloadSubmitted, is_admin: bool) -> None:
    if (queue := cluster.quotas.queue_behind(name := fact["queue"])) is None:
        return
    spec = queue.spec
    if not is_admin:
        if "users" in spec and not cluster.is_listed(fact["user"], spec["users"]):
            raise Refused(
                f"queue: {fact['user']} may not submit to {name}. Only admins and its `users` may: "
                f"{listed(spec['users']) or 'it lists none'}. {ask_an_admin(cluster)}"
            )
        _check_priority(cluster, name, spec, fact.get("priority", 0))
    if "time_s" in fact and "group" not in fact and not (is_admin and cluster.shared):
        _check_time(name, spec, fact["time_s"], "Only an admin can give more." if cluster.shared else "")


def check_update(
    cluster: Cluster, workload: Workload, request: requests.Update, fact: log.WorkloadUpdated, is_admin: bool
) -> None:
    """An owner may always lower a priority or a limit, even one that an admin has raised past the queue's."""
    requirements = workload.shape.requirements
    if (queue := cluster.quotas.queue_behind(name := requirements["queue"])) is None:
        return
    priority, time_s = fact.get("priority"), fact.get("time_s")
    if not is_admin and priority is not None and cluster.quotas.priority_of(priority) > workload.shape.priority:
        _check_priority(cluster, name, queue.spec, priority)
    may_pass_max_time = is_admin if cluster.shared else request.force
    is_raised = time_s and time_s > requirements.get("time_s", 0)
    # Work in a group is bounded by the group's own limit.
    if time_s and is_raised and "group" not in requirements and not may_pass_max_time:
        remedy = "Only an admin can give more." if cluster.shared else "Use --force to give more."
        _check_time(name, queue.spec, time_s, remedy)


def check_renewal(cluster: Cluster, workload: Workload, fact: log.GrantRenewed, is_admin: bool) -> None:
    """Renewals take an attempt up to `max_time`, or up to its workload's own limit if that was raised further."""
    requirements = workload.shape.requirements
    queue = cluster.quotas.queue_behind(name := requirements["queue"])
    if queue and fact["time_s"] > requirements.get("time_s", 0) and not (is_admin and cluster.shared):
        _check_time(name, queue.spec, fact["time_s"], "That bounds an attempt with all its renewals.")


def within_max_priority(cluster: Cluster, name: str, priority: int | str) -> int | str:
    """Lower a priority that the user didn't choose, such as the default class, to the highest that a queue allows."""
    queue = cluster.quotas.queue_behind(name) if cluster.shared else None
    if queue and "max_priority" in queue.spec and cluster.quotas.priority_of(priority) > queue.spec["max_priority"]:
        return queue.spec["max_priority"]
    return priority


def _check_priority(cluster: Cluster, name: str, spec: QueueSpec, priority: int | str) -> None:
    if "max_priority" in spec and (value := cluster.quotas.priority_of(priority)) > spec["max_priority"]:
        given = value if value == priority else f"{priority}, which is {value},"
        raise Refused(
            f"priority: {given} is above {spec['max_priority']}, the max_priority of {name}. "
            "Only an admin can give more."
        )


def _check_time(name: str, spec: QueueSpec, time_s: float, remedy: str) -> None:
    if (most_s := spec["max_time_s"]) and time_s > most_s:
        asked, most = format_duration(time_s, exact=True), format_duration(most_s, exact=True)
        above = f"{asked} is above the {most} that {name} allows as its max_time."
        raise Refused(f"time: {above} {remedy}".strip())
