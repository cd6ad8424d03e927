"""What must hold between any two passes, whichever rules decided them."""

from collections import Counter
from collections.abc import Iterator

from ...events.ids import GrantId
from ...events.values.amounts import CPU, GPU, MILLI
from ...projections.state.cluster import Cluster
from ...projections.state.nesting import cpus_to_lend, shares_quota
from ...projections.state.nodes import Room
from ...projections.state.workloads import Grant


def violations(cluster: Cluster) -> Iterator[str]:
    """What is wrong with a state. Limits aren't checked here, as a quota can be lowered: see `overdrafts`."""
    yield from _books(cluster)
    yield from _loans(cluster)
    yield from _tasks(cluster)


def overdrafts(cluster: Cluster, grant_id: GrantId) -> Iterator[str]:
    """The limits that a grant exceeds, just after its admission."""
    grant = cluster.grants[grant_id]
    if grant.queue:
        for flavor_resource, amount in grant.queue.limited(grant.charge).items():
            if amount and grant.queue.free(flavor_resource) < 0:
                flavor, resource = flavor_resource
                yield f"Grant {grant.id} exceeds the {resource} that {grant.queue.name} may have of {flavor}."
    for placement in filter(None, grant.placements):
        left = [
            *(placement.room.free[name] for name, amount in placement.bundle.items() if amount),
            *(placement.room.devices[gpu] for gpu in placement.devices),
        ]
        if min([*left, placement.node.free_slots(grant.slot)]) < 0:
            yield f"Grant {grant.id} overcommits the node {placement.node.name}."


def _books(cluster: Cluster) -> Iterator[str]:
    """What queues, nodes and bundles count as used is what their grants hold."""
    charged: dict[str, Counter[tuple[str, str]]] = {name: Counter() for name in cluster.quotas.queues}
    taken: dict[Room, Counter[str]] = {}
    sizes: dict[Room, tuple[str, dict[str, int]]] = {
        node: (f"The node {node.name}", node.capacity) for node in cluster.nodes.by_incarnation.values()
    }
    for grant in cluster.grants.values():
        if grant.queue and not grant.stopped:
            charged[grant.queue.name].update(grant.charge)
        for rank, placement in enumerate(grant.placements):
            if placement is None:
                continue
            if not placement.node.alive:
                if not grant.stopped and (grant.ranks is None or rank in grant.ranks):
                    yield f"Grant {grant.id} is on the dead node {placement.node.name}."
                continue
            if len(placement.devices) != -(-placement.bundle.get(GPU, 0) // MILLI):
                yield f"Grant {grant.id} has the wrong number of GPUs."
            if placement.inside:
                sizes[placement.inside] = f"A bundle of the group {grant.workload}", placement.bundle
            if not grant.stopped:
                taken.setdefault(placement.room, Counter()).update(placement.bundle)
                if placement.room is placement.node and (failed := placement.node.failed_gpus & {*placement.devices}):
                    taken[placement.room][GPU] -= len(failed) * placement.bundle[GPU] // len(placement.devices)
    for name, queue in cluster.quotas.queues.items():
        if Counter(queue.used) != charged[name]:
            yield f"The queue {name} counts {queue.used} as used, but its grants hold {dict(charged[name])}."
    for room, (what, size) in sizes.items():
        if Counter({name: size.get(name, 0) - free for name, free in room.free.items()}) != taken.pop(room, Counter()):
            yield f"{what} has {room.free} free, which its size and its grants don't add up to."
    if taken:
        yield "Work runs in a bundle or on a node that is gone."


def _loans(cluster: Cluster) -> Iterator[str]:
    """A grant is spared no more CPUs than running lenders have lent it, and none lends more than it has."""
    for grant in cluster.grants.values():
        if grant.lent_cpus and (cpus_to_lend(grant).of_quota < 0 or min(_room_left(cluster, grant).values()) < 0):
            yield f"Grant {grant.id} lends more CPUs than it has."
        for lender_id, loan in grant.borrowed.items() if grant.borrowed and not grant.stopped else ():
            lender = cluster.grants.get(lender_id)
            is_noted = lender and not lender.stopped and (lender.lent_cpus or {}).get(grant.id) == loan
            if not (lender and is_noted) or (loan.of_quota and not shares_quota(lender, grant.queue, grant.flavors)):
                yield f"Grant {grant.id} runs on CPUs that nobody is charged for."


def _room_left(cluster: Cluster, lender: Grant) -> Counter[Room]:
    """The CPUs that it has in each room, less those that it has lent there."""
    left: Counter[Room] = Counter()
    for placement, bundle in zip(lender.placements, lender.shape.bundles, strict=True):
        if placement:
            left[placement.room] += bundle.get(CPU, 0)
    for borrower, loan in (lender.lent_cpus or {}).items():
        left[cluster.grants[borrower].placement.room] -= loan.of_room
    return left


def _tasks(cluster: Cluster) -> Iterator[str]:
    """Each unfinished task waits or is in one grant, and each waiting shape is parked."""
    granted = Counter(
        task for grant in cluster.grants.values() for task, state in grant.tasks.items() if state != "void"
    )
    for (workload_id, index), grants in granted.items():
        workload = cluster.workloads.get(workload_id)
        if grants > 1 or workload is None or workload.unstarted.holds(index):
            yield f"Task {index} of job {workload_id} is granted, and also waits, has ended or has another grant."
    running = Counter(workload_id for workload_id, _ in granted)
    for workload in cluster.workloads.values():
        is_over = not workload.unfinished and workload.id not in cluster.pending_endings
        waiting = sum(map(len, [*workload.unstarted, *(workload.blocked or ())]))
        if is_over or workload.unfinished != waiting + running[workload.id]:
            yield f"Job {workload.id} counts {workload.unfinished} unfinished tasks, which isn't what waits and runs."
        if workload.startable and workload.shape.parking is None and not cluster.paused:
            yield f"Job {workload.id} waits, but is not parked."
