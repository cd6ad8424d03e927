"""One term of a leader: read a burst, have the core decide, commit."""

import gc
import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from math import inf
from typing import NoReturn

from ...events.codec import Position
from ...events.log import LOG_FORMAT, Fact, TermStarted
from ...events.orders import Order, Reply
from ...events.users import owner_of_sender
from ...projections.state.cluster import Cluster
from ...services.lifecycle.protocol import cordons_of_other_versions
from ...services.passes.current import RULES
from ...services.scheduler import run_pass
from ..access.health import Load
from ..access.history import latest_state
from .accounts import Accounts
from .active_users import ActiveUsers
from .commit import Commit
from .election import Term
from .inbox import InboxEntry, Inboxes, consumed_by
from .liveness import Watch

logger = logging.getLogger(__name__)

_SWEEP_S = 1.0
_LAG_IGNORED_S = 3.0  # How far the inbox may lag for the silent to be declared gone.
_PAUSE_AFTER_BUG_S = 10.0
_LARGE_STATE = 20_000  # Workloads. A full garbage collection of more would stall a pass.


class Clock:
    """Wall time at the term's start, and steady from then on. It never runs behind the log."""

    def __init__(self, not_before: float) -> None:
        self._offset_s = max(time.time(), not_before) - _steady_s()

    def now(self) -> float:
        return round(_steady_s() + self._offset_s, 3)


