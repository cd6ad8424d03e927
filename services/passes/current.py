"""The pass that is under way: what it has logged and will send, and the only two ways to log an event."""

from math import inf
from typing import Final, Self, cast

from ...events.ids import GrantId, WorkloadId
from ...events.log import Decision, Event, Fact, workload_of
from ...events.orders import Order, Receipt, StartOrder
from ...events.workload_specs import EnvironmentParts
from ...projections.fold import apply
from ...projections.state.cluster import Cluster, Pause, PendingEnding
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant, Shape, Workload
from .agenda import Agenda
from .triggers import Triggers

RULES = 2  # Raise it with any change that could decide the same facts differently.

# A pass pauses once it has reached one of these, so that nothing else waits for it and its commit stays small.
ADMISSIONS_IN_PASS = 500
ORDER_BYTES_IN_PASS = 4 << 20  # Of the programs and lines that its orders carry.
WORK_IN_STAGE = 100_000  # As `Meter` counts it. Taking in facts is one stage of a pass, and scheduling another.
_WORK_OF_EVENT = 12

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
        self.environments: dict[str | None, dict[str, EnvironmentParts]] = {}  # By owner and workload.

        self.last_fact = 0  # Its `seq`, or 0 while none is logged.
        self.triggers = Triggers()
        self.agenda = Agenda(cluster, now)
        self.starts: dict[Grant, StartOrder] = {}  # The orders to which a lease's tasks can still be added.
        self.admissions = 0
        self.order_bytes = 0
        self.turns = 0  # How many shapes it has tried.
        self.has_moved_work = False  # Whether scheduling has admitted, launched or ended any.
        self.intake_work = 0  # Of checking events. Replay doesn't do that, so no decision may depend on it.

        # What it has had to leave to the next pass, apart from its agenda.
        self.pending_endings: dict[WorkloadId, PendingEnding] = {}
        self.uncommitted_gangs: list[GrantId] = []
        self.has_unlaunched = False  # Whether grants that waited for exits now fit, and are yet to be launched.

        self.maybe_impossible: list[tuple[Workload, Receipt]] = []  # New workloads whose senders may need a warning.
        review_at = cluster.next_review()
        self.is_review_due = review_at is not None and review_at <= now
        cluster.waiting.reordered.clear()
        self._first_seq = cluster.seq + 1
        self._stage_began = cluster.meter.work
        # The size of the agenda that a paused pass left, which this one must shrink before it may pause in its turn.
        # It is infinite if there was no such pause, or once new events have added to the agenda.
        self._backlog: float = inf
        if cluster.paused:
            self._resume(cluster.paused)

    def _resume(self, pause: Pause) -> None:
        cluster = self.cluster
        for workload_id in pause.workloads:
            self.agenda.wake(cluster.workloads[workload_id].shape, pause.seq)
        for queue in filter(None, map(cluster.quotas.queues.get, pause.queues)):
            if pause.all_woken:
                self.agenda.queues[queue] = pause.seq
            else:
                self.agenda.wake_in_turn(queue, pause.seq)
        for node in filter(None, map(cluster.nodes.by_name.get, pause.nodes)):
            self.triggers.room_freed[node] = pause.seq
        self.uncommitted_gangs += pause.gangs
        if pause.all_woken:
            self._backlog = self.agenda.size

    def begin_scheduling(self) -> None:
        """Start the second stage, with a budget of its own, so that a busy inbox can't starve it."""
        if self._backlog < inf and self._has_news():
            self._backlog = inf
        self.has_moved_work = False
        self.renew_budget()

    def _has_news(self) -> bool:
        """Whether anything has happened, apart from going on from a pause."""
        return bool(len(self.events) > 1 or self.triggers or self.triggers.admitted or self.agenda.size > self._backlog)

    def renew_budget(self) -> None:
        self._stage_began = self.cluster.meter.work

    def has_spent(self, budgets: int = 1) -> bool:
        """Whether its orders have reached their limit of bytes, or this stage has used `budgets` times its work."""
        work = self.cluster.meter.work - self._stage_began
        return work >= budgets * WORK_IN_STAGE or self.order_bytes >= ORDER_BYTES_IN_PASS

    @property
    def takes_more_messages(self) -> bool:
        work = self.cluster.meter.work - self._stage_began
        return work + self.intake_work < WORK_IN_STAGE and self.order_bytes_left > 0

    @property
    def order_bytes_left(self) -> int:
        return ORDER_BYTES_IN_PASS - self.order_bytes

    @property
    def has_postponed(self) -> bool:
        return bool(
            self.pending_endings or self.cluster.pending_endings or self.uncommitted_gangs or self.has_unlaunched
        )

    @property
    def is_full(self) -> bool:
        """Whether it has done its share of work, and should leave the rest to the next pass.

        It isn't full before it has got somewhere: moved some work, or left less to try than it was left. Otherwise
        passes could pause at the same point for ever.
        """
        if self.admissions >= ADMISSIONS_IN_PASS:
            return True
        return self.has_spent() and (self.has_moved_work or (self.turns > 0 and self.agenda.size < self._backlog))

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
        cluster, kind = self.cluster, event["type"]
        logged = cast(Event, {"seq": cluster.seq + 1, "time": self.now, **event, "pass": self._first_seq})
        if cause:
            logged["cause"] = cause
        if kind in _MAILED and (workload_id := workload_of(logged)):
            workload = cluster.workloads.get(workload_id)
            if workload and workload.client:
                self.mail.setdefault(workload.client, []).append(logged)
        if kind not in _LEAVE_THE_BOOKS_ALONE:
            cluster.books_version = object()
        cluster.meter.work += _WORK_OF_EVENT
        apply(cluster, logged)
        self.events.append(logged)
        for unblocked in cluster.unblocked:
            cluster.meter.work += 1
            if unblocked.turn:
                self.agenda.wake(unblocked.shape, cause or cluster.seq)


class Decider:
    """A pass, together with one fact. It logs decisions with that fact as their cause, so none can lack one."""

    __slots__ = ("cause", "cluster", "pass_")

    def __init__(self, pass_: Pass, cause: int) -> None:
        self.pass_, self.cluster = pass_, pass_.cluster
        self.cause: Final = cause

    def decide(self, decision: Decision) -> Self:
        self.pass_._log(decision, self.cause)
        return self

    def wake(self, shape: Shape) -> None:
        """Have a shape tried in this pass."""
        self.pass_.agenda.wake(shape, self.cause)
