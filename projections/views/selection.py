"""Which events are about a job, a node or a queue."""

from typing import Any

from ...events.log import Event
from ..state.cluster import Cluster


class Selection:
    """It must see every event after the cluster's, as most name only a workload or a grant."""

    def __init__(self, cluster: Cluster, workload: str | None, node: str | None, queue: str | None) -> None:
        self._workload, self._node, self._queue = workload, node, queue
        on_node = cluster.nodes.by_name.get(node or "")
        self._grants_on_node = set(on_node.grants if on_node else ())
        self._queue_behind = {name: local["queue"] for name, local in cluster.quotas.local_queues.items()}
        unfinished = cluster.workloads.values() if queue else ()
        self._in_queue = {each.id for each in unfinished if self._leads_here(each.shape.requirements["queue"])}

    def includes(self, event: Event) -> bool:
        on_node = not self._node or self._is_about_node(event)
        in_queue = not self._queue or self._is_about_queue(event)
        return on_node and in_queue and (not self._workload or self._workload in _workloads_of(event))

    def _is_about_node(self, event: Any) -> bool:
        if "node" in event:
            return bool(event["node"] == self._node)
        if any(spot["node"] == self._node for spot in event.get("spots", ())):
            self._grants_on_node.add(event.get("grant", event["seq"]))
        return event.get("grant", event["seq"]) in self._grants_on_node

    def _is_about_queue(self, event: Any) -> bool:
        if event["type"] == "quotas.applied":
            local_queues = event.get("local_queues", {})
            self._queue_behind |= {name: local["queue"] for name, local in local_queues.items()}
            return any(map(self._leads_here, [*event.get("queues", ()), *local_queues]))
        if event["type"] == "quotas.deleted":
            return event["kind"] in ("queues", "local_queues") and self._leads_here(event["name"])
        if "queue" in event and self._leads_here(event["queue"]):
            self._in_queue.add(event["workload"])
        return event.get("cohort") == self._queue or not self._in_queue.isdisjoint(_workloads_of(event))

    def _leads_here(self, name: str) -> bool:
        return self._queue is not None and self._queue in (name, self._queue_behind.get(name))


def _workloads_of(event: Any) -> list[str | None]:
    """A preemption is about its victim and its preemptor."""
    preemptor = event.get("by") if event["type"] == "workload.preempted" else None
    return [event.get("workload"), preemptor, *event.get("tasks", ())]
