"""Whether a workload can start: quota, nodes and victims, decided together."""

from dataclasses import dataclass, field
from functools import partial

from ...events.ids import WorkloadId
from ...events.log import Wake
from ...projections.state.cluster import Cluster
from ...projections.state.parked import Parking
from ...projections.state.workloads import Queue, Shape, Workload
from ..placement.affinity import node_of_input
from ..placement.place import (
    NodeRequest,
    ProposedPlacement,
    RoomChecks,
    can_place,
    could_ever_place,
    node_request_of,
    place,
)
from .flavor_choice import Choice, choices
from .hypothetical import Hypothesis
from .preemption import Preemptor, Victims, find_victims
from .user_claims import claim_against

TRY_WORK = 150_000  # After this much, one try looks at no further choice of flavors.


@dataclass(slots=True)
class Fits:
    """It can start, in these flavors and on these nodes, once any victims have been stopped."""

    workload: Workload
    choice: Choice
    node_request: NodeRequest | None  # None for external work.
    proposals: list[ProposedPlacement]
    victims: Victims = field(default_factory=dict)
    passes: dict[WorkloadId, float] | None = None  # See `log.WorkloadAdmitted`.


@dataclass(slots=True)
class Blocked:
    """It lacks quota or room, or its user holds too much."""

    parking: Parking
    choice: Choice | None = None  # The quota to keep for it: given if it may preempt for that, but found no victims.


def assess(cluster: Cluster, queue: Queue, shape: Shape) -> Fits | Blocked:
    """Try the first workload of a shape in each choice of flavors, as if no other work waited."""
    if "per_user" in queue.spec and (queue.over_user_limit(shape) or claim_against(cluster, queue, shape)):
        never = bool(queue.over_user_limit(shape, if_idle=True))
        return Blocked(Parking("quota", () if never else ("user",), never, per_user=True))
    lacks_quota: list[Choice] = []
    lacks_room: list[tuple[Choice, NodeRequest]] = []
    lacks_nodes, meter, workload = False, cluster.meter, shape.waiting.first()
    meter.work += 15
    give_up_at = meter.work + TRY_WORK
    if "affinity" in shape.requirements and shape.on_nodes:  # Its node comes before the order of flavors.
        for choice in choices(cluster, queue, workload):
            there = node_request_of(cluster, shape, choice.option.flavors)
            if not choice.short and (its_proposals := place(cluster, there._replace(pinned=True))):
                return Fits(workload, choice, there, its_proposals)
            if meter.work > give_up_at:
                break
    for choice in choices(cluster, queue, workload):
        node_request = node_request_of(cluster, shape, choice.option.flavors) if shape.on_nodes else None
        if node_request and workload.input_nodes and (near := node_of_input(cluster, workload)):
            node_request = node_request._replace(preferred=near)
        meter.work += 3 + len(choice.option.charge)
        if meter.work > give_up_at and (lacks_room or lacks_quota or lacks_nodes):
            break
        if not choice.short and (proposals := place(cluster, node_request) if node_request else []) is not None:
            return Fits(workload, choice, node_request, proposals)
        if node_request and not could_ever_place(cluster, node_request):
            lacks_nodes = True
        elif node_request and not choice.short:
            lacks_room.append((choice, node_request))
        elif choice.possible and (fits := _by_preempting(cluster, queue, shape, choice, node_request, for_room=False)):
            return fits
        else:
            lacks_quota.append(choice)
            if node_request is None:
                break
            if choice.possible and queue.preempts and not can_place(cluster, node_request):
                lacks_room.append((choice, node_request))
    for choice, node_request in lacks_room:
        if fits := _by_preempting(cluster, queue, shape, choice, node_request, for_room=True):
            return fits
        if meter.work > give_up_at:
            break
    return _blocked(queue, shape, lacks_quota, bool(lacks_room), lacks_nodes)


def _by_preempting(
    cluster: Cluster, queue: Queue, shape: Shape, choice: Choice, node_request: NodeRequest | None, for_room: bool
) -> Fits | None:
    """Look for victims that let it start in these flavors. With `for_room`, any user of what it asks for may be one."""
    if not queue.preempts:
        return None
    charge, workload = choice.option.charge, shape.waiting.first()
    preemptor = Preemptor(cluster, workload, queue, charge, choice.short, choice.short)
    if for_room:
        preemptor.short, preemptor.contended = charge, shape.charge(choice.option.flavors)
        if charge and queue.spec["reclaim"] != "Never" and queue.fits_own_quota(charge):
            preemptor.takes_unlisted = any(peer.unlisted for peer in queue.tree.queues)
    if node_request:
        preemptor.has_room = partial(RoomChecks(cluster).can_place, node_request)
    victims = find_victims(preemptor)
    if not victims:
        return None
    with Hypothesis(cluster) as suppose:
        suppose.remove(victims)
        proposals = place(cluster, node_request) if node_request else []
    return None if proposals is None else Fits(workload, choice, node_request, proposals, victims)


def _blocked(queue: Queue, shape: Shape, lacks_quota: list[Choice], lacks_room: bool, lacks_nodes: bool) -> Blocked:
    """Name what it lacks, and the changes that may bring that. `lacks_nodes` means that even empty ones won't do."""
    if not lacks_quota and not lacks_room:
        return Blocked(Parking("nodes", ("capacity",), never=True) if lacks_nodes else Parking("quota", never=True))
    wakes: list[Wake] = []
    if lacks_quota or queue.preempts:
        wakes.append("quota")
    if queue.preempts:
        wakes.append("admission")
    if lacks_room or (queue.preempts and shape.on_nodes):
        wakes.append("nodes")
    if lacks_nodes:
        wakes.append("capacity")
    reserving = lacks_quota[0] if lacks_quota and lacks_quota[0].possible else None
    return Blocked(Parking("quota" if lacks_quota else "nodes", tuple(wakes)), reserving)
