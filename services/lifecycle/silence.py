"""Nodes that fall silent.

A silent node is first unreachable: it gets no new work, and each of its grants is awaited until its patience ends. Once
it has none left, the node is dead. Dead or not, it may be heard again, and `welcome.py` says what it keeps then.
"""

from collections.abc import Iterable, Iterator

from ...events import log
from ...events.orders import NODE_PROTOCOL
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Decider, Pass
from .losses import grants_on, lose
from .patience import patience_bounds

PINNED_WAIT_TIMEOUTS = 3  # A node's death fails the work that is pinned to it for good, so a short stall mustn't count.


def facts_of_silence(cluster: Cluster, now: float, unheard: Iterable[str], heard: Iterable[str]) -> list[log.Fact]:
    """The facts that follow from which incarnations were silent for the node timeout, and which were heard lately."""
    nodes, returned = cluster.nodes, sorted(cluster.nodes.silent.keys() & heard)
    facts: list[log.Fact] = [{"type": "node.reachable", "node": nodes.silent[each].name} for each in returned]
    for node in map(nodes.by_incarnation.__getitem__, unheard):
        can_return = node.protocol == NODE_PROTOCOL
        if can_return:
            facts.append({"type": "node.unreachable", "node": node.name, "silent_s": cluster.node_timeout_s})
        if not (can_return and (node.grants or _has_pinned_work(cluster, node))):
            facts.append(_death(node, cluster.node_timeout_s))
    for node in nodes.silent.values():
        if node.alive and node.incarnation not in returned and not any(_awaited_on(cluster, node)):
            assert node.silent_since is not None
            silent_s = now - node.silent_since
            if silent_s >= PINNED_WAIT_TIMEOUTS * cluster.node_timeout_s or not _has_pinned_work(cluster, node):
                facts.append(_death(node, silent_s))
    return facts


def _has_pinned_work(cluster: Cluster, node: Node) -> bool:
    shapes = cluster.waiting.preferring.get(node.name, ())
    return any(not shape.requirements["affinity"]["spill_on_failure"] for shape in shapes)


def _death(node: Node, silent_s: float) -> log.NodeLost:
    return {"type": "node.lost", "node": node.name, "reason": f"it was silent for {format_duration(silent_s)}"}


def _awaited_on(cluster: Cluster, node: Node) -> Iterator[Grant]:
    return (grant for grant in map(cluster.grants.__getitem__, node.grants) if node in grant.silent_nodes())


def on_node_unreachable(pass_: Pass, fact: log.NodeUnreachable) -> None:
    """Await what runs on the node, or lose it if its patience has ended already. Send back what hadn't started."""
    cluster, decider = pass_.cluster, pass_.log_fact(fact)
    node = cluster.nodes.by_name[fact["node"]]
    pass_.triggers.node_changed.setdefault(node, decider.cause)
    for grant in grants_on(cluster, node):
        await_or_lose(decider, grant)


def await_or_lose(decider: Decider, grant: Grant) -> None:
    """Give up what a grant has on each silent node whose patience has ended, and await the next of the others.

    A wait that is under way is never cut short, as a new term may have made it longer than the patience.
    """
    cluster = decider.cluster
    for silent_since, _, node in sorted((node.silent_since or 0, node.number, node) for node in grant.silent_nodes()):
        if grant.id not in cluster.grants:
            return
        until = round(silent_since + _patience_s(cluster, grant, silent_since), 3)
        if until > max(round(cluster.now, 3), grant.awaited_until or 0):
            _await(decider, grant, node, until)
        if grant.awaited_until is not None and not grant.stopped:
            return
        lose(decider, grant, node, _silence_of(cluster, node))


def _patience_s(cluster: Cluster, grant: Grant, silent_since: float) -> float:
    """How long a grant is waited for. Not at all if it hasn't begun, or if nothing of it is wanted any more."""
    workload_id = next(iter(grant.indexes_by_workload("granted", "started")), None)
    if workload_id is None or grant.stopped or not (grant.launched or grant.bundles_in("committed")):
        return 0
    least_s, most_s = patience_bounds(cluster, cluster.workloads[workload_id])
    return min(max(silent_since - grant.admitted_at, least_s), most_s)


def _await(decider: Decider, grant: Grant, node: Node, until: float) -> None:
    decider.decide(
        {
            "type": "grant.awaited",
            "grant": grant.id,
            "workload": grant.workload,
            "node": node.name,
            "until": until,
        }
    )


def _silence_of(cluster: Cluster, node: Node) -> str:
    assert node.silent_since is not None
    return f"Node {node.name} was lost: it was silent for {format_duration(cluster.now - node.silent_since)}."


def on_term_started(pass_: Pass, fact: log.TermStarted) -> None:
    """Give each silent node a whole timeout more, as it may have come back while no scheduler listened."""
    has_new_rules = fact["rules"] != pass_.cluster.rules
    cluster, decider = pass_.cluster, pass_.log_fact(fact)
    for shape in cluster.shapes.values() if has_new_rules else ():  # Those may let in what the old ones parked.
        decider.wake(shape)
    earliest = round(cluster.now + cluster.node_timeout_s, 3)
    for node in sorted(cluster.nodes.silent.values(), key=lambda node: node.number):
        for grant in _awaited_on(cluster, node):
            if not grant.stopped and (grant.awaited_until or 0) < earliest:
                _await(decider, grant, node, earliest)
