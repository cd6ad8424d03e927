"""Which events are about a job, a node, a queue, or the jobs that have some labels."""

from collections.abc import Collection, Mapping

from ...events.ids import GrantId
from ...events.log import Event
from ..state.cluster import Cluster
from .records import has_labels


class Selection:
    """A filter on events.

    Most events name only a workload or a grant, so it remembers which of those are on the node, are in the queue or
    have the labels. It must therefore be shown every event that follows the state `cluster`, in order.
    """

    def __init__(
        self,
        cluster: Cluster,
        workload: str | None,
        node: str | None,
        queue: str | None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._workload, self._node, self._queue, self._labels = workload, node, queue, labels or {}
        self._labelled = {each.id for each in cluster.workloads.values() if labels and has_labels(each.labels, labels)}
        on_node = cluster.nodes.by_name.get(node or "")
        self._grants_on_node = set(on_node.grants if on_node else ())
        self._queue_behind = {name: local["queue"] for name, local in cluster.quotas.local_queues.items()}
        unfinished = cluster.workloads.values() if queue else ()
        self._in_queue = {each.id for each in unfinished if self._leads_here(each.shape.requirements["queue"])}
        exiting = cluster.exiting.values()  # Their jobs may have ended, and still have events to come.
        self._in_queue |= {each.workload for each in exiting if self._leads_here(each.shape.requirements["queue"])}

    def includes(self, event: Event) -> bool:
        on_node = not self._node or self._is_about_node(event)
        in_queue = not self._queue or self._is_about_queue(event)
        labelled = not self._labels or self._is_about_labelled(event)
        return on_node and in_queue and labelled and (not self._workload or self._workload in _workloads_of(event))

    def _is_about_labelled(self, event: Event) -> bool:
        if event["type"] == "workload.submitted" and has_labels(event.get("labels"), self._labels):
            self._labelled.add(event["workload"])
        return not self._labelled.isdisjoint(_workloads_of(event))

    def _is_about_node(self, event: Event) -> bool:
        if (node := event.get("node")) is not None:
            return node == self._node
        if (
            event["type"] == "workload.admitted"
            or event["type"] == "bundle.placed"
            or event["type"] == "grant.reinstated"
        ):
            grant = GrantId(event["seq"]) if event["type"] == "workload.admitted" else event["grant"]
            if any(spot["node"] == self._node for spot in event["spots"]):
                self._grants_on_node.add(grant)
        return event.get("grant", event["seq"]) in self._grants_on_node

    def _is_about_queue(self, event: Event) -> bool:
        match event["type"]:
            case "quotas.applied":
                local_queues = event.get("local_queues", {})
                self._queue_behind |= {name: local["queue"] for name, local in local_queues.items()}
                return any(map(self._leads_here, [*event.get("queues", ()), *local_queues]))
            case "quotas.deleted":
                return event["kind"] in ("queues", "local_queues") and self._leads_here(event["name"])
            case "cohort.requeued":
                return event["cohort"] == self._queue  # A queue with no cohort is the root of its own tree.
            case "workload.submitted" | "workload.admitted" if self._leads_here(event["queue"]):
                self._in_queue.add(event["workload"])
        return not self._in_queue.isdisjoint(_workloads_of(event))

    def _leads_here(self, name: str) -> bool:
        """Whether a name is the selected queue, or a LocalQueue of it."""
        return self._queue is not None and self._queue in (name, self._queue_behind.get(name))


def _workloads_of(event: Event) -> Collection[object]:
    """The ids of the workloads that an event is about. A preemption is about its victim and its preemptor."""
    match event["type"]:
        case "workload.preempted":
            return event["workload"], event["by"]
        case "lease.extended":
            return event["tasks"]
    return [event.get("workload")]
