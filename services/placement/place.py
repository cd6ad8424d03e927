"""Which nodes and devices a workload gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import orjson

from ...events.log import LoggedPlacement
from ...events.quota_specs import Toleration
from ...events.values.amounts import GPU, MILLI, Amounts, kinds_of
from ...events.workload_specs import Spread
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node, OwnedSlot, Room, room_of
from ...projections.state.workloads import Grant, Shape
from .affinity import preference
from .constraints import Selector, unmatched_key, untolerated
from .flavors import tolerations_in_any_flavor
from .gpus import pick_devices, share_out
from .multi_bundle import FEW_BUNDLES, Aim, Loads, Packing

_CACHED_ANSWERS = 10_000
_ROOM_CHECKS_WORK = 200_000
_SLOT = " slot"  # Stands for a slot among the resources of a search. No real one has a space in its name.


class ProposedPlacement(NamedTuple):
    node: Node
    devices: list[int]

    def logged(self) -> LoggedPlacement:
        return {"node": self.node.name, "devices": self.devices} if self.devices else {"node": self.node.name}


class NodeRequest(NamedTuple):
    """What is asked of the nodes."""

    bundles: Sequence[Amounts]
    kinds: Sequence[list[int]]  # The numbers of the bundles, with equal ones together.
    slot: OwnedSlot | None  # What each bundle takes beside its resources.
    strategy: Spread
    selector: Selector
    tolerations: Sequence[Toleration]
    owner: str | None = None
    preferred: Node | None = None
    pinned: bool = False  # No node but the preferred one will do.
    kept: Sequence[Node] = ()  # Where the group's other bundles are.
    only_if: Callable[[Node], bool] | None = None
    needed_until: float = 0.0  # A node whose maintenance starts before this time won't do.
    shunned: frozenset[str] = frozenset()  # The names of nodes that lack its owner's account.

    @property
    def distinct_bundles(self) -> list[Amounts]:
        return [self.bundles[numbers[0]] for numbers in self.kinds]

    @property
    def is_one_bundle(self) -> bool:
        return len(self.bundles) == 1 and not self.kept

    @property
    def work_per_node(self) -> int:
        """What it costs to check whether a node is allowed."""
        return (
            1
            + len(self.tolerations)
            + (sum(8 + len(each) for each in self.selector.values()) // 32 if self.selector else 0)
        )

    def with_bundles(self, bundles: Sequence[Amounts]) -> "NodeRequest":
        return self._replace(bundles=bundles, kinds=kinds_of(bundles))

    def takes_now(self, node: Node) -> bool:
        """Whether the node is allowed, and has a slot free."""
        return node.free_slots(self.slot) > 0 and self.allows(node)

    def allows(self, node: Node) -> bool:
        if (self.pinned and node is not self.preferred) or (self.only_if and not self.only_if(node)):
            return False
        if (node.only_for and not node.can_run_as(self.owner)) or node.name in self.shunned:
            return False
        if node.windows and node.is_due_before(self.needed_until):
            return False
        if self.selector and unmatched_key(self.selector, node.labels) is not None:
            return False
        return not (node.taints and untolerated(node.taints, self.tolerations))

    def could_use(self, node: Node) -> bool:
        """Whether it could hold one of the bundles, if it were empty."""
        return node.ready and self.allows(node) and any(map(node.could_hold, self.distinct_bundles))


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
    strategy, owner = requirements.get("strategy", "PACK"), requirements.get("owner")
    node_request = NodeRequest(
        shape.bundles, shape.bundle_kinds, shape.slot, strategy, selector, tolerations, owner, preferred, pinned
    )
    if cluster.nodes.missing_accounts and not pinned:
        node_request = node_request._replace(shunned=_nodes_to_shun(cluster, shape, node_request))
    if cluster.nodes.calendar.starts:
        return node_request._replace(needed_until=cluster.now + shape.lead_s)
    return node_request


def _nodes_to_shun(cluster: Cluster, shape: Shape, node_request: NodeRequest) -> frozenset[str]:
    """The nodes that lack the owner's account, if others could hold the work. Else it goes there, fails and says why.

    The others count even if they are out of service, or of another flavor, as to wait costs less than to fail. A dead
    one counts only while it is expected back.
    """
    owner, selector = node_request.owner, shape.requirements.get("selector", {})
    cluster.meter.work += len(cluster.nodes.missing_accounts)
    if not (lacking := frozenset(name for name, users in cluster.nodes.missing_accounts.items() if owner in users)):
        return lacking
    others, tolerations = [], tolerations_in_any_flavor(cluster, shape)
    for node in cluster.nodes.by_name.values():
        cluster.meter.work += node_request.work_per_node
        if node.name in lacking or not (node.alive or node.is_expected_back) or not node.can_run_as(owner):
            continue
        if unmatched_key(selector, node.labels) is None and not untolerated(node.taints, tolerations):
            if node_request.is_one_bundle and node.could_hold(node_request.bundles[0]):
                return lacking
            others.append(node)
    return frozenset() if _pack(cluster, node_request, others, "any", if_empty=True) is None else lacking


def place(cluster: Cluster, node_request: NodeRequest, best: bool = True) -> list[ProposedPlacement] | None:
    """A placement for each bundle, in the room that is free now. Without `best`, many bundles get the first found."""
    if node_request.is_one_bundle:
        node = _best_node(cluster, node_request)
        return [ProposedPlacement(node, pick_devices(node, node_request.bundles[0], node.occupied))] if node else None
    aim: Aim = "best" if best or len(node_request.bundles) <= FEW_BUNDLES else "any"
    if not (found := _search(cluster, node_request, aim)):
        return None
    nodes, loads = found
    proposals: dict[int, ProposedPlacement] = {}
    wants_gpus = any(GPU in bundle for bundle in node_request.distinct_bundles)
    for room, numbers in loads.items():
        node, bundles = nodes[room], [node_request.bundles[number] for number in numbers]
        devices: list[list[int]] | None = [[] for _ in bundles]
        if wants_gpus and any(GPU in bundle for bundle in bundles):
            devices = share_out(node, bundles, node.occupied, cluster.meter) or share_out(node, bundles)
        assert devices is not None
        for number, own in zip(numbers, devices, strict=True):
            proposals[number] = ProposedPlacement(node, own)
    cluster.meter.work += len(proposals)
    return [proposals[number] for number in range(len(proposals))]


def can_place(cluster: Cluster, node_request: NodeRequest, aim: Aim = "any") -> bool:
    """Whether `place` would find a placement. That is far cheaper to say than which is the best."""
    if not node_request.is_one_bundle:
        return _search(cluster, node_request, aim) is not None
    if node_request.preferred or node_request.pinned:
        return _best_node(cluster, node_request) is not None
    meter, work_before = cluster.meter, cluster.meter.work
    if next(_nodes_that_fit(cluster, node_request, node_request.distinct_bundles, most=1), None) is None:
        return False
    meter.work = work_before + 5  # How soon one is found depends on the order of an index, which isn't in the log.
    return True


class RoomChecks:
    """`can_place` for the many states that one decision tries. After a few searches, it tries only what is quick."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._work_left = cluster, _ROOM_CHECKS_WORK

    def can_place(self, node_request: NodeRequest) -> bool:
        meter, work_before = self._cluster.meter, self._cluster.meter.work
        found = can_place(self._cluster, node_request, "any" if self._work_left > 0 else "quick")
        self._work_left -= meter.work - work_before
        return found


