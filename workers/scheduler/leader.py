"""One term of a leader: read a burst, have the core decide, commit."""

import gc
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ...events.codec import Position
from ...events.limits import NESTING
from ...events.log import LOG_FORMAT
from ...events.orders import Receipt, Reply
from ...projections.state.cluster import Cluster
from ...services.cycle.cycle import schedule
from ...services.intake.receive import receive, reject
from ...services.lifecycle.reactions import record_fact
from ...services.passes.current import RULES, Pass
from ..access.health import Load
from ..access.history import latest_state
from .commit import Commit
from .election import Term
from .inbox import Inbox, Message, is_too_deep
from .liveness import Watch

logger = logging.getLogger(__name__)

_SWEEP_S = 1.0
_PAUSE_AFTER_BUG_S = 10.0
_LARGE_STATE = 20_000  # Workloads. A full garbage collection of more would stall a pass.


class Clock:
    """Wall time at the term's start, and steady from then on. It never runs behind the log."""

    def __init__(self, not_before: float) -> None:
        self._offset_s = max(time.time(), not_before) - _steady_s()

    def now(self) -> float:
        return round(_steady_s() + self._offset_s, 3)


def _steady_s() -> float:
    """Unlike Linux's monotonic clock, this goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Leader:
    def __init__(self, term: Term, cluster: Cluster, position: Position) -> None:
        self.term = term
        self.cluster = cluster
        self.position = position
        self._clock = Clock(not_before=cluster.now)

    def lead(self, watch: Watch) -> NoReturn:
        """It ends with `Deposed`, or with an error of Redis."""
        inbox, clock = Inbox(self.term.link), self._clock
        started = {"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": self.term.scheduler}
        self._observe(clock.now(), [started])
        sweep_at = paused_until = 0.0
        while True:
            deadline = max(self.cluster.next_deadline() or sweep_at, paused_until)
            burst = inbox.take(block_s=min(deadline, sweep_at) - clock.now())
            now = clock.now()
            if now >= max(self.cluster.next_deadline() or float("inf"), paused_until):
                paused_until = self._observe(now, [{"type": "deadline.reached"}])
            if burst:
                self.serve(now, burst)
            if now >= sweep_at:
                facts, dismissed = watch.sweep(self.cluster)
                if (facts or dismissed) and now >= paused_until:
                    paused_until = self._observe(now, facts, dismissed)
                self._keep_collections_short()
                sweep_at = now + _SWEEP_S

    def serve(self, now: float, burst: Sequence[Message]) -> None:
        """If the core fails on a burst, find the message that it fails on by halves, and reject that."""
        if self._run_pass(now, messages=burst):
            return
        if half := len(burst) // 2:
            self.serve(now, burst[:half])
            self.serve(now, burst[half:])
            return
        fault = (
            f"The scheduler failed on inbox entry {burst[0].id.decode()}. That is a bug, and its log has the details."
        )
        self._commit(self._decide(now, messages=[burst[0]._replace(fault=fault)]))

    def _observe(self, now: float, facts: Sequence[Mapping[str, Any]], dismissed: Sequence[str] = ()) -> float:
        """Log the scheduler's own facts. Returns when it may log more, which is later if the core failed on these."""
        return now if self._run_pass(now, facts=facts, dismissed=dismissed) else now + _PAUSE_AFTER_BUG_S

    def _run_pass(self, now: float, **inputs: Any) -> bool:
        try:
            commit = self._decide(now, **inputs)
        except Exception:
            logger.exception("A pass failed. Its changes are dropped, and the state is rebuilt from the log.")
            self.cluster, self.position = latest_state(self.term.link)
            return False
        self._commit(commit)
        return True

    def _decide(
        self, now: float, messages: Sequence[Message] = (), facts: Sequence[Any] = (), dismissed: Sequence[str] = ()
    ) -> Commit:
        cluster = self.cluster
        pass_ = Pass(cluster, max(now, cluster.now))
        for fact in facts:
            record_fact(pass_, fact)
        receipts = [_take_in(pass_, message) for message in messages]
        schedule(pass_)

        commit = Commit(self.term, self.position, pass_.events, messages[-1].id if messages else b"0-0")
        for incarnation, orders in ({each: [{"order": "dismissed"}] for each in dismissed} | pass_.orders).items():
            commit.order(incarnation, orders, alive=incarnation in cluster.nodes.by_incarnation)
        # Replies go first: they tell a client the ids that its other mail speaks of.
        mail: dict[str, list[object]] = {}
        for message, its_receipts in zip(messages, receipts, strict=True):
            if message.reply_number is not None:
                reply = Reply(type="reply", number=message.reply_number, receipts=its_receipts)
                mail.setdefault(message.sender, []).append(reply)
        for sender in mail | pass_.mail:
            commit.mail(sender, [*mail.get(sender, ()), *pass_.mail.get(sender, ())])
        if pass_.environments:
            commit.store_environments(pass_.environments)
        commit.store_load(Load(len(cluster.workloads), len(cluster.grants)))
        return commit

    def _commit(self, commit: Commit) -> None:
        commit.send()
        self.position = commit.position

    def _keep_collections_short(self) -> None:
        """Hide a large state from the collector, a second's worth at a time, until it is small again."""
        if len(self.cluster.workloads) > _LARGE_STATE:
            gc.collect(1)
            gc.freeze()
        else:
            gc.unfreeze()


def _take_in(pass_: Pass, message: Message) -> list[Receipt]:
    if message.fault is not None:
        return [reject(pass_, message.fault)] * max(1, len(message.events))
    too_deep = f"An event may nest lists and objects {NESTING} deep, and this one nests deeper."
    return [
        reject(pass_, too_deep) if is_too_deep(event) else receive(pass_, [event], message.sender)[0]
        for event in message.events
    ]
