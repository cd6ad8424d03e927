"""What the cycle would make of a workload once some of its obstacles were lifted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ...projections.fold.grants import set_end
from ...projections.state.cluster import Cluster
from ...projections.state.keyed_heap import KeyedHeap
from ...projections.state.quotas import UNLIMITED, FlavorOption, FlavorResource
from ...projections.state.workloads import Queue, Workload
from ..admission.assess import Fits, assess
from ..admission.hypothetical import WithoutGrants, charged
from ..placement.affinity import affinity_failure
from .findings import Obstacle


@contextmanager
def assess_without(
    cluster: Cluster, queue: Queue, workload: Workload, lifted: list[Obstacle], option: FlavorOption | None = None
) -> Iterator[Fits | None]:
    """How it would start in its turn, with these shortages lifted, and in these flavors if any are given.

    The books stay as supposed until the `with` block ends.
    """
    shape = replace(workload.shape, queue=queue, waiting=KeyedHeap(), options=[[option]] if option else None)
    shape.waiting.put(workload.submitted, replace(workload, shape=shape))
    with ExitStack() as supposed:
        # Stopping a queue spares its work from preemption, and any change from outside pardons earlier victims.
        supposed.enter_context(_set(queue, inactive=""))
        if lifted or workload.shape.queue is None or workload.shape.queue.spec["stop"] != "None":
            supposed.enter_context(_set(queue.tree, shielded_tasks=set()))
        if is_throttled(workload):
            supposed.enter_context(_with_a_task_ended(cluster, workload))
        for obstacle in lifted:
            if obstacle["reason"] == "nodes":
                shape.kind = "external"  # Which needs no node.
            else:
                supposed.enter_context(_with_plenty(queue, (obstacle["flavor"], obstacle["resource"])))
        infeasible = option and not queue.could_fit(option.charge)
        verdict = (
            None
            if infeasible or (shape.on_nodes and affinity_failure(cluster, shape))
            else assess(cluster, queue, shape)
        )
        yield verdict if isinstance(verdict, Fits) else None


def is_throttled(workload: Workload) -> bool:
    return workload.throttle is not None and workload.granted >= workload.throttle


@contextmanager
def _with_a_task_ended(cluster: Cluster, workload: Workload) -> Iterator[None]:
    """The end that lifts a throttle frees quota and room as well."""
    grant = workload.own_grant()
    if grant is None or grant.queue is None:
        yield
        return
    others = {number: each for number, each in grant.queue.grants.items() if each is not grant}
    ends_at = grant.ends_at
    set_end(cluster, grant, None)  # Or a reservation would count on its end once more.
    try:
        with WithoutGrants([grant]), _set(grant.queue, grants=others, by_priority=None):
            yield
    finally:
        set_end(cluster, grant, ends_at)


@contextmanager
def _with_plenty(queue: Queue, flavor_resource: FlavorResource) -> Iterator[None]:
    """The queue owns all that it could use of this, and lends no more than it did."""
    used, plenty = queue.used.get(flavor_resource, 0), {flavor_resource: UNLIMITED // 2}
    ceiling = {each: amount for each, amount in queue.ceiling.items() if each != flavor_resource}
    supposed = _set(queue, quota=queue.quota | plenty, kept=queue.kept | plenty, ceiling=ceiling)
    with (
        charged(queue, {flavor_resource: -used}),
        supposed,
        charged(queue, {flavor_resource: used}),
    ):  # Its use moves off its cohort's books.
        yield


@contextmanager
def _set(target: object, **values: object) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
