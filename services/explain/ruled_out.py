"""Why each node can't take some work now."""

from collections.abc import Mapping
from typing import NamedTuple

from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ..placement.constraints import unmatched_key, untolerated
from ..placement.place import NodeRequest
from .findings import listed


class NodeFault(NamedTuple):
    name: str  # As a key of `Obstacle.ruled_out`.
    of_one: str  # What is said of one node,
    of_several: str  # and of several.


def _being(name: str, words: str | None = None) -> NodeFault:
    return NodeFault(name, f"is {words or name}", f"are {words or name}")


_NOT_ITS_NODE = _being("not its node")
_BUSY = NodeFault("busy", "has too little free", "have too little free")
_OUT_OF_SLOTS = NodeFault("out of slots", "runs as many tasks as it may", "run as many tasks as they may")

RuledOut = Mapping[NodeFault, list[str]]  # The names of the nodes, by the first fault that each has.


def ruled_out(cluster: Cluster, node_request: NodeRequest) -> RuledOut:
    found: dict[NodeFault, list[str]] = {}
    for node in cluster.nodes.by_name.values():
        if fault := _first_fault(node, node_request):
            found.setdefault(fault, []).append(node.name)
    return found


def faults_in_words(nodes: RuledOut) -> str:
    """Such as `n1 is cordoned; n2 and n3 lack the label gpu=a100`. If the work names its node, only that is told."""
    clauses = [
        f"{listed(names)} {fault.of_one if len(names) == 1 else fault.of_several}"
        for fault, names in nodes.items()
        if fault != _NOT_ITS_NODE
    ]
    return ("it may run only on its own node, and " if clauses and _NOT_ITS_NODE in nodes else "") + "; ".join(clauses)


def _first_fault(node: Node, node_request: NodeRequest) -> NodeFault | None:
    if node_request.pinned and node is not node_request.preferred:
        return _NOT_ITS_NODE
    if not node.ready:
        return _being(node.state)
    if not node.can_run_as(node_request.owner):
        name = f"only for {node.only_for}"
        return NodeFault(name, f"is {name}, as its worker isn't root", f"are {name}, as their workers aren't root")
    if node.name in node_request.shunned:
        words = f"can't find the Unix account of {node_request.owner}"
        return NodeFault(f"without the account {node_request.owner}", words, words)
    if node.is_due_before(node_request.needed_until):
        return _being("due for maintenance")
    if key := unmatched_key(node_request.selector, node.labels):
        label = f"{key}={'|'.join(node_request.selector[key])}"
        return NodeFault(f"without {label}", f"lacks the label {label}", f"lack the label {label}")
    if taint := untolerated(node.taints, node_request.tolerations):
        words = f"the taint {taint['key']}, which it doesn't tolerate"
        return NodeFault(f"tainted {taint['key']}", f"has {words}", f"have {words}")
    if not any(map(node.could_hold, node_request.distinct_bundles)):
        return _being("too small", "too small for it")
    if not any(map(node.fits, node_request.distinct_bundles)):
        return _BUSY
    return None if node.free_slots(node_request.slot) > 0 else _OUT_OF_SLOTS
