"""The quota and room that a shape lacks, in words and numbers."""

from collections.abc import Iterator
from functools import partial

from ...events.errors import suggestion
from ...events.quota_specs import DEFAULT_FLAVOR
from ...events.values.amounts import GPU, MILLI, format_amount, format_amounts
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.quotas import FlavorOption, FlavorResource
from ...projections.state.workloads import Queue, Shape, Workload
from ..admission.assess import TRY_WORK
from ..admission.hypothetical import Hypothesis
from ..placement.affinity import affinity_failure
from ..placement.flavors import combinations, matching_by_group, uncovered
from ..placement.place import NodeRequest, can_place, could_ever_place, lacking_on_nodes, node_request_of
from .counterfactual import assess_without
from .findings import Obstacle, holders_of, listed
from .outages import outage
from .ruled_out import faults_in_words, ruled_out
from .user_limits import user_limit_text

NO_SLOT = "It needs a slot: the nodes that have room for it already run as many tasks at once as they may."


def impossibility(cluster: Cluster, shape: Shape) -> str | None:
    """Why it couldn't start even if nothing else ran. None if it could, or if finding out is too much work."""
    queue = shape.queue
    if queue is None:
        return None
    if resources := queue.over_user_limit(shape, if_idle=True):
        return user_limit_text(queue, shape, resources)
    texts: list[list[str]] = []
    give_up_at = cluster.meter.work + TRY_WORK
    for option in combinations(matching_by_group(cluster, queue, shape)):
        if cluster.meter.work > give_up_at:
            return None
        cluster.meter.work += 5 + len(option.charge) * (2 + queue.tree.root.height)
        texts.append([*_beyond_quota(queue, option), *_beyond_nodes(cluster, shape, option)])
        if not texts[-1]:
            return None
    texts.sort(key=len)
    return " ".join(texts[0]) if texts else _no_flavor(queue, shape)


def shortages(cluster: Cluster, queue: Queue, workload: Workload) -> list[Obstacle]:
    """What it lacks, in the flavors in which that is least. What it could take by preempting doesn't count."""
    shape, found = workload.shape, []
    for option in combinations(matching_by_group(cluster, queue, shape)):
        lacks = [_no_quota(cluster, queue, *pair) for pair in option.charge.items() if not queue.fits(dict([pair]))]
        lacks += room_lacking(cluster, shape, option.flavors)
        found.append((_needed(cluster, queue, workload, option, lacks), option))
    if not found:
        text = _no_flavor(queue, shape)
        no_flavor: Obstacle = {"reason": "quota", "text": text, "wakes": "a change of quotas", "never": True}
        return [no_flavor, *room_lacking(cluster, shape, {})]
    lacks, option = min(found, key=lambda pair: (any(each.get("never") for each in pair[0]), len(pair[0])))
    return _needed(cluster, queue, workload, option, lacks, any_flavor=True) if len(found) > 1 else lacks


def _needed(
    cluster: Cluster,
    queue: Queue,
    workload: Workload,
    option: FlavorOption,
    lacks: list[Obstacle],
    any_flavor: bool = False,
) -> list[Obstacle]:
    """Leave out, last first, each shortage that it would get past once the others were lifted."""
    for lack in reversed(lacks):
        others = [each for each in lacks if each is not lack]
        # New room has the labels of this option, so it is of no use to another.
        free_to_choose = any_flavor and all("resource" in each for each in others)
        with Hypothesis(cluster) as suppose:
            needless = assess_without(suppose, queue, workload, others, None if free_to_choose else option) is not None
        if needless:
            return _needed(cluster, queue, workload, option, others, any_flavor)
    return lacks


def room_lacking(cluster: Cluster, shape: Shape, flavors: dict[str, str]) -> list[Obstacle]:
    if not shape.on_nodes:
        return []
    node_request = node_request_of(cluster, shape, flavors)
    if fault := affinity_failure(cluster, shape):
        node, text = shape.requirements["affinity"]["node"], f"{fault} It will fail in its turn, unless that changes."
        return [
            {
                "reason": "nodes",
                "text": text,
                "wakes": f"a change of {node}",
                "node": node,
                "selector": _labels(node_request),
            }
        ]
    return [] if can_place(cluster, node_request) else [no_room(cluster, shape, node_request)]


