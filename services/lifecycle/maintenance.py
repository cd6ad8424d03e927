"""What follows when a maintenance window is planned or cancelled, and when it begins or ends."""

from collections.abc import Iterator

from ...events import log
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Decider, Pass
from .nodes import vacate, wake_work_for


def on_windows_changed(pass_: Pass, fact: log.MaintenancePlanned | log.MaintenanceCancelled) -> None:
    follow_windows(pass_.log_fact(fact), pass_.cluster.nodes.by_name[fact["node"]])


def follow_windows(decider: Decider, node: Node) -> None:
    """Begin and end a node's windows as the time says. One that passed while no scheduler ran drains nothing."""
    now = decider.pass_.now
    while node.windows and node.windows[0].ends_at <= now:
        decider.decide({"type": "node.maintenance_ended", "node": node.name})
    if node.windows and node.windows[0].starts_at <= now and not node.in_maintenance:
        decider.decide({"type": "node.maintenance_began", "node": node.name})
        vacate(decider, node, drain=True, spared=set(_timed_to_end_before(decider.cluster, node)))
    wake_work_for(decider, node)
    review_reservations(decider)


def _timed_to_end_before(cluster: Cluster, node: Node) -> Iterator[Grant]:
    """The grants on a node whose time limit, counted from their admission, ends by its first window's start.

    One may still run, as a process starts a little after its admission. Its own limit is about to end it.
    """
    for grant in map(cluster.grants.__getitem__, node.grants):
        if grant.ends_at is not None and grant.admitted_at + grant.shape.lead_s <= node.windows[0].starts_at:
            yield grant


def review_reservations(decider: Decider) -> None:
    """Try again the shapes that hold a reservation, and those held back for them, as windows may rule out its nodes."""
    queues = decider.cluster.quotas.queues.values()
    decider.cluster.meter.work += len(queues) // 4
    for queue in queues:
        if queue.reserver:
            decider.wake(queue.reserver)
            decider.pass_.triggers.order_changed.setdefault(queue, decider.cause)
