"""Whether a workload can start: quota, nodes and victims, decided together."""

from dataclasses import dataclass, field

from ..events.log import Wake
from ..projections.cluster import Cluster
from ..projections.quotas import Queue
from ..projections.workloads import Parking, Shape
from .flavors import Choice, choices
from .placement import Ask, Site, ask_of, could_ever_place, place
from .preemption import Claim, Victims, find_victims
from .suppose import Lifted


@dataclass(slots=True)
class Fits:
    choice: Choice
    ask: Ask | None  # None for external work.
    sites: list[Site]
    victims: Victims = field(default_factory=dict)


@dataclass(slots=True)
class Blocked:
    parking: Parking
    choice: Choice | None = None  # Given if it could have its quota by preempting, and found no victims.


def assess(cluster: Cluster, queue: Queue, shape: Shape) -> Fits | Blocked:
    lacks_quota: list[Choice] = []
    lacks_room: list[tuple[Choice, Ask]] = []
    lacks_nodes = False
    if "affinity" in shape.needs and shape.on_nodes:  # Its node comes before the order of flavors.
        for choice in choices(cluster, queue, shape.waiting.first()):
            there = ask_of(cluster, shape, choice.option.flavors)
            if not choice.short and (its_sites := place(cluster, there._replace(pinned=True))):
                return Fits(choice, there, its_sites)
    for choice in choices(cluster, queue, shape.waiting.first()):
        ask = ask_of(cluster, shape, choice.option.flavors) if shape.on_nodes else None
        if not choice.short and (sites := place(cluster, ask) if ask else []) is not None:
            return Fits(choice, ask, sites)
        if ask and not could_ever_place(cluster, ask):
            lacks_nodes = True
        elif ask and not choice.short:
            lacks_room.append((choice, ask))
        elif choice.possible and (fits := _by_preempting(cluster, queue, shape, choice, ask, for_room=False)):
            return fits
        else:
            lacks_quota.append(choice)
            if ask is None:
                break
            if choice.possible and queue.preempts and not place(cluster, ask):
                lacks_room.append((choice, ask))
    for choice, ask in lacks_room:
        if fits := _by_preempting(cluster, queue, shape, choice, ask, for_room=True):
            return fits
    return _blocked(queue, shape, lacks_quota, bool(lacks_room), lacks_nodes)


def _by_preempting(
    cluster: Cluster, queue: Queue, shape: Shape, choice: Choice, ask: Ask | None, for_room: bool
) -> Fits | None:
    """To make room on nodes, all that it asks for counts as short."""
    if not queue.preempts:
        return None
    charge = choice.option.charge
    claim = Claim(shape.waiting.first(), queue, charge, choice.short, choice.short)
    if for_room:
        claim.short, claim.contended = charge, shape.charge(choice.option.flavors)
    if ask:
        claim.has_room = lambda: place(cluster, ask) is not None
    victims = find_victims(cluster, claim)
    if not victims:
        return None
    with Lifted(victims):
        return Fits(choice, ask, (place(cluster, ask) if ask else None) or [], victims)


def _blocked(queue: Queue, shape: Shape, lacks_quota: list[Choice], lacks_room: bool, lacks_nodes: bool) -> Blocked:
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
