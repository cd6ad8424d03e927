"""Which nodes and devices a workload gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import orjson

from ..events.amounts import GPU, MILLI, Amounts
from ..events.log import Spot, Spread
from ..events.quotas import Toleration
from ..projections.cluster import Cluster
from ..projections.nodes import Node, Room, room_of
from ..projections.workloads import Shape
from .affinity import preference
from .constraints import Selector, unmatched_key, untolerated
from .devices import pick_devices, share_out
from .search import search

_CACHED_ASKS = 10_000


class Site(NamedTuple):
    node: Node
    devices: list[int]

    def spot(self) -> Spot:
        return {"node": self.node.name, "devices": self.devices} if self.devices else {"node": self.node.name}


class Ask(NamedTuple):
    """What is asked of the nodes."""

    bundles: Sequence[Amounts]
    strategy: Spread
    selector: Selector
    tolerations: Sequence[Toleration]
    preferred: Node | None = None
    pinned: bool = False  # To the preferred node.
    kept: Sequence[Node] = ()  # Where the group's other bundles are.
    only_if: Callable[[Node], bool] | None = None

    def allows(self, node: Node) -> bool:
        if (self.pinned and node is not self.preferred) or (self.only_if and not self.only_if(node)):
            return False
        if self.selector and unmatched_key(self.selector, node.labels) is not None:
            return False
        return not (node.taints and untolerated(node.taints, self.tolerations))

    def could_use(self, node: Node) -> bool:
        """Whether it could hold one of the bundles, if it were empty."""
        return node.ready and self.allows(node) and any(map(node.could_hold, self.bundles))


def ask_of(cluster: Cluster, shape: Shape, flavors: Mapping[str, str]) -> Ask:
    """A flavor's labels act as a selector, and its tolerations as the workload's own."""
    needs = shape.needs
    selector: Selector = needs.get("selector", {})
    tolerations = needs.get("tolerations", [])
    if cluster.quotas.flavors:
        for flavor in map(cluster.quotas.flavor, dict.fromkeys(flavors.values())):
            tolerations = tolerations + flavor["tolerations"]
            for key, value in flavor["labels"].items():
                selector = {**selector, key: [value] if value in selector.get(key, [value]) else []}
    preferred, pinned = preference(cluster, shape) if "affinity" in needs else (None, False)
    return Ask(shape.bundles, needs.get("strategy", "PACK"), selector, tolerations, preferred, pinned)


def place(cluster: Cluster, ask: Ask) -> list[Site] | None:
    """A site for each bundle, in the room that is free now."""
    node = ask.preferred
    sites = _arrange(ask, [node], [node]) if node and node.ready and ask.allows(node) else None
    if sites or ask.pinned:
        return sites
    if len(ask.bundles) == 1 and not ask.kept:
        node = _best_node(cluster, ask)
        return [Site(node, pick_devices(node, ask.bundles[0], node.occupied))] if node else None
    nodes = _candidates(cluster, ask)
    return _arrange(ask, nodes, nodes)


def could_ever_place(cluster: Cluster, ask: Ask) -> bool:
    """Whether the ready nodes could hold it, if they were empty."""
    if ask.pinned:
        return bool(ask.preferred and ask.preferred.ready and _fits_empty(ask, [ask.preferred]))
    known = cluster.nodes.could_hold
    key = orjson.dumps([ask.bundles, ask.strategy, ask.selector, ask.tolerations, [node.name for node in ask.kept]])
    if key not in known:
        if len(known) > _CACHED_ASKS:
            known.clear()
        known[key] = _fits_empty(ask, (node for node in cluster.nodes.by_name.values() if node.ready))
    return known[key]


def _fits_empty(ask: Ask, nodes: Iterable[Node]) -> bool:
    usable = (node for node in nodes if ask.allows(node) and any(map(node.could_hold, ask.bundles)))
    if len(ask.bundles) == 1 and not ask.kept:
        return any(usable)
    listed = list(usable)
    return _arrange(ask, listed, [room_of(node.capacity) for node in listed]) is not None


def _arrange(ask: Ask, nodes: Sequence[Node], rooms: Sequence[Room]) -> list[Site] | None:
    kept = {number for number, node in enumerate(nodes) if node in ask.kept}
    if ask.strategy == "STRICT_PACK" and ask.kept and not kept:
        return None
    loads = search(ask.bundles, rooms, ask.strategy, kept)
    if loads is None:
        return None
    sites: dict[int, Site] = {}
    for room, numbers in loads.items():
        bundles = [ask.bundles[number] for number in numbers]
        if rooms[room].devices:
            devices = share_out(rooms[room], bundles, nodes[room].occupied) or share_out(rooms[room], bundles)
        else:
            devices = [[] for _ in bundles]
        assert devices is not None
        sites.update((number, Site(nodes[room], own)) for number, own in zip(numbers, devices, strict=True))
    return [sites[number] for number in range(len(ask.bundles))]


def _alike_that_fit(cluster: Cluster, ask: Ask, bundle: Amounts) -> Iterator[Iterator[Node]]:
    by_number = cluster.nodes.by_number
    for numbers in cluster.nodes.alike_with_some_of(bundle):
        if by_number[numbers[0]].fits(bundle):
            yield filter(ask.allows, map(by_number.__getitem__, numbers))


def _candidates(cluster: Cluster, ask: Ask) -> list[Node]:
    """The nodes that fit any bundle. Of those that are alike, more than one a bundle can't help."""
    nodes = {node for node in ask.kept if node.ready and ask.allows(node)}
    for bundle in {tuple(bundle.items()): bundle for bundle in ask.bundles}.values():
        for alike in _alike_that_fit(cluster, ask, bundle):
            nodes.update(islice(alike, len(ask.bundles) + len(ask.kept)))
    wants_gpus = any(GPU in bundle for bundle in ask.bundles)
    return sorted(
        nodes, key=lambda node: (node.vacating > 0, bool(node.occupied if wants_gpus else node.devices), node.number)
    )