def _labels(node_request: NodeRequest) -> dict[str, list[str]]:
    return {key: list(values) for key, values in node_request.selector.items()}


def _no_flavor(queue: Queue, shape: Shape) -> str:
    if names := uncovered(queue, shape):
        return f"The queue {queue.name} has no quota for {listed(names)}.{suggestion(names[0], queue.group_of)}"
    return f"No flavor of the queue {queue.name} matches its selector and tolerations."


def _named(flavor_resource: FlavorResource) -> str:
    return (
        flavor_resource[1]
        if flavor_resource[0] == DEFAULT_FLAVOR
        else f"{flavor_resource[1]} of the flavor {flavor_resource[0]}"
    )


def _beyond_quota(queue: Queue, option: FlavorOption) -> Iterator[str]:
    for flavor_resource, amount in option.charge.items():
        if amount > queue.most(flavor_resource):
            asked, most = (
                format_amount(flavor_resource[1], amount),
                format_amount(flavor_resource[1], queue.most(flavor_resource)),
            )
            yield f"It needs {asked} {_named(flavor_resource)}, but {queue.name} can have at most {most}."


def _no_quota(cluster: Cluster, queue: Queue, flavor_resource: FlavorResource, amount: int) -> Obstacle:
    flavor, resource = flavor_resource
    obstacle: Obstacle = {"reason": "quota", "text": "", "wakes": "", "flavor": flavor, "resource": resource}
    for text in _beyond_quota(queue, FlavorOption({}, {flavor_resource: amount})):
        return {**obstacle, "text": text, "wakes": "a change of quotas", "never": True}
    quota, free = queue.quota.get(flavor_resource, 0), max(0, queue.free(flavor_resource))
    unused = max(0, quota - queue.used.get(flavor_resource, 0))
    asked, own, of, more, lent = (
        format_amount(resource, each)
        for each in (amount, min(free, unused), quota, max(0, free - unused), max(0, unused - free))
    )
    text = f"It needs {asked} {_named(flavor_resource)}; {queue.name} has {own} of {of} free"
    if queue.parent:
        text += f", as it has lent {lent}" if unused > free else f" and may borrow {more} more"
    text += "." + _kept_out_by_owners(cluster, queue, flavor_resource, amount)
    grants = [grant for each in queue.tree.queues for grant in each.grants.values() if flavor_resource in grant.charge]
    where = f"the cohort {queue.tree.root.name}" if queue.parent else queue.name
    wakes = f"the end of a job in {where}, or a change of its quotas"
    return {**obstacle, "text": text, "wakes": wakes, "holders": holders_of(cluster, grants, [resource])}


def _kept_out_by_owners(cluster: Cluster, queue: Queue, flavor_resource: FlavorResource, amount: int) -> str:
    """A sentence for work that must borrow, and couldn't even if all that ran were other queues' own quota."""
    if amount <= queue.quota.get(flavor_resource, 0):
        return ""
    own_use = {
        peer: min(peer.used.get(flavor_resource, 0), peer.quota.get(flavor_resource, 0)) if peer is not queue else 0
        for peer in queue.tree.queues
    }
    with Hypothesis(cluster) as suppose:
        for peer, amount_used in own_use.items():
            suppose.charge(peer, {flavor_resource: amount_used - peer.used.get(flavor_resource, 0)})
        if queue.fits({flavor_resource: amount}):
            return ""
    in_units = partial(format_amount, flavor_resource[1])
    uses = listed(
        f"{peer.name} uses {in_units(used)} of its {in_units(peer.quota[flavor_resource])}"
        for peer, used in sorted(own_use.items(), key=lambda each: -each[1])
        if used > peer.kept.get(flavor_resource, 0)
    )
    return (
        f" It must borrow, and the owners' own use keeps it out: {uses}."
        " Owners go before borrowers, so it waits for as long as they use that much."
    )


def _beyond_nodes(cluster: Cluster, shape: Shape, option: FlavorOption) -> Iterator[str]:
    if shape.on_nodes and not could_ever_place(
        cluster, node_request := node_request_of(cluster, shape, option.flavors)
    ):
        yield outage(cluster, shape, node_request) or _too_much_for_nodes(cluster, node_request)


