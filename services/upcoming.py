"""What comes next in a whole cluster: whose turn it is, and when work is expected to end and to start.

Both functions change `cluster`, so throw it away afterwards.
"""

from collections import Counter
from itertools import chain, count, islice
from typing import TypedDict

from ..events.ids import WorkloadId
from ..events.values.amounts import all_in_units
from ..projections.fold.ledgers import recount
from ..projections.state.cluster import Cluster
from ..projections.state.workloads import Queue, Shape, Workload
from .admission.backfill import Reservations
from .explain.findings import Rival, rival_of
from .explain.whose_turn import UsageOfUser, usage_of_user
from .forecast.playing import forecast, is_waiting

EARLIEST_STARTS = 200


class ExpectedRun(TypedDict):
    job: WorkloadId
    label: str
    queue: str
    user: str | None
    labels: dict[str, str]
    nodes: list[str]  # Known only for a reservation.
    start: float
    end: float


class Upcoming(TypedDict):
    ends: dict[str, float]  # By the id of a grant. Work that lasts until it is ended has none.
    reservations: list[ExpectedRun]
    starts: list[ExpectedRun]  # The earliest.
    waiting: int  # How many jobs wait, with or without an expected start.


class UsersTurn(UsageOfUser):
    """How one user stands in a queue whose users take turns."""

    queue: str
    place: int | None  # Among the users who are in line, counting from 1.
    next: Rival | None  # The user's first job in line.
    waiting: int
    holds: dict[str, int | float]


def upcoming_of(cluster: Cluster, now: float) -> Upcoming:
    now = cluster.now = max(now, cluster.now)
    ending = (each for each in cluster.grants.values() if each.shape.ends_by_itself or each.ends_at is not None)
    ends = {str(grant.id): grant.expected_end(now) for grant in ending if not (grant.stopped or grant.awaiting_exit)}
    reservations, reserved = Reservations(cluster, now), []
    for holder in filter(None, (queue.reserver for queue in cluster.quotas.queues.values())):
        if (start := reservations.of(holder).start) and start.in_the_way:
            nodes = [node.name for node in start.spare]
            reserved.append(_expected_run(cluster, holder.waiting.first(), start.time, None, nodes))
    waiting = {workload.id: workload for workload in cluster.workloads.values() if is_waiting(workload)}
    played = forecast(cluster, now)
    earliest = islice((job for job in played["starts"] if job in waiting), EARLIEST_STARTS)
    starts = [
        _expected_run(cluster, waiting[job], played["starts"][job], played["ends"].get(job), []) for job in earliest
    ]
    return {"ends": ends, "reservations": reserved, "starts": starts, "waiting": len(waiting)}


def _expected_run(
    cluster: Cluster, workload: Workload, start: float, end: float | None, nodes: list[str]
) -> ExpectedRun:
    return {
        "job": workload.id,
        "label": workload.label,
        "queue": workload.shape.requirements["queue"],
        "user": workload.user,
        "labels": workload.labels or {},
        "nodes": nodes,
        "start": start,
        "end": end or start + cluster.estimate(workload).seconds,
    }


def turns_of(cluster: Cluster, now: float) -> list[UsersTurn]:
    """The users of each queue in which users take turns: those in line in their order, and then the others."""
    cluster.now = max(now, cluster.now)
    queues = (queue for _, queue in sorted(cluster.quotas.queues.items()) if queue.takes_turns)
    return [turn for queue in queues for turn in _turns_in(cluster, queue)]


def _turns_in(cluster: Cluster, queue: Queue) -> list[UsersTurn]:
    assert queue.ledger
    recount(cluster, queue)
    firsts: dict[str, Shape] = {}
    for shape in sorted(queue.line.members.values(), key=cluster.turn_order(queue).key):
        firsts.setdefault(shape.user, shape)
    waiting: Counter[str] = Counter()
    at_limit = chain.from_iterable(queue.at_user_limit.values())
    for shape in chain(queue.line.members.values(), queue.infeasible.members.values(), at_limit):
        waiting[shape.user] += len(shape.waiting.members)
    places = dict(zip(firsts, count(1)))
    turns = [
        UsersTurn(
            **usage_of_user(user or None, cluster.usage_of(queue, user, cluster.now)),
            queue=queue.name,
            place=places.get(user),
            next=rival_of(firsts[user].waiting.first()) if user in firsts else None,
            waiting=waiting[user],
            holds=all_in_units({name: amount for name, amount in queue.held_by(user).items() if amount}),
        )
        for user in dict.fromkeys(chain(waiting, queue.ledger.by_user))
    ]
    return sorted(turns, key=lambda turn: (turn["place"] is None, turn["place"], turn["share"]))
