"""What follows when a time limit changes after its work was launched."""

from ...events import log
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant, Workload
from ..passes.current import Decider, Pass


def on_limit_changed(decider: Decider, workload: Workload) -> None:
    """Order a workload's nodes to keep to its new limit, and wake the work that counted on its old end."""
    triggers = decider.pass_.triggers
    for grant in (workload.grants or {}).values():
        for node in grant.nodes():
            _order_limit(decider, node, grant, workload)
        if grant.queue:
            triggers.order_changed.setdefault(grant.queue, decider.cause)  # Reserved starts follow from time limits.
    if workload.members:
        triggers.bundle_freed.setdefault(workload.id, decider.cause)  # The group may now end before a window.


def on_grant_renewed(pass_: Pass, fact: log.GrantRenewed) -> None:
    """Wake the work that counted on the grant's old end. External work has no node to tell."""
    decider = pass_.log_fact(fact)
    if queue := pass_.cluster.grants[fact["grant"]].queue:
        pass_.triggers.order_changed.setdefault(queue, decider.cause)


def resend_limits(decider: Decider, node: Node) -> None:
    """Order a node to keep to the limit of all that runs there, as it may have missed a change."""
    cluster = decider.cluster
    for grant in map(cluster.grants.__getitem__, node.grants):
        cluster.meter.work += 1 + len(grant.tasks) // 4
        for workload in filter(None, map(cluster.workloads.get, grant.indexes_by_workload())):
            _order_limit(decider, node, grant, workload)


def _order_limit(decider: Decider, node: Node, grant: Grant, workload: Workload) -> None:
    if grant.launched and not grant.stopped and (time_s := workload.shape.requirements.get("time_s")):
        decider.pass_.order(node, {"order": "limit", "grant": grant.id, "workload": workload.id, "time_s": time_s})
