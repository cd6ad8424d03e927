"""Waits for a queue's `per_user`, in words."""

from ...events.values.amounts import format_amounts
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Queue, Shape
from ..admission.user_claims import claim_against
from .findings import Obstacle, holders_of


def user_limit_text(queue: Queue, shape: Shape, resources: list[str]) -> str:
    """It has no figure that other jobs' starts and ends change."""
    asked = format_amounts({name: shape.request[name] for name in resources})
    most = format_amounts({name: queue.spec["per_user"][name] for name in resources})
    return f"It needs {asked}, and the per_user limit of {queue.name} lets one user hold at most {most}."


def user_limit_obstacle(cluster: Cluster, queue: Queue, shape: Shape) -> Obstacle | None:
    if never := queue.over_user_limit(shape, if_idle=True):
        text = user_limit_text(queue, shape, never)
        return {"reason": "quota", "text": text, "wakes": "a change of that limit", "per_user": True, "never": True}
    if not (resources := queue.over_user_limit(shape)):
        return _claim_obstacle(cluster, queue, shape)
    who = shape.user or "work that names no user"
    held = format_amounts({name: queue.held_by(shape.user)[name] for name in resources})
    grants = (grant for grant in queue.grants.values() if grant.shape.user == shape.user)
    return {
        "reason": "quota",
        "text": f"{user_limit_text(queue, shape, resources)} Already, {who} holds {held} there.",
        "wakes": "the end of one of those jobs, or a change of that limit",
        "per_user": True,
        "holders": holders_of(cluster, grants, resources),
    }


def _claim_obstacle(cluster: Cluster, queue: Queue, shape: Shape) -> Obstacle | None:
    if (claim := claim_against(cluster, queue, shape)) is None:
        return None
    resource, claimant = claim
    kept = format_amounts({resource: claimant.shape.request[resource]})
    return {
        "reason": "quota",
        "text": f"{user_limit_text(queue, shape, [resource])} Of that, {kept} is kept for {claimant.label}, which "
        "goes first.",
        "wakes": "the end or hold of that job, the end of one that passed it, or a change of that limit",
        "per_user": True,
        "workloads": [claimant.id],
    }
