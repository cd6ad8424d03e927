"""How long a task is waited for once its node is silent."""

from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Workload

MOST_PATIENCE_S = 600.0


def patience_bounds(cluster: Cluster, workload: Workload) -> tuple[float, float]:
    """The least and the most patience of a workload's tasks.

    Between the two, a task is waited for as long as it has run, so that waiting never costs more than restarting would.
    """
    timeout_s = cluster.node_timeout_s
    if "group" in workload.shape.requirements:  # It can't outlast its bundle.
        return patience_bounds(cluster, cluster.workloads[workload.shape.requirements["group"]])
    if workload.lost_after_s is not None:
        return (max(timeout_s, workload.lost_after_s),) * 2
    if workload.shape.kind in ("actor", "group"):  # Their callers wait meanwhile.
        return timeout_s, timeout_s
    most_s = max(timeout_s, MOST_PATIENCE_S)
    return timeout_s if workload.restarts else most_s, most_s