def could_ever_place(cluster: Cluster, node_request: NodeRequest) -> bool:
    """Whether the ready nodes could hold it, if they were empty."""
    if node_request.pinned:
        return _fits_empty(cluster, node_request, [node_request.preferred] if node_request.preferred else [])
    known, meter = cluster.nodes.could_hold, cluster.meter
    key = orjson.dumps(
        [
            node_request.distinct_bundles,
            [*map(len, node_request.kinds)],
            node_request.slot,
            node_request.strategy,
            node_request.selector,
            node_request.tolerations,
            node_request.owner,
            sorted(node_request.shunned),
            [node.name for node in node_request.kept],
            cluster.nodes.calendar.nodes_due_before(node_request.needed_until),
        ]
    )
    work_before = meter.work
    if key not in known:
        if len(known) > _CACHED_ANSWERS:
            known.clear()
        known[key] = _fits_empty(cluster, node_request, cluster.nodes.by_name.values()), meter.work - work_before
    fits, work = known[key]
    meter.work = work_before + work + len(key) // 200
    return fits


def _fits_empty(cluster: Cluster, node_request: NodeRequest, nodes: Iterable[Node]) -> bool:
    usable, work = [], node_request.work_per_node + len(node_request.kinds)
    for node in nodes:
        cluster.meter.work += work
        if node_request.could_use(node) and node.free_slots(node_request.slot, if_empty=True):
            if node_request.is_one_bundle:
                return True
            usable.append(node)
    return _pack(cluster, node_request, usable, "any", if_empty=True) is not None