def _best_node(cluster: Cluster, ask: Ask) -> Node | None:
    bundle = ask.bundles[0]
    if not bundle:
        allowed = (node for node in cluster.nodes.by_name.values() if node.ready and ask.allows(node))
        return min(allowed, key=lambda node: node.weightless, default=None)
    firsts = [node for alike in _alike_that_fit(cluster, ask, bundle) if (node := next(alike, None))]
    if len(firsts) < 2:
        return firsts[0] if firsts else None
    demand = cluster.gpu_demand
    per_gpu = [(name, demand[name] / demand[GPU]) for name in ("cpu", "memory") if name in demand]
    return min(firsts, key=lambda node: _cost(node, bundle, per_gpu))


def _cost(node: Node, bundle: Amounts, per_gpu: list[tuple[str, float]]) -> tuple[bool, bool, float, int]:
    """Lowest is best: a node that can start it at once, on GPUs of our own, wasting the least GPU.

    Waste is what stays free on a shared device, and the growth in GPUs that are stranded: those for which the
    node hasn't the CPU and memory left that GPU work has asked for so far.
    """
    if not node.devices:
        return node.vacating > 0, False, 0, node.number
    gpus, free = bundle.get(GPU, 0), node.free
    devices = pick_devices(node, bundle, node.occupied) if gpus % MILLI or node.occupied else []
    waste: float = node.devices[devices[0]] - gpus if gpus % MILLI else 0
    if per_gpu:
        served_before = min([free.get(name, 0) / need for name, need in per_gpu])
        served_after = min([(free.get(name, 0) - bundle.get(name, 0)) / need for name, need in per_gpu])
        waste += max(0, free[GPU] - gpus - served_after) - max(0, free[GPU] - served_before)
    return node.vacating > 0, not node.occupied.isdisjoint(devices), round(waste, 6), node.number
