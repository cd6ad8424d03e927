"""Which nodes and devices a workload gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import orjson

from ...events.log import LoggedPlacement, Spread
from ...events.quota_specs import Toleration
from ...events.values.amounts import GPU, MILLI, Amounts
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node, Room, room_of
from ...projections.state.workloads import Grant, Shape
from .affinity import preference
from .constraints import Selector, unmatched_key, untolerated
from .gpus import pick_devices, share_out
from .multi_bundle import search

_CACHED_ASKS = 10_000


class ProposedPlacement(NamedTuple):
    node: Node
    devices: list[int]

    def logged(self) -> LoggedPlacement:
        return {"node": self.node.name, "devices": self.devices} if self.devices else {"node": self.node.name}


class NodeRequest(NamedTuple):
    """What is asked of the nodes."""

    bundles: Sequence[Amounts]
    strategy: Spread
    selector: Selector
    tolerations: Sequence[Toleration]
    preferred: Node | None = None
    pinned: bool = False  # No node but the preferred one will do.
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


def node_request_of(cluster: Cluster, shape: Shape, flavors: Mapping[str, str]) -> NodeRequest:
    """What a shape asks of the nodes in these flavors, whose labels and tolerations are added to its own."""
    requirements = shape.requirements
    selector: Selector = requirements.get("selector", {})
    tolerations = requirements.get("tolerations", [])
    if cluster.quotas.flavors:
        for flavor in map(cluster.quotas.flavor, dict.fromkeys(flavors.values())):
            tolerations = tolerations + flavor["tolerations"]
            for key, value in flavor["labels"].items():
                selector = {**selector, key: [value] if value in selector.get(key, [value]) else []}
    preferred, pinned = preference(cluster, shape) if "affinity" in requirements else (None, False)
    return NodeRequest(shape.bundles, requirements.get("strategy", "PACK"), selector, tolerations, preferred, pinned)


def place(cluster: Cluster, node_request: NodeRequest) -> list[ProposedPlacement] | None:
    """A placement for each bundle, in the room that is free now."""
    node = node_request.preferred
    proposals = _arrange(node_request, [node], [node]) if node and node.ready and node_request.allows(node) else None
    if proposals or node_request.pinned:
        return proposals
    if len(node_request.bundles) == 1 and not node_request.kept:
        node = _best_node(cluster, node_request)
        return [ProposedPlacement(node, pick_devices(node, node_request.bundles[0], node.occupied))] if node else None
    nodes = _candidates(cluster, node_request)
    return _arrange(node_request, nodes, nodes)


def could_ever_place(cluster: Cluster, node_request: NodeRequest) -> bool:
    """Whether the ready nodes could hold it, if they were empty."""
    if node_request.pinned:
        return bool(
            node_request.preferred
            and node_request.preferred.ready
            and _fits_empty(node_request, [node_request.preferred])
        )
    known = cluster.nodes.could_hold
    key = orjson.dumps(
        [
            node_request.bundles,
            node_request.strategy,
            node_request.selector,
            node_request.tolerations,
            [node.name for node in node_request.kept],
        ]
    )
    if key not in known:
        if len(known) > _CACHED_ASKS:
            known.clear()
        known[key] = _fits_empty(node_request, (node for node in cluster.nodes.by_name.values() if node.ready))
    return known[key]


def _fits_empty(node_request: NodeRequest, nodes: Iterable[Node]) -> bool:
    usable = (node for node in nodes if node_request.allows(node) and any(map(node.could_hold, node_request.bundles)))
    if len(node_request.bundles) == 1 and not node_request.kept:
        return any(usable)
    listed = list(usable)
    return _arrange(node_request, listed, [room_of(node.capacity) for node in listed]) is not None


def _arrange(node_request: NodeRequest, nodes: Sequence[Node], rooms: Sequence[Room]) -> list[ProposedPlacement] | None:
    kept = {number for number, node in enumerate(nodes) if node in node_request.kept}
    if node_request.strategy == "STRICT_PACK" and node_request.kept and not kept:
        return None
    loads = search(node_request.bundles, rooms, node_request.strategy, kept)
    if loads is None:
        return None
    proposals: dict[int, ProposedPlacement] = {}
    for room, numbers in loads.items():
        bundles = [node_request.bundles[number] for number in numbers]
        if rooms[room].devices:
            devices = share_out(rooms[room], bundles, nodes[room].occupied) or share_out(rooms[room], bundles)
        else:
            devices = [[] for _ in bundles]
        assert devices is not None
        proposals.update(
            (number, ProposedPlacement(nodes[room], own)) for number, own in zip(numbers, devices, strict=True)
        )
    return [proposals[number] for number in range(len(node_request.bundles))]


def _alike_that_fit(cluster: Cluster, node_request: NodeRequest, bundle: Amounts) -> Iterator[Iterator[Node]]:
    by_number = cluster.nodes.by_number
    for numbers in cluster.nodes.alike_with_some_of(bundle):
        if by_number[numbers[0]].fits(bundle):
            yield filter(node_request.allows, map(by_number.__getitem__, numbers))


def _candidates(cluster: Cluster, node_request: NodeRequest) -> list[Node]:
    """The nodes that fit any bundle, best first. Of nodes that are alike, no more are taken than there are bundles."""
    nodes = {node for node in node_request.kept if node.ready and node_request.allows(node)}
    for bundle in {tuple(bundle.items()): bundle for bundle in node_request.bundles}.values():
        for alike in _alike_that_fit(cluster, node_request, bundle):
            nodes.update(islice(alike, len(node_request.bundles) + len(node_request.kept)))
    wants_gpus = any(GPU in bundle for bundle in node_request.bundles)
    return sorted(
        nodes, key=lambda node: (node.exiting > 0, bool(node.occupied if wants_gpus else node.devices), node.number)
    )


def _best_node(cluster: Cluster, node_request: NodeRequest) -> Node | None:
    bundle = node_request.bundles[0]
    if not bundle:
        allowed = (node for node in cluster.nodes.by_name.values() if node.ready and node_request.allows(node))
        return min(allowed, key=lambda node: node.zero_resource_grants, default=None)
    firsts = [node for alike in _alike_that_fit(cluster, node_request, bundle) if (node := next(alike, None))]
    if len(firsts) < 2:
        return firsts[0] if firsts else None
    demand = cluster.gpu_demand
    per_gpu = [(name, demand[name] / demand[GPU]) for name in ("cpu", "memory") if name in demand]
    return min(firsts, key=lambda node: _cost(node, bundle, per_gpu))


def _cost(node: Node, bundle: Amounts, per_gpu: list[tuple[str, float]]) -> tuple[bool, bool, float, int]:
    """A sort key. The best node can start it at once, has GPUs that no stranger uses, and wastes the least GPU.

    Waste is what stays free on a shared device, and the growth in GPUs that are stranded: those for which the
    node hasn't the CPU and memory left that GPU work has asked for so far.
    """
    if not node.devices:
        return node.exiting > 0, False, 0, node.number
    gpus, free = bundle.get(GPU, 0), node.free
    devices = pick_devices(node, bundle, node.occupied) if gpus % MILLI or node.occupied else []
    waste: float = node.devices[devices[0]] - gpus if gpus % MILLI else 0
    if per_gpu:
        served_before = min([free.get(name, 0) / need for name, need in per_gpu])
        served_after = min([(free.get(name, 0) - bundle.get(name, 0)) / need for name, need in per_gpu])
        waste += max(0, free[GPU] - gpus - served_after) - max(0, free[GPU] - served_before)
    return node.exiting > 0, not node.occupied.isdisjoint(devices), round(waste, 6), node.number


def lacking_on_nodes(cluster: Cluster, node_request: NodeRequest) -> set[str]:
    """The resources that alone keep it off the nodes, or all that it asks for if it is only their mix."""
    if place(cluster, node_request) is not None:
        return set()
    names = {name for bundle in node_request.bundles for name in bundle}

    def has_room_for(name: str) -> bool:
        bundles = [{name: bundle[name]} if name in bundle else {} for bundle in node_request.bundles]
        return place(cluster, node_request._replace(bundles=bundles, only_if=node_request.could_use)) is not None

    return names if len(names) == 1 else {name for name in names if not has_room_for(name)} or names


def request_for_lost_bundles(cluster: Cluster, grant: Grant) -> NodeRequest:
    bundles = [grant.shape.bundles[number] for number in grant.lost_bundles()]
    kept = list({placement.node: None for placement in grant.placements if placement})
    return node_request_of(cluster, grant.shape, grant.flavors)._replace(bundles=bundles, kept=kept)
