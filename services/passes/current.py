"""The pass that is under way: what it has logged and will send, and the only two ways to log an event."""

from typing import Self, cast

from ...events.log import Decision, Event, Fact, workload_of
from ...events.orders import Order, StartOrder
from ...projections.fold import apply
from ...projections.state.cluster import Cluster, Pause
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant, Shape
from .agenda import Agenda
from .triggers import Triggers

RULES = 2  # Raise it with any change that could decide the same facts differently.
ADMISSIONS_IN_PASS = 500  # A pass pauses after this many, so that nothing else waits for it.

# The events about its workloads that a client is sent.
_MAILED = frozenset(
    {
        "task.started",
        "lease.returned",
        "task.ended",
        "task.requeued",
        "workload.ended",
        "bundle.committed",
        "bundle.returned",
    }
)
_LEAVE_THE_BOOKS_ALONE = frozenset({"workload.parked", "cohort.requeued"})


class Pass:
    """Each event is folded into `cluster` as it is logged. If the pass isn't committed, throw that state away."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster = cluster
        self.now = now
        self.events: list[Event] = []
        self.orders: dict[str, list[Order]] = {}  # By incarnation.
        self.mail: dict[str, list[Event]] = {}  # By client.
        self.environments: dict[str, dict[str, str]] = {}  # By workload.

        self.last_fact = 0  # Its `seq`, or 0 while none is logged.
        self.triggers = Triggers()
        self.agenda = Agenda(cluster, now)
        self.starts: dict[Grant, StartOrder] = {}  # The orders to which a lease's tasks can still be added.
        self.admissions = 0
        self.warnings: dict[Shape, str | None] = {}  # Why each submitted shape could never run, worked out once.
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

    @property
    def is_full(self) -> bool:
        """Whether it has done its share of work, and should leave the rest to the next pass."""
        return self.admissions >= ADMISSIONS_IN_PASS

    @property
    def next_seq(self) -> int:
        return self.cluster.seq + 1

    def log_fact(self, fact: Fact) -> "Decider":
        """Log a fact, and return the means to log what follows from it."""
        self._log(fact, cause=0)
        self.last_fact = self.cluster.seq
        return Decider(self, self.last_fact)

    def because_of(self, cause: int) -> "Decider":
        """The means to log what follows from an earlier fact, given its `seq`."""
        return Decider(self, cause)

    def order(self, node: Node, order: Order) -> None:
        if node.alive:
            self.orders.setdefault(node.incarnation, []).append(order)

    def _log(self, event: Event, cause: int) -> None:
        cluster = self.cluster
        logged = cast(Event, {"seq": cluster.seq + 1, "time": self.now, **event, "pass": self._first_seq})
        if cause:
            logged["cause"] = cause
        if logged["type"] in _MAILED and (workload_id := workload_of(logged)):
            workload = cluster.workloads.get(workload_id)
            if workload and workload.client:
                self.mail.setdefault(workload.client, []).append(logged)
        if logged["type"] not in _LEAVE_THE_BOOKS_ALONE:
            cluster.books_version = object()
        apply(cluster, logged)
        self.events.append(logged)


class Decider:
    """A pass, together with one fact. It logs decisions with that fact as their cause, so none can lack one."""

    __slots__ = ("_cause", "cluster", "pass_")

    def __init__(self, pass_: Pass, cause: int) -> None:
        self.pass_, self.cluster, self._cause = pass_, pass_.cluster, cause

    @property
    def cause(self) -> int:
        return self._cause

    def decide(self, decision: Decision) -> Self:
        self.pass_._log(decision, self._cause)
        return self

    def wake(self, shape: Shape) -> None:
        """Have a shape tried in this pass."""
        self.pass_.agenda.wake(shape, self._cause)
