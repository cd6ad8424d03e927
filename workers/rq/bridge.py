"""The bridge: it takes jobs from RQ's queues, submits each as a workload, and sees that each gets its outcome in RQ.

It keeps no state but the tickets and the log, so it can be killed at any point. A ticket's id is its workload's
idempotency key, so a ticket that is submitted twice makes one workload.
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
from ...events.transport.connection import Link
from ...events.transport.retry import Retrier, first_contact
from ...events.transport.streams import Sender
from ..access.history import HistoryCut, latest_state
from ..access.history.follower import LogFollower
from ..access.presence import Presence, worker_name
from .account import link_for_rq
from .application import Application
from .arrivals import Arrivals
from .handback import cancel_workloads, hand_back, submitted_as
from .slot_worker import WORKER_TTL_S
from .submissions import BridgeOptions, SubmissionBuilder
from .tickets import OPEN, TICKETS_PER_SCRIPT, Ticket, Tickets
from .upkeep import enqueue_due_jobs, has_due_jobs, record_endings, run_in_fork

logger = logging.getLogger(__name__)

TICK_S = 1.0  # Nothing announces a scheduled job that is due, or a suspension, so we poll as often as RQ does.
_GATHER_S = 0.02  # The pause after taking a batch, so that jobs which arrive one by one share round trips.


def run_bridge(link: Link, application: Application, options: BridgeOptions, *, burst: bool = False) -> None:
    """Run a bridge until it is interrupted or, with `burst`, no job is left."""
    link = link_for_rq(link)
    bridge = first_contact(link, lambda: Bridge(link, application, options))
    retrier = Retrier(link, "Trying again.", also=(Unreachable, HistoryCut, Refused))
    with Presence(link, bridge.worker.name), closing(bridge):
        retrier.until_done(lambda: bridge.serve(burst))


class Bridge:
    def __init__(self, link: Link, application: Application, options: BridgeOptions) -> None:
        self._link, self._log, self._tickets = link, LogFollower(link, Position()), Tickets(link)
        own_client = link.another().redis  # RQ changes its client's timeouts.
        name = worker_name("rq")
        self.worker: Any = Worker(**application.load(), name=name, connection=own_client, worker_ttl=WORKER_TTL_S)
        self.worker.log.setLevel(logging.WARNING)
        application.check_server(link)
        self._builder = SubmissionBuilder(link, application, options, self.worker.serializer)
        self._builder.refresh(latest_state(link).cluster, [])
        self._builder.check_routes()
        self._submitted: OrderedDict[str, Ticket] = OrderedDict()  # By the id of a workload that has not ended.
        self._unrecorded: list[tuple[Ticket, Outcome, str]] = []  # Endings that RQ may not know of, with reasons.

    def close(self) -> None:
        with suppress(redis.RedisError):
            self.worker.register_death()

    def serve(self, burst: bool) -> None:
        self._register()
        with closing(Arrivals(self._link, self.worker.queues)) as arrivals:
            self._load_tickets()
            tick_at = 0.0
            while True:
                self._follow_log()
                if time.monotonic() >= tick_at:
                    self._tick()
                    tick_at = time.monotonic() + TICK_S
                suspended = self._obey_suspension()
                taken = [self._take(arrivals, queue, suspended) for queue in self.worker.queues]
                if burst and not (any(taken) or self._submitted or self._unrecorded):
                    return
                if any(taken):
                    time.sleep(_GATHER_S)
                else:
                    arrivals.wait(max(0, tick_at - time.monotonic()))

    def _register(self) -> None:
        """Register as an RQ worker, so that `rq info` shows the queues as served even while no job runs."""
        self.worker.connection.delete(self.worker.key)
        self.worker.register_birth()
        self.worker.set_state(WorkerStatus.IDLE)

    def _load_tickets(self) -> None:
        """Take over every ticket of our queues: follow its workload, record its ending, or submit it if none did."""
        tickets = self._tickets.of_queues(self.worker.queue_names())
        cluster, self._log.position = latest_state(self._link)
        self._builder.refresh(cluster, tickets)
        self._submitted.clear()
        unsent = []
        for ticket in tickets:
            workload = submitted_as(self._link, cluster, ticket)
            if workload and workload in cluster.workloads:
                self._submitted[workload] = ticket
            elif workload and (ended := cluster.ended.get(workload)):
                reason = f"Its workload ended while no bridge ran. See `cohortq show {workload}`."
                self._unrecorded.append((ticket, ended.outcome, reason))
            else:
                unsent.append(ticket)
        for start in range(0, len(unsent), TICKETS_PER_SCRIPT):
            batch = unsent[start : start + TICKETS_PER_SCRIPT]
            self._submit(self._drop_settled(batch))
        self._record_endings()

    def _take(self, arrivals: Arrivals, queue: Queue, suspended: bool) -> bool:
        """Take and submit a batch of a queue's jobs. Return whether there were any."""
        ids, in_front = arrivals.peek(queue, TICKETS_PER_SCRIPT)
        if suspended or not ids or not self._builder.routes.get(queue.name):
            return False
        self._submit(self._tickets.take(queue, self._builder.tickets_for(queue, ids, in_front)))
        return True

    def _submit(self, tickets: Sequence[Ticket]) -> None:
        self._unrecorded += [(each, "failed", each.fault) for each in tickets if each.fault]
        if tickets := [ticket for ticket in tickets if not ticket.fault]:
            receipts = Sender(self._link).ask([ticket.request for ticket in tickets])["receipts"]
            for ticket, receipt in zip(tickets, receipts, strict=True):
                if "error" in receipt:
                    self._unrecorded.append((ticket, "failed", receipt["error"]))
                else:
                    self._submitted[receipt["workload"]] = ticket
            if notices := [notice for receipt in receipts for notice in receipt.get("notices", ())]:
                logger.warning("%s%s", notices[0], f" So do {len(notices) - 1:,} more." if notices[1:] else "")

    def _follow_log(self) -> None:
        succeeded, quotas_changed = [], False
        event: Any
        for events in self._log.catch_up():
            for event in events:
                quotas_changed |= event["type"].startswith("quotas.")
                if event["type"] == "task.requeued" and (ticket := self._submitted.get(event["workload"])):
                    self._tickets.revoke(ticket.id, event["seq"])
                elif event["type"] == "workload.ended" and (ticket := self._submitted.pop(event["workload"], None)):
                    self._builder.forget(ticket)
                    if event["outcome"] == "succeeded":
                        succeeded.append(ticket)
                    else:
                        self._unrecorded.append((ticket, event["outcome"], event.get("reason", "")))
        self._tickets.drop(succeeded)
        self._record_endings()
        if quotas_changed:
            self._load_tickets()

    def _record_endings(self) -> None:
        endings, self._unrecorded = self._unrecorded, []
        unsettled = {ticket.id for ticket in self._drop_settled([ticket for ticket, _, _ in endings])}
        if unsettled:
            run_in_fork(
                record_endings, self.worker, self._tickets, [each for each in endings if each[0].id in unsettled]
            )

    def _drop_settled(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Drop the tickets whose jobs need no outcome from us any more, and return the others."""
        statuses = self._tickets.statuses(tickets) if tickets else []
        self._tickets.drop([ticket for ticket, status in zip(tickets, statuses, strict=True) if status not in OPEN])
        return [ticket for ticket, status in zip(tickets, statuses, strict=True) if status in OPEN]

    def _obey_suspension(self) -> bool:
        """Return whether `rq suspend` is in force, and if so hand the waiting jobs back."""
        suspended = bool(is_suspended(self.worker.connection))
        if self.worker.get_state() != (state := WorkerStatus.SUSPENDED if suspended else WorkerStatus.IDLE):
            logger.info("RQ is %s.", "suspended, so waiting jobs go back to its queues" if suspended else "resumed")
            self.worker.set_state(state)
        if suspended and self._submitted:
            workloads = {each.id: job for job, each in self._submitted.items()}
            hand_back(self._link, self.worker.queue_names(), lambda ticket: workloads.get(ticket.id))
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
                self._load_tickets()
            run_in_fork(worker.run_maintenance_tasks)
            worker.last_cleaned_at = worker.last_heartbeat

    def _cancel_withdrawn(self) -> None:
        """Cancel the workloads of jobs that were cancelled, deleted or have expired in RQ.

        RQ announces none of those, so each tick checks the next batch of tickets.
        """
        checked = dict(islice(self._submitted.items(), TICKETS_PER_SCRIPT))
        for workload in checked:
            self._submitted.move_to_end(workload)
        statuses = self._tickets.statuses(list(checked.values())) if checked else []
        cancel_workloads(
            self._link, [each for each, status in zip(checked, statuses, strict=True) if status == "withdrawn"]
        )
