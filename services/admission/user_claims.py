"""Keeping part of a user's `per_user` limit for their oldest job that waits, so that their later jobs can't starve it.

Together, the later jobs may hold only what fits beside it. So it is within the limit once the earlier ones have ended.
"""

from typing import NamedTuple

from ...projections.state.cluster import Cluster
from ...projections.state.turn_order import QueuePosition
from ...projections.state.workloads import Queue, Shape, Workload

CLAIMS_AFTER_S = 600.0  # Until a job has waited this long, its user's later jobs pass it freely.


class UserClaim(NamedTuple):
    resource: str
    claimant: Workload


class UserClaims:
    """One user's claims in one queue. It is valid only for the books as they are."""

    def __init__(self, cluster: Cluster, queue: Queue, user: str) -> None:
        self._meter, self._queue, self._user = cluster.meter, queue, user
        self._claimants: dict[str, Workload] = {}  # By resource.
        self._spare: dict[str, int] = {}  # What later jobs may still take of each.
        if queue.spec["strategy"] not in ("Backfill", "StrictFIFO"):  # In the others, no job holds another back.
            return
        shapes = [*queue.at_user_limit.get(user, ())]
        if queue.reserver and queue.reserver.user == user:  # At the limit, it would lose its reservation.
            shapes.append(queue.reserver)
        cluster.meter.work += len(shapes)
        for first in sorted((shape.waiting.first() for shape in shapes), key=_position):
            for resource in queue.spec.get("per_user", ()):
                if resource in first.shape.request:
                    self._claimants.setdefault(resource, first)
        # Time alone must only ever add a claim, as nothing would wake the work that it let go.
        due = cluster.now - CLAIMS_AFTER_S
        self._claimants = {resource: first for resource, first in self._claimants.items() if first.since <= due}

    def against(self, shape: Shape) -> UserClaim | None:
        """The claim that keeps a shape's first workload from starting, if there is one."""
        if "caller" in shape.requirements or not shape.waiting:  # A claimant may be waiting for that caller's end.
            return None
        for resource, claimant in self._claimants.items():
            is_later = claimant.shape.key != shape.key and _position(claimant) < _position(shape.waiting.first())
            if is_later and resource in shape.request and shape.request[resource] > self._spare_of(resource):
                return UserClaim(resource, claimant)
        return None

    def _spare_of(self, resource: str) -> int:
        if resource not in self._spare:
            queue, claimant = self._queue, self._claimants[resource]
            self._meter.work += len(queue.grants) // 8
            held_by_later = sum(
                grant.request.get(resource, 0)
                for grant in queue.grants.values()
                if grant.shape.user == self._user and (-grant.shape.priority, int(grant.workload)) > _position(claimant)
            )
            self._spare[resource] = queue.spec["per_user"][resource] - claimant.shape.request[resource] - held_by_later
        return self._spare[resource]


def claim_against(cluster: Cluster, queue: Queue, shape: Shape) -> UserClaim | None:
    return UserClaims(cluster, queue, shape.user).against(shape) if "per_user" in queue.spec else None


def _position(workload: Workload) -> QueuePosition:
    return -workload.shape.priority, workload.submitted
