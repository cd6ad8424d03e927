"""What the cycle would make of a workload if some of its obstacles were gone."""

from dataclasses import replace
from functools import partial

from ...projections.state.keyed_heap import KeyedHeap
from ...projections.state.quotas import UNLIMITED, FlavorOption, FlavorResource
from ...projections.state.workloads import Queue, Workload
from ..admission.assess import Fits, assess
from ..admission.hypothetical import Hypothesis
from ..admission.user_claims import claim_against
from ..placement.affinity import affinity_failure
from .findings import Obstacle


def assess_without(
    suppose: Hypothesis, queue: Queue, workload: Workload, shortages: list[Obstacle], option: FlavorOption | None = None
) -> Fits | None:
    """How a workload would start in its turn if it had none of these shortages, and no other obstacle of its own.

    Those are a hold, a throttle, a stopped queue and its user's limit.
    With an `option`, only those flavors are tried. What is supposed stays so until the hypothesis ends.
    """
    cluster = suppose.cluster
    shape = replace(workload.shape, queue=queue, waiting=KeyedHeap(), options=[[option]] if option else None)
    shape.waiting.put(workload.submitted, replace(workload, shape=shape))
    _set(suppose, queue, inactive="")  # While a queue is stopped, its own work can't be preempted either.
    is_at_limit = bool(queue.over_user_limit(shape) or claim_against(cluster, queue, shape))
    if is_at_limit:
        _set(suppose, queue, spec=queue.spec | {"per_user": {}})
    if shortages or is_at_limit or workload.shape.queue is None or workload.shape.queue.spec["stop"] != "None":
        _set(suppose, queue.tree, shielded_tasks=set())  # The event that lifts an obstacle ends the shields too.
    if workload.is_throttled:
        _end_a_task(suppose, workload)
    for shortage in shortages:
        if shortage["reason"] == "nodes":
            shape.on_nodes = False
        else:
            _give_plenty(suppose, queue, (shortage["flavor"], shortage["resource"]))
    if (option and not queue.could_fit(option.charge)) or (shape.on_nodes and affinity_failure(cluster, shape)):
        return None
    assessment = assess(cluster, queue, shape)
    return assessment if isinstance(assessment, Fits) else None


def _end_a_task(suppose: Hypothesis, workload: Workload) -> None:
    """Suppose the end of one of its tasks, which lifts its throttle, and frees quota and room as well."""
    grant = workload.own_grant()
    if grant is None or grant.queue is None:
        return
    others = {number: each for number, each in grant.queue.grants.items() if each is not grant}
    suppose.cluster.ends_of(grant.queue)  # This index is made from the grants that are really there.
    suppose.remove([grant])
    _set(suppose, grant.queue, grants=others, by_priority=None)


def _give_plenty(suppose: Hypothesis, queue: Queue, flavor_resource: FlavorResource) -> None:
    """Suppose that the queue owned all that it could use of one resource, and lent no more than it does."""
    used, plenty = queue.used.get(flavor_resource, 0), {flavor_resource: UNLIMITED // 2}
    ceiling = {each: amount for each, amount in queue.ceiling.items() if each != flavor_resource}
    # Its use is taken off and put back around the change, which moves it off its cohort's books.
    suppose.charge(queue, {flavor_resource: -used})
    _set(suppose, queue, quota=queue.quota | plenty, kept=queue.kept | plenty, ceiling=ceiling)
    suppose.charge(queue, {flavor_resource: used})


def _set(suppose: Hypothesis, target: object, **values: object) -> None:
    for name, value in values.items():
        suppose.change(
            partial(setattr, target, name, value), undo=partial(setattr, target, name, getattr(target, name))
        )
