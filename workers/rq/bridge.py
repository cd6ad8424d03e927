"""The bridge: it takes jobs from RQ's queues, submits each as a workload, and sees that each gets its outcome in RQ.

All that it knows is in the tickets and the log, so it can be killed at any point. A ticket's id is its workload's key,
which makes it safe to submit a ticket again.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import redis
from rq import Queue, Worker
from rq.suspension import is_suspended
from rq.worker import WorkerStatus

from ...events.codec import Position
from ...events.errors import Refused, Unreachable
from ...events.log import Outcome
from ...events.transport.connection import Link, connect
from ...events.transport.retry import Retrier, first_contact
from ...events.transport.streams import Sender
from ..access.history import HistoryCut, latest_state
from ..access.history.follower import LogFollower
from ..access.presence import Presence, worker_name
from .application import Application
from .arrivals import Arrivals
from .handback import cancel_workloads, hand_back
from .slot import WORKER_TTL_S
from .submissions import BridgeOptions, SubmissionBuilder
from .tickets import IN_SCRIPT, OPEN, Ticket, Tickets
from .upkeep import enqueue_due_jobs, has_due_jobs, record_endings, run_in_fork

logger = logging.getLogger(__name__)

TICK_S = 1.0  # RQ's scheduled jobs and suspension send no word, so they are looked at as often as RQ does.
_GATHER_S = 0.02  # After a batch, so that a stream of jobs shares round trips.


def run_bridge(link: Link, application: Application, options: BridgeOptions, *, burst: bool = False) -> None:
    """Until it is interrupted or, with `burst`, no job is left."""
    bridge = first_contact(link, lambda: Bridge(link, application, options))
    retrier = Retrier(link, "Trying again.", also=(Unreachable, HistoryCut, Refused))
    with Presence(link, bridge.worker.name), closing(bridge):
        retrier.until_done(lambda: bridge.serve(burst))


class Bridge:
    def __init__(self, link: Link, application: Application, options: BridgeOptions) -> None:
        self._link, self._log, self._tickets = link, LogFollower(link, Position()), Tickets(link)
        own_client = connect(link.url).redis  # RQ changes its client's timeouts.
        name = worker_name("rq")
        self.worker: Any = Worker(**application.load(), name=name, connection=own_client, worker_ttl=WORKER_TTL_S)
        self.worker.log.setLevel(logging.WARNING)
        application.check_server(link)
        self._builder = SubmissionBuilder(link, application, options, self.worker.serializer)
        self._builder.open(latest_state(link).cluster, [])
        self._builder.check()
        self._held: OrderedDict[str, Ticket] = OrderedDict()  # By workload.
        self._unrecorded: list[tuple[Ticket, Outcome, str]] = []

    def close(self) -> None:
        with suppress(redis.RedisError):
            self.worker.register_death()

    def serve(self, burst: bool) -> None:
        self._register()
        with closing(Arrivals(self._link, self.worker.queues)) as arrivals:
            self._take_stock()
            tick_at = 0.0
            while True:
                self._follow_log()
                if time.monotonic() >= tick_at:
                    self._tick()
                    tick_at = time.monotonic() + TICK_S
                suspended = self._obey_suspension()
                taken = [self._take(arrivals, queue, suspended) for queue in self.worker.queues]
                if burst and not (any(taken) or self._held or self._unrecorded):
                    return
                if any(taken):
                    time.sleep(_GATHER_S)
                else:
                    arrivals.wait(max(0, tick_at - time.monotonic()))

    def _register(self) -> None:
        """It shows in `rq info` as a worker, even while no slot runs a job."""
        self.worker.connection.delete(self.worker.key)
        self.worker.register_birth()
        self.worker.set_state(WorkerStatus.IDLE)

    def _take_stock(self) -> None:
        """Pick up the tickets of these queues, whichever bridge left them, and wherever it left off."""
        tickets = self._tickets.of_queues(self.worker.queue_names())
        cluster, self._log.position = latest_state(self._link)
        self._builder.open(cluster, tickets)
        self._held.clear()
        unsent = []
        for ticket in tickets:
            if workload := cluster.live_keys.get(ticket.id):
                self._held[workload] = ticket
            elif (spent_by := cluster.spent_keys.get(ticket.id)) and (ended := cluster.ended.get(spent_by)):
                reason = f"Its workload ended while no bridge ran. See `cohortq show {spent_by}`."
                self._unrecorded.append((ticket, ended.outcome, reason))
            else:
                unsent.append(ticket)
        for start in range(0, len(unsent), IN_SCRIPT):
            batch = unsent[start : start + IN_SCRIPT]
            self._submit(self._drop_settled(batch))
        self._record_endings()

    def _take(self, arrivals: Arrivals, queue: Queue, suspended: bool) -> bool:
        ids, in_front = arrivals.peek(queue, IN_SCRIPT)
        if suspended or not ids or not self._builder.routes.get(queue.name):
            return False
        self._submit(self._tickets.take(queue, self._builder.issue(queue, ids, in_front)))
        return True

    def _submit(self, tickets: Sequence[Ticket]) -> None:
        self._unrecorded += [(each, "failed", each.fault) for each in tickets if each.fault]
        if tickets := [ticket for ticket in tickets if not ticket.fault]:
            receipts = Sender(self._link).ask([ticket.request for ticket in tickets])["receipts"]
            for ticket, receipt in zip(tickets, receipts, strict=True):
                if "error" in receipt:
                    self._unrecorded.append((ticket, "failed", receipt["error"]))
                else:
                    self._held[receipt["workload"]] = ticket
            if notices := [notice for receipt in receipts for notice in receipt.get("notices", ())]:
                logger.warning("%s%s", notices[0], f" So do {len(notices) - 1:,} more." if notices[1:] else "")

    def _follow_log(self) -> None:
        succeeded, quotas_changed = [], False
        event: Any
        for events in self._log.catch_up():
            for event in events:
                quotas_changed |= event["type"].startswith("quotas.")
                if event["type"] == "task.requeued" and (ticket := self._held.get(event["workload"])):
                    self._tickets.revoke(ticket.id, event["seq"])
                elif event["type"] == "workload.ended" and (ticket := self._held.pop(event["workload"], None)):
                    self._builder.forget(ticket)
                    if event["outcome"] == "succeeded":
                        succeeded.append(ticket)
                    else:
                        self._unrecorded.append((ticket, event["outcome"], event.get("reason", "")))
        self._tickets.drop(succeeded)
        self._record_endings()
        if quotas_changed:
            self._take_stock()

    def _record_endings(self) -> None:
        endings, self._unrecorded = self._unrecorded, []
        unsettled = {ticket.id for ticket in self._drop_settled([ticket for ticket, _, _ in endings])}
        if unsettled:
            run_in_fork(
                record_endings, self.worker, self._tickets, [each for each in endings if each[0].id in unsettled]
            )

    def _drop_settled(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Returns the others, whose jobs still await an outcome."""
        statuses = self._tickets.statuses(tickets) if tickets else []
        self._tickets.drop([ticket for ticket, status in zip(tickets, statuses, strict=True) if status not in OPEN])
        return [ticket for ticket, status in zip(tickets, statuses, strict=True) if status in OPEN]

    def _obey_suspension(self) -> bool:
        suspended = bool(is_suspended(self.worker.connection))
        if self.worker.get_state() != (state := WorkerStatus.SUSPENDED if suspended else WorkerStatus.IDLE):
            logger.info("RQ is %s.", "suspended, so waiting jobs go back to its queues" if suspended else "resumed")
            self.worker.set_state(state)
        if suspended and self._held:
            hand_back(self._link, self.worker.queue_names(), {each.id: job for job, each in self._held.items()})
        return suspended

    def _tick(self) -> None:
        worker = self.worker
        if any(map(has_due_jobs, worker.queues)):
            run_in_fork(enqueue_due_jobs, worker)
        if not worker.last_heartbeat or time.time() - worker.last_heartbeat.timestamp() > WORKER_TTL_S:
            worker.heartbeat()
        self._cancel_withdrawn()
        if worker.should_run_maintenance_tasks:
            if worker.last_cleaned_at:
                self._take_stock()
            run_in_fork(worker.run_maintenance_tasks)
            worker.last_cleaned_at = worker.last_heartbeat

    def _cancel_withdrawn(self) -> None:
        """RQ tells no one of a waiting job that is cancelled, deleted or expires, so a few are checked each tick."""
        checked = dict(islice(self._held.items(), IN_SCRIPT))
        for workload in checked:
            self._held.move_to_end(workload)
        statuses = self._tickets.statuses(list(checked.values())) if checked else []
        cancel_workloads(
            self._link, [each for each, status in zip(checked, statuses, strict=True) if status == "withdrawn"]
        )
