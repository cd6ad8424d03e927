"""The bridge: it submits a workload for each job in RQ's queues, and sees that each job gets its outcome in RQ.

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
from rq import Worker
from rq.suspension import is_suspended
from rq.worker import WorkerStatus

from ...events.codec import Position
from ...events.errors import Refused, Unreachable
from ...events.log import Event, Outcome
from ...events.transport.connection import LONGEST_BLOCK_S, Link
from ...events.transport.retry import Retrier, first_contact
from ...events.transport.streams import Sender
from ...events.transport.subscription import Subscriber, Subscription
from ..access.history import HistoryCut, latest_state
from ..access.history.follower import LogFollower
from ..access.presence import Presence, worker_name
from .account import link_for_rq
from .application import Application
from .arrivals import GATHER_S, Arrivals
from .backlog import Backlog
from .slot_worker import WORKER_TTL_S
from .submissions import BridgeOptions, SubmissionBuilder
from .tickets import OPEN, TICKETS_PER_SCRIPT, Ticket, Tickets, cancel_workloads, in_batches
from .upkeep import enqueue_due_jobs, has_due_jobs, record_endings, run_in_fork

logger = logging.getLogger(__name__)

TICK_S = 1.0  # Nothing announces a scheduled job that is due, or a suspension, so we poll as often as RQ does.


def run_bridge(link: Link, application: Application, options: BridgeOptions, *, burst: bool = False) -> None:
    """Run a bridge until it is interrupted, RQ's shutdown command reaches it or, with `burst`, no job is left."""
    link = link_for_rq(link)
    bridge = first_contact(link, lambda: Bridge(link, application, options))
    retrier = Retrier(link, "Trying again.", also=(Unreachable, HistoryCut, Refused))
    commands = Subscriber(link, bridge.worker.pubsub_channel_name, bridge.obey_command)
    with Presence(link, bridge.worker.name), commands, closing(bridge):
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

    def obey_command(self, subscription: Subscription) -> None:
        """Wait for one of RQ's commands, and let RQ handle it. It answers `shutdown` by sending this process SIGINT."""
        if message := subscription.receive(LONGEST_BLOCK_S):
            with suppress(ValueError, KeyError, TypeError):  # It is no command of RQ's.
                self.worker.handle_payload({"data": message.data})

    def serve(self, burst: bool) -> None:
        self._register()
        with closing(Arrivals(self._link, self.worker.queues)) as arrivals:
            self._load_tickets()
            backlogs = [Backlog(queue, self._tickets) for queue in self.worker.queues]
            tick_at = 0.0
            while True:
                self._follow_log()
                suspended = self._obey_suspension()
                if time.monotonic() >= tick_at:
                    self._tick(backlogs)
                    tick_at = time.monotonic() + TICK_S
                arrivals.drain()  # The lists that are read next show the same.
                found = [] if suspended else [self._submit_new_jobs(backlog) for backlog in backlogs]
                if any(found):
                    time.sleep(GATHER_S)
                elif burst and not (self._submitted or self._unrecorded):
                    return
                else:
                    arrivals.wait(until=tick_at)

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
        unsent, not_running = [], []
        for ticket in tickets:
            workload = cluster.earlier_use(ticket.id, self._submitter_of(ticket))
            if workload and workload in cluster.workloads:
                self._submitted[workload] = ticket
                if not cluster.workloads[workload].granted:
                    not_running.append(ticket)
            elif workload and (ended := cluster.ended.get(workload)):
                reason = f"Its workload ended while no bridge ran. See `cohortq show {workload}`."
                self._unrecorded.append((ticket, ended.outcome, reason))
            else:
                unsent.append(ticket)
                not_running.append(ticket)
        self._tickets.put_back(not_running, self._log.position.seq)
        self._submit(self._drop_settled(unsent))
        self._record_endings()

    def _submitter_of(self, ticket: Ticket) -> str | None:
        """The user of a ticket's workload. Keys are each user's own, so another's workload may have the same key."""
        return self._link.keys.account or ticket.request.get("user")

    def _submit_new_jobs(self, backlog: Backlog) -> bool:
        """Issue tickets for a batch of a queue's jobs, and submit them. Return whether there were any."""
        queue = backlog.queue
        if not (self._builder.routes.get(queue.name) and (new := backlog.next_batch())):
            return False
        self._submit(self._tickets.issue(queue, self._builder.tickets_for(queue, new)))
        return True

    def _submit(self, tickets: Sequence[Ticket]) -> None:
        self._unrecorded += [(each, "failed", each.fault) for each in tickets if each.fault]
        for batch in in_batches([ticket for ticket in tickets if not ticket.fault]):
            receipts = Sender(self._link).ask([ticket.request for ticket in batch])["receipts"]
            for ticket, receipt in zip(batch, receipts, strict=True):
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
            self._adopt_submissions(events)
            for event in events:
                quotas_changed |= event["type"].startswith("quotas.")
                if event["type"] == "task.requeued" and (ticket := self._submitted.get(event["workload"])):
                    self._tickets.put_back([ticket], event["seq"])
                elif event["type"] == "workload.ended" and (ticket := self._submitted.pop(event["workload"], None)):
                    if event["outcome"] == "succeeded":
                        succeeded.append(ticket)
                    else:
                        self._unrecorded.append((ticket, event["outcome"], event.get("reason", "")))
        self._tickets.drop(succeeded)
        self._record_endings()
        if quotas_changed:
            self._load_tickets()

    def _adopt_submissions(self, events: Sequence[Event]) -> None:
        """Follow the workloads that other bridges have submitted for our queues, in case those bridges are killed."""
        theirs = {
            (event.get("key"), event.get("user")): event["workload"]
            for event in events
            if event["type"] == "workload.submitted"
            and event["kind"] == "rq"
            and event["workload"] not in self._submitted
        }
        for ticket in self._tickets.fetch([key for key, _ in theirs if key]):
            workload = theirs.get((ticket.id, self._submitter_of(ticket)))
            if workload and ticket.queue in self._builder.routes:
                self._submitted[workload] = ticket

    def _record_endings(self) -> None:
        endings, self._unrecorded = self._unrecorded, []
        unsettled = {ticket.id for ticket in self._drop_settled([ticket for ticket, _, _ in endings])}
        if unsettled:
            run_in_fork(
                record_endings, self.worker, self._tickets, [each for each in endings if each[0].id in unsettled]
            )

    def _drop_settled(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Drop the tickets whose jobs need no outcome from us any more, and return the others."""
        statuses = self._tickets.statuses(tickets)
        self._tickets.drop([ticket for ticket, status in zip(tickets, statuses, strict=True) if status not in OPEN])
        return [ticket for ticket, status in zip(tickets, statuses, strict=True) if status in OPEN]

    def _obey_suspension(self) -> bool:
        """Return whether `rq suspend` is in force, and if so cancel the workloads of the jobs that wait."""
        suspended = bool(is_suspended(self.worker.connection))
        if self.worker.get_state() != (state := WorkerStatus.SUSPENDED if suspended else WorkerStatus.IDLE):
            logger.info(
                "RQ is %s.", "suspended, so the workloads of waiting jobs are cancelled" if suspended else "resumed"
            )
            self.worker.set_state(state)
        if suspended and self._submitted:
            for queue in self.worker.queues:
                self._withdraw(list(self._tickets.waiting(queue).values()))
        return suspended

    def _tick(self, backlogs: Sequence[Backlog]) -> None:
        worker = self.worker
        if any(map(has_due_jobs, worker.queues)):
            run_in_fork(enqueue_due_jobs, worker)
        if not worker.last_heartbeat or time.time() - worker.last_heartbeat.timestamp() > WORKER_TTL_S:
            worker.heartbeat()
        for backlog in backlogs:
            listed, gone = backlog.compare()
            self._withdraw(gone)
            self._submit_strays(listed)
        self._check_statuses()
        if worker.should_run_maintenance_tasks:
            if worker.last_cleaned_at:
                self._load_tickets()
            run_in_fork(worker.run_maintenance_tasks)
            worker.last_cleaned_at = worker.last_heartbeat

    def _withdraw(self, ticket_ids: Sequence[str]) -> None:
        """Drop these tickets and cancel their workloads, except those that have been claimed meanwhile."""
        if withdrawn := self._tickets.withdraw(ticket_ids):
            cancel_workloads(self._link, [each for each, ticket in self._submitted.items() if ticket.id in withdrawn])

    def _submit_strays(self, ticket_ids: Sequence[str]) -> None:
        """Submit those of these tickets that have no workload, as the bridge that issued them may have been killed."""
        if ticket_ids:
            known = {ticket.id for ticket in self._submitted.values()}
            self._submit(self._tickets.fetch([each for each in ticket_ids if each not in known]))

    def _check_statuses(self) -> None:
        """Cancel the workloads of jobs that have expired in RQ's list, or were enqueued anew.

        The list shows neither, so each tick checks the next batch of tickets.
        """
        checked = dict(islice(self._submitted.items(), TICKETS_PER_SCRIPT))
        for workload in checked:
            self._submitted.move_to_end(workload)
        statuses = self._tickets.statuses(list(checked.values()))
        cancel_workloads(
            self._link, [each for each, status in zip(checked, statuses, strict=True) if status == "withdrawn"]
        )