def _steady_s() -> float:
    """Seconds on a clock that never jumps. Unlike Linux's monotonic clock, it runs while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Leader:
    """Runs the passes of one term. `cluster` is the state at `position`, the last event that it committed."""

    def __init__(self, term: Term, cluster: Cluster, position: Position, shares: bool = False) -> None:
        """With `shares`, it makes the cluster a shared one, if it isn't already."""
        self.term = term
        self.cluster = cluster
        self.position = position
        self._clock = Clock(not_before=cluster.now)
        self._observes_from = 0.0
        self._accounts = Accounts(term.link) if shares or cluster.shared else None

    def lead(self, watch: Watch) -> NoReturn:
        """Run passes until this scheduler is deposed or Redis fails, both of which raise."""
        started: TermStarted = {
            "type": "term.started",
            "format": LOG_FORMAT,
            "rules": RULES,
            "scheduler": self.term.scheduler,
            "node_timeout_s": watch.node_timeout_s,
        }
        if self._accounts:
            started["shared"] = True
        self._observe(self._clock.now(), facts=[started, *cordons_of_other_versions(self.cluster)])
        with ActiveUsers(self.term.link) if self._accounts else nullcontext() as active_users:
            self._serve_inboxes(watch, active_users)

    def _serve_inboxes(self, watch: Watch, active_users: ActiveUsers | None) -> NoReturn:
        inboxes, clock, sweep_at = Inboxes(self.term.link), self._clock, 0.0
        while True:
            deadline = max(self.cluster.next_deadline() or sweep_at, self._observes_from)
            users = active_users.among(self.cluster.users) if active_users else ()
            burst = inboxes.take(min(deadline, sweep_at) - clock.now(), users)
            if active_users:
                active_users.note(consumed_by(burst))
            now = clock.now()
            may_observe, heard_until = now >= self._observes_from, min(now, inboxes.taken_until)
            if burst or (may_observe and now >= (self.cluster.next_deadline() or inf)):
                self.serve(now, burst, heard_until if may_observe else None)
            if now >= sweep_at:
                facts, dismissed = watch.sweep(self.cluster, now)
                # While the inbox lags, what a silent node or client said last may still be unread.
                if (facts or dismissed) and may_observe and heard_until > now - _LAG_IGNORED_S:
                    self._observe(now, facts=facts, dismissed=dismissed)
                if self._accounts:
                    self._accounts.sweep(inboxes.backlogged)
                self._keep_collections_short()
                sweep_at = now + _SWEEP_S

    def serve(self, now: float, burst: Sequence[InboxEntry], heard_until: float | None = None) -> None:
        """Run and commit passes until a burst is taken.

        If the core fails, find the entry to blame by halves, and reject it.
        """
        while (taken := self._try_pass(now, burst, heard_until)) is not None:
            if not (burst := burst[taken:]):
                return
        if heard_until is not None:  # The deadlines may be to blame, and no entry.
            self.serve(now, burst)
            self._observe(now, heard_until=heard_until)
        elif half := len(burst) // 2:
            self.serve(now, burst[:half])
            self.serve(now, burst[half:])
        elif burst:
            [entry] = burst
            fault = (
                f"The scheduler failed on inbox entry {entry.id.decode()}. That is a bug, and its log has the details."
            )
            self._commit(self._decide(now, [entry._replace(message=entry.message._replace(fault=fault))])[0])

    def _observe(
        self, now: float, heard_until: float | None = None, facts: Sequence[Fact] = (), dismissed: Sequence[str] = ()
    ) -> None:
        """Log the scheduler's own facts. If the core fails on them, no more are tried for a while."""
        if self._try_pass(now, (), heard_until, facts, dismissed) is None:
            self._observes_from = now + _PAUSE_AFTER_BUG_S

    def _try_pass(
        self,
        now: float,
        burst: Sequence[InboxEntry],
        heard_until: float | None,
        facts: Sequence[Fact] = (),
        dismissed: Sequence[str] = (),
    ) -> int | None:
        """How many entries of the burst the pass took, or None if it failed."""
        try:
            commit, taken = self._decide(now, burst, heard_until, facts, dismissed)
        except Exception:
            logger.exception("A pass failed. Its changes are dropped, and the state is rebuilt from the log.")
            self.cluster, self.position = latest_state(self.term.link)
            return None
        self._commit(commit)
        return taken

    def _decide(
        self,
        now: float,
        burst: Sequence[InboxEntry],
        heard_until: float | None = None,
        facts: Sequence[Fact] = (),
        dismissed: Sequence[str] = (),
    ) -> tuple[Commit, int]:
        cluster = self.cluster
        messages = [entry.message for entry in burst]
        outputs = run_pass(cluster, now, messages, heard_until=heard_until, facts=facts, bounded_intake=True)
        burst = burst[: len(outputs.receipts)]

        commit = Commit(self.term, self.position, outputs.events, consumed_by(burst))
        dismissals: dict[str, list[Order]] = {each: [{"order": "dismissed"}] for each in dismissed}
        for incarnation, orders in (dismissals | outputs.orders).items():
            commit.order(incarnation, orders, alive=incarnation in cluster.nodes.by_incarnation)
        # Replies go first: they tell a client the ids that its other mail speaks of.
        mail: dict[str, list[object]] = {}
        for entry, receipts in zip(burst, outputs.receipts, strict=True):
            if entry.reply_number is not None:
                reply = Reply(type="reply", number=entry.reply_number, receipts=receipts)
                mail.setdefault(self._mailbox(entry.message.sender, entry.message.account), []).append(reply)
        for client, events in outputs.mail.items():
            mail.setdefault(self._mailbox(client), []).extend(events)
        for mailbox, letters in mail.items():
            commit.mail(mailbox, letters)
        if outputs.environments:
            commit.store_environments(outputs.environments)
        commit.store_load(Load(len(cluster.workloads), len(cluster.grants)))
        return commit, len(burst)

    def _mailbox(self, sender: str, account: str | None = None) -> str:
        """Where a sender reads its mail. Only an admin is believed to be a sender that is another user's."""
        is_believed = account is None or self.cluster.is_admin(account)
        owner = owner_of_sender(sender) if is_believed else None
        return self.term.link.keys.of(owner or account).mailbox(sender)

    def _commit(self, commit: Commit) -> None:
        for command in self._accounts.follow(self.cluster, commit.events) if self._accounts else ():
            commit.write(*command)
        commit.send()
        self.position = commit.position

    def _keep_collections_short(self) -> None:
        """Keep a large state out of garbage collections, by freezing what each second added, until it is small."""
        if len(self.cluster.workloads) > _LARGE_STATE:
            gc.collect(1)
            gc.freeze()
        else:
            gc.unfreeze()