def _too_much_for_nodes(cluster: Cluster, node_request: NodeRequest) -> str:
    allowed = [node for node in cluster.nodes.by_name.values() if node.ready and node_request.allows(node)]
    cluster.meter.work += 100 + 2 * len(cluster.nodes.by_name) * len(node_request.kinds)
    if not allowed:
        faults = faults_in_words(ruled_out(cluster, node_request))
        return f"No node can take it: {faults}." if faults else "No node has joined."
    for bundle in node_request.distinct_bundles:
        for name, amount in bundle.items():
            largest = max(allowed, key=lambda node: node.capacity.get(name, 0))
            if (has := largest.capacity.get(name, 0)) < amount:
                return f"It asks for {format_amount(name, amount)} {name}, but {_largest(allowed, largest, name, has)}"
    if could_ever_place(cluster, node_request._replace(slot=None)):
        return f"It needs {len(node_request.bundles):,} slots at once, which the nodes that it may use don't have."
    nodes = "the one node" if len(allowed) == 1 else f"the {len(allowed)} nodes"
    return f"It asks for {_asked(node_request)}, which {nodes} that it may use couldn't hold even if empty."


def _largest(allowed: list[Node], largest: Node, name: str, has: int) -> str:
    if has:
        return f"the largest node ({largest.name}) has {format_amount(name, has)}."
    known = {resource for node in allowed for resource, amount in node.capacity.items() if amount}
    return (
        f"the nodes that it may use have none.{suggestion(name, known - {'cpu'} if name == GPU else known, cutoff=0.6)}"
    )


def _asked(node_request: NodeRequest) -> str:
    if len(node_request.bundles) == 1 and not node_request.kept:
        return format_amounts(node_request.bundles[0])
    kinds = {format_amounts(node_request.bundles[numbers[0]]): len(numbers) for numbers in node_request.kinds}
    beside = f" beside its bundles on {listed(node.name for node in node_request.kept)}" if node_request.kept else ""
    bundles = listed(
        f"{count:,} bundles ({kind} each)" if count > 1 else f"1 bundle ({kind})" for kind, count in kinds.items()
    )
    return f"{bundles}, placed as {node_request.strategy}{beside}"


def no_room(cluster: Cluster, shape: Shape, node_request: NodeRequest) -> Obstacle:
    """What keeps it off the nodes: too little room, or a node that is out of service, or both."""
    obstacle = _too_little_room(cluster, node_request)
    if text := outage(cluster, shape, node_request):
        if obstacle.pop("never", False):
            return {**obstacle, "text": text, "wakes": "that node's return to service"}
        obstacle["text"] += f" {text}"
    return obstacle


def _too_little_room(cluster: Cluster, node_request: NodeRequest) -> Obstacle:
    faults = ruled_out(cluster, node_request)
    obstacle: Obstacle = {"reason": "nodes", "text": "", "wakes": "", "selector": _labels(node_request)}
    obstacle["ruled_out"] = {fault.name: len(names) for fault, names in faults.items()}
    obstacle["ruled_out_text"] = faults_in_words(faults)
    reshaping, freeing = "a node that joins, grows or is uncordoned", "room that frees on such a node, or a new node"
    if node_request.pinned and node_request.preferred:
        obstacle["node"] = name = node_request.preferred.name
        reshaping, freeing = f"a change of {name}, or its uncordoning", f"room that frees on {name}"
    if not could_ever_place(cluster, node_request):
        return {**obstacle, "text": _too_much_for_nodes(cluster, node_request), "wakes": reshaping, "never": True}
    if can_place(cluster, node_request._replace(slot=None)):
        return {**obstacle, "text": NO_SLOT, "wakes": "the end of a task on such a node, or a new node"}
    nodes, names = (
        list(filter(node_request.could_use, cluster.nodes.by_name.values())),
        sorted(lacking_on_nodes(cluster, node_request)),
    )
    most = format_amounts({name: max(0, *(node.free.get(name, 0) for node in nodes)) for name in names})
    text = f"It needs {_asked(node_request)}; the most that is free on a node that could hold it is {most}."
    if GPU in names and any(left % MILLI for node in nodes for left in node.devices.values()):
        text += " Some of that is shares of different GPUs."
    grants = {number: cluster.grants[number] for node in nodes for number in node.grants}
    holders = holders_of(cluster, [grant for grant in grants.values() if grant.queue], names)
    return {**obstacle, "text": text, "wakes": freeing, "holders": holders}
