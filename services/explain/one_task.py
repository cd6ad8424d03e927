"""Why one task of an array waits."""

from ...events.ids import WorkloadId
from ...projections.state.cluster import Cluster
from .explain import Explanation, explain
from .obstacles import dependency_obstacle


def explain_task(cluster: Cluster, workload_id: WorkloadId, index: int) -> Explanation:
    """A task that isn't blocked by dependencies of its own waits for what the array's next task does."""
    workload, array = cluster.workloads.get(workload_id), cluster.array_of(workload_id)
    if array is None:
        return explain(cluster, workload_id)
    if workload is None or not workload.unfinished_among([index]):
        return {"reason": None, "text": f"It has ended: {array.outcome_of(index)}.", "obstacles": []}
    if index in workload.granted_indexes():
        text = "It is running." if workload.milestone_of(index) else "It is admitted, and yet to start."
        return {"reason": None, "text": text, "obstacles": []}
    explanation = explain(cluster, workload_id)
    if workload.blocked and workload.blocked.holds(index):
        others = (each for each in explanation["obstacles"] if each["reason"] in ("held", "begin"))
        found = [dependency_obstacle(cluster, workload, index), *others]
        return {"reason": "dependency", "text": " ".join(each["text"] for each in found), "obstacles": found}
    if ahead := workload.unstarted.count_before(index):
        explanation["text"] += f" {ahead:,} of the array's tasks start{'s' * (ahead == 1)} before it."
    return explanation