def _search(cluster: Cluster, node_request: NodeRequest, aim: Aim) -> tuple[list[Node], Loads] | None:
    """Nodes for several bundles, and the bundles on each. The preferred node is tried alone first."""
    node = node_request.preferred
    if node and node.ready and node_request.allows(node) and (loads := _pack(cluster, node_request, [node], aim)):
        return [node], loads
    nodes = [] if node_request.pinned else _candidates(cluster, node_request)
    return (nodes, loads) if (loads := _pack(cluster, node_request, nodes, aim)) else None


def _pack(
    cluster: Cluster, node_request: NodeRequest, nodes: Sequence[Node], aim: Aim, if_empty: bool = False
) -> Loads | None:
    kept_nodes, bundles = set(node_request.kept), node_request.bundles
    kept = {number for number, node in enumerate(nodes) if node in kept_nodes}
    if not nodes or (node_request.strategy == "STRICT_PACK" and kept_nodes and not kept):
        return None
    rooms = [room_of(node.capacity) if if_empty else node for node in nodes]
    slots = [min(len(bundles), node.free_slots(node_request.slot, if_empty)) for node in nodes]
    if min(slots) < len(bundles):  # Slots may run out, so they are packed as one more resource.
        rooms = [Room(room.free | {_SLOT: int(free)}, room.devices) for room, free in zip(rooms, slots, strict=True)]
        bundles = [bundle | {_SLOT: 1} for bundle in bundles]
        cluster.meter.work += len(bundles) // 4
    cluster.meter.work += 2 * len(nodes)
    return Packing(bundles, node_request.kinds, rooms, kept, cluster.meter).solve(node_request.strategy, aim)


def _candidates(cluster: Cluster, node_request: NodeRequest) -> list[Node]:
    """The nodes that fit any bundle, best first. Of nodes that are alike, no more are taken than there are bundles."""
    bundles, most = node_request.distinct_bundles, len(node_request.bundles) + len(node_request.kept)
    nodes = {node for node in node_request.kept if node.ready and node_request.allows(node)}
    nodes.update(_nodes_that_fit(cluster, node_request, bundles, most))
    wants_gpus = any(GPU in bundle for bundle in bundles)
    return sorted(
        nodes, key=lambda node: (node.exiting > 0, bool(node.occupied if wants_gpus else node.devices), node.number)
    )


def _nodes_that_fit(cluster: Cluster, node_request: NodeRequest, bundles: list[Amounts], most: int) -> Iterator[Node]:
    """Nodes that take the work and fit any of the bundles: the first `most` of each set of nodes with equal room."""
    by_number, meter, work = cluster.nodes.by_number, cluster.meter, node_request.work_per_node
    sets = cluster.nodes.alike_with_some_of(bundles[0] if len(bundles) == 1 else {})
    meter.work += 3 + len(sets) * len(bundles)
    for numbers in sets:
        if any(map(by_number[numbers[0]].fits, bundles)):
            found = 0
            for number in numbers:
                meter.work += work
                if node_request.takes_now(node := by_number[number]):
                    yield node
                    if (found := found + 1) == most:
                        break


def _best_node(cluster: Cluster, node_request: NodeRequest) -> Node | None:
    bundle, node = node_request.bundles[0], node_request.preferred
    if node and node.ready and node_request.takes_now(node) and node.fits(bundle):
        return node
    if node_request.pinned:
        return None
    if not bundle:
        cluster.meter.work += len(cluster.nodes.by_name) * node_request.work_per_node
        allowed = (node for node in cluster.nodes.by_name.values() if node.ready and node_request.takes_now(node))
        return min(allowed, key=lambda node: node.zero_resource_grants, default=None)
    firsts = list(_nodes_that_fit(cluster, node_request, [bundle], most=1))
    if len(firsts) < 2:
        return firsts[0] if firsts else None
    cluster.meter.work += sum(2 + len(node.devices) // 4 for node in firsts)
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
    if can_place(cluster, node_request):
        return set()
    names = {name for bundle in node_request.distinct_bundles for name in bundle}

    def has_room_for(name: str) -> bool:
        bundles = [{name: bundle[name]} if name in bundle else {} for bundle in node_request.bundles]
        cluster.meter.work += len(bundles)
        return can_place(cluster, node_request.with_bundles(bundles)._replace(only_if=node_request.could_use))

    return names if len(names) == 1 else {name for name in names if not has_room_for(name)} or names


def request_for_lost_bundles(cluster: Cluster, grant: Grant) -> NodeRequest:
    bundles = [grant.shape.bundles[number] for number in grant.lost_bundles()]
    cluster.meter.work += len(grant.placements)
    kept = list({placement.node: None for placement in grant.placements if placement})
    node_request = node_request_of(cluster, grant.shape, grant.flavors).with_bundles(bundles)
    return node_request._replace(kept=kept, needed_until=grant.ends_at or node_request.needed_until)
