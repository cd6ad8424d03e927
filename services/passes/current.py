"""One scheduling pass: the events that it logs, and what it sends."""

from typing import Any

from ...events.log import Event
from ...events.orders import Order, StartOrder
from ...projections.fold import apply
from ...projections.state.cluster import Cluster, Pause
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant, Shape
from .agenda import Agenda
from .triggers import Triggers

RULES = 1  # Raise it with any change that could decide the same facts differently.
ADMISSIONS_IN_PASS = 500  # A pass pauses after this many, so that nothing else waits for it.

_MAILED = frozenset({"task.ended", "task.requeued", "workload.ended", "bundle.committed", "bundle.returned"})


class Pass:
    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster = cluster
        self.now = now
        self.events: list[Event] = []
        self.orders: dict[str, list[Order]] = {}  # By incarnation.
        self.mail: dict[str, list[Event]] = {}  # By client.
        self.environments: dict[str, dict[str, str]] = {}  # By workload.

        self.cause = 0  # The fact that the next decision follows from.
        self.triggers = Triggers()
        self.agenda = Agenda(cluster, now)
        self.starts: dict[Grant, StartOrder] = {}  # The orders that a lease can still be added to.
        self.admissions = 0
        self.warnings: dict[Shape, str | None] = {}
        self._first_seq = cluster.seq + 1
        if cluster.paused:
            self._resume(cluster.paused)

    def _resume(self, pause: Pause) -> None:
        cluster = self.cluster
        for workload_id in pause.workloads:
            self.agenda.wake(cluster.workloads[workload_id].shape, pause.seq)
        for queue in filter(None, map(cluster.quotas.queues.get, pause.queues)):
            self.agenda.wake_in_turn(queue, pause.seq)
        for node in filter(None, map(cluster.nodes.by_name.get, pause.nodes)):
            self.triggers.room_freed[node] = pause.seq

    def record(self, event: Event) -> Any:
        """Log an event and fold it. It is a decision if a fact is being followed up, and else that fact."""
        cluster = self.cluster
        logged: Any = {"seq": cluster.seq + 1, "time": self.now, **event, "pass": self._first_seq}
        if self.cause:
            logged["cause"] = self.cause
        else:
            self.cause = logged["seq"]
        if logged["type"] in _MAILED:
            workload = cluster.workloads.get(logged["workload"])
            if workload and workload.client:
                self.mail.setdefault(workload.client, []).append(logged)
        apply(cluster, logged)
        self.events.append(logged)
        return logged

    def order(self, node: Node, order: Order) -> None:
        if node.alive:
            self.orders.setdefault(node.incarnation, []).append(order)
