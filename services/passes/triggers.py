"""What a pass has changed that may help parked work. Each is kept with the fact that caused it."""

from ...events.ids import WorkloadId
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant, Queue, Workload


class Triggers:
    """Trees are named by a queue of theirs, since a change of quotas builds them anew."""

    def __init__(self) -> None:
        self.quota_freed: dict[Queue, int] = {}
        self.quotas_changed: dict[Queue, int] = {}
        self.room_freed: dict[Node, int] = {}
        self.node_changed: dict[Node, int] = {}
        self.bundle_freed: dict[WorkloadId, int] = {}  # By group.
        self.order_changed: dict[Queue, int] = {}
        self.admitted: dict[Queue, int] = {}
        self.shields_expired: dict[Queue, int] = {}

    def __bool__(self) -> bool:
        """Whether there is any but of admissions, which are acted on last."""
        return sum(map(len, vars(self).values())) > len(self.admitted)

    def released(self, grant: Grant, cause: int) -> None:
        """Call it while the grant still has its places."""
        if grant.queue:
            # A deleted queue leaves its tree with its last grant, and then no longer leads to it.
            for queue in grant.queue.tree.queues if grant.queue.deleted else (grant.queue,):
                self.quota_freed.setdefault(queue, cause)
            if None in grant.placements:  # Its reservation ends, though it may free no room.
                self.order_changed.setdefault(grant.queue, cause)
        for placement in filter(None, grant.placements):
            if placement.in_bundle is None:
                self.room_freed.setdefault(placement.node, cause)
            else:
                self.bundle_freed.setdefault(grant.shape.requirements["group"], cause)

    def leaving_line(self, workload: Workload, cause: int) -> None:
        """Call it while the workload is still in line, where it may hold others back."""
        shape, queue = workload.shape, workload.shape.queue
        if queue and workload.turn and shape.waiting.first() is workload:
            strict_head = queue.spec["strategy"] == "StrictFIFO" and queue.line.first() is shape
            if strict_head or queue.reserver is shape:
                self.order_changed.setdefault(queue, cause)

    def expire_shields(self, queue: Queue | None, cause: int) -> None:
        if queue and queue.tree.shielded_tasks:
            self.shields_expired.setdefault(queue, cause)
