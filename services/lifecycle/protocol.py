"""Workers whose version can't work with the scheduler's. See `orders.NODE_PROTOCOL`."""

from ...events import log
from ...events.orders import NODE_PROTOCOL
from ...projections.state.cluster import Cluster


def cordons_of_other_versions(cluster: Cluster) -> list[log.Fact]:
    """Cordon the nodes whose workers joined a scheduler of another version. What runs on them goes on."""
    return [
        {
            "type": "node.cordoned",
            "node": node.name,
            "by": "node",
            "reason": mismatch_text(node.protocol),
            "drain": False,
        }
        for node in cluster.nodes.by_incarnation.values()
        if node.protocol != NODE_PROTOCOL and "node" not in node.cordons
    ]


def mismatch_text(protocol: int) -> str:
    """Tell the operator that a worker has this other protocol, and which side to upgrade."""
    older = "worker" if protocol < NODE_PROTOCOL else "scheduler"
    return (
        f"Its worker speaks protocol {protocol} and the scheduler {NODE_PROTOCOL}, so they can't work together. "
        f"Upgrade the {older}'s cohortq, and restart it."
    )
