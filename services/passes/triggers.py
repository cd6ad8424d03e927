"""The changes that a pass has made which may help parked work. `cycle/wakeups.py` says what each one wakes."""

from ...events.ids import WorkloadId
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant, Queue, Workload


class Triggers:
    """Each change is kept with the `seq` of the first fact that caused it.

    A change to a whole tree is kept under one of its queues, because a change of quotas builds the trees anew.
    """

    def __init__(self) -> None:
        self.quota_freed: dict[Queue, int] = {}
        self.user_freed: dict[tuple[Queue, str], int] = {}  # Only where some of that user's work is at `per_user`.
        self.quotas_changed: dict[Queue, int] = {}
        self.room_freed: dict[Node, int] = {}
        self.node_changed: dict[Node, int] = {}
        self.bundle_freed: dict[WorkloadId, int] = {}  # By group.
        self.order_changed: dict[Queue, int] = {}  # Its StrictFIFO head or its reservation has changed.
        self.admitted: dict[Queue, int] = {}  # It has a new grant, or one that may be a victim from now on.
        self.shields_expired: dict[Queue, int] = {}  # See `Tree.shielded_tasks`.

    def __bool__(self) -> bool:
        """Whether there is any change other than admissions, which are acted on only once all else rests."""
        return bool(
            self.quota_freed
            or self.user_freed
            or self.quotas_changed
            or self.room_freed
            or self.node_changed
            or self.bundle_freed
            or self.order_changed
            or self.shields_expired
        )

    def released(self, grant: Grant, cause: int) -> None:
        """Note that a grant's quota and room are freed. Call it while the grant still has its placements."""
        if grant.queue:
            # A deleted queue leaves its tree with its last grant, so the change is noted under its peers too.
            for queue in grant.queue.tree.queues if grant.queue.deleted else (grant.queue,):
                self.quota_freed.setdefault(queue, cause)
            if grant.queue.at_user_limit:
                self.may_free_user(grant.queue, grant.shape.user, cause)
            if None in grant.placements:  # A group with lost bundles had a reservation for them, which ends too.
                self.order_changed.setdefault(grant.queue, cause)
        for placement in filter(None, grant.placements):
            if placement.in_bundle is None or placement.node.slots:  # Work in a group takes a slot of its node.
                self.room_freed.setdefault(placement.node, cause)
            if placement.in_bundle is not None:
                self.bundle_freed.setdefault(grant.shape.requirements["group"], cause)

    def may_free_user(self, queue: Queue, user: str, cause: int) -> None:
        """Note a change of what a user holds in a queue, or of which of their jobs claims part of `per_user`."""
        if user in queue.at_user_limit:
            self.user_freed.setdefault((queue, user), cause)

    def left_deleted_queue(self, queue: Queue, cause: int) -> None:
        """Note that a deleted queue has one grant less. With the last it goes, and so do the limits that it set."""
        if not (queue.grants or queue.exiting):
            for peer in queue.tree.queues:
                self.quotas_changed.setdefault(peer, cause)

    def leaving_line(self, workload: Workload, cause: int) -> None:
        """Note that a workload which may hold others back is about to move. Call it while it is still in line."""
        shape, queue = workload.shape, workload.shape.queue
        if queue and workload.turn and shape.waiting.first() is workload:
            strict_head = queue.spec["strategy"] == "StrictFIFO" and queue.line and queue.line.first() is shape
            if strict_head or queue.reserver is shape:
                self.order_changed.setdefault(queue, cause)

    def expire_shields(self, queue: Queue | None, cause: int) -> None:
        """Note an event from outside in a queue's tree, after which its earlier victims can be preempted again."""
        if queue and queue.tree.shielded_tasks:
            self.shields_expired.setdefault(queue, cause)
