"""One thing that keeps a workload from starting, and who is behind it."""

from collections import Counter
from collections.abc import Iterable
from heapq import nlargest
from typing import NotRequired, TypedDict

from ...events.ids import WorkloadId
from ...events.log import Reason
from ...events.values.amounts import Amounts, all_in_units
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Grant, Workload

HOLDERS_NAMED = 5


class Rival(TypedDict):
    """Another job, which a job waited for or preempted."""

    workload: WorkloadId
    name: str | None
    user: str | None


class Holder(Rival):
    queue: str
    holds: dict[str, int | float]


class Obstacle(TypedDict):
    reason: Reason
    text: str
    wakes: str  # What would lift it.
    never: NotRequired[bool]  # No job's end can lift it.
    per_user: NotRequired[bool]  # It is its queue's limit for one user.
    reserved_start: NotRequired[float]  # The time of the reservation that it would delay.
    from_last_try: NotRequired[bool]  # The log names it, but it will go by itself once the other obstacles have.
    flavor: NotRequired[str]
    resource: NotRequired[str]
    workloads: NotRequired[list[WorkloadId]]  # Those that it waits for, or behind.
    holders: NotRequired[list[Holder]]
    selector: NotRequired[dict[str, list[str]]]  # The labels that a node needs, its flavors' included.
    node: NotRequired[str]  # The only one that will do.
    ruled_out: NotRequired[dict[str, int]]  # How many nodes each constraint rules out,
    ruled_out_text: NotRequired[str]  # and the same in words, with their names.


def holders_of(cluster: Cluster, grants: Iterable[Grant], resources: list[str]) -> list[Holder]:
    held: dict[tuple[WorkloadId, str], Counter[str]] = {}
    for grant in grants:
        amounts: Amounts = {name: grant.request[name] for name in resources if grant.request.get(name)}
        if amounts and not grant.stopped:
            workload_id = next(iter(grant.tasks))[0]
            queue = grant.queue.name if grant.queue else grant.shape.requirements["queue"]
            held.setdefault((workload_id, queue), Counter()).update(amounts)
    holders: list[Holder] = []
    for workload_id, queue in nlargest(HOLDERS_NAMED, sorted(held), key=lambda key: [held[key][r] for r in resources]):
        workload = cluster.workloads.get(workload_id)
        name, user = (workload.name, workload.user) if workload else (None, None)
        holds = all_in_units(held[workload_id, queue])
        holders.append({"workload": workload_id, "name": name, "user": user, "queue": queue, "holds": holds})
    return holders


def rival_of(workload: Workload) -> Rival:
    return {"workload": workload.id, "name": workload.name, "user": workload.user}


def rival_label(rival: Rival) -> str:
    job = f"{rival['name']} (job {rival['workload']})" if rival["name"] else f"job {rival['workload']}"
    return f"{job} of {rival['user']}" if rival["user"] else job


def behind(ahead: list[Workload], text: str) -> Obstacle:
    """The obstacle of other work that goes first."""
    return {"reason": "order", "text": text, "wakes": "that job's start or end", "workloads": [w.id for w in ahead]}


def label_of(cluster: Cluster, workload_id: WorkloadId) -> str:
    """What to call a workload, which may have ended."""
    known = cluster.workloads.get(workload_id) or cluster.ended.get(workload_id)
    return (known and known.name) or f"job {workload_id}"


def listed(words: Iterable[str]) -> str:
    named = list(words)
    if len(named) > HOLDERS_NAMED:
        named[HOLDERS_NAMED:] = [f"{len(named) - HOLDERS_NAMED} more"]
    return " and ".join(filter(None, [", ".join(named[:-1]), *named[-1:]]))
