"""Making a ticket for an RQ job: which queue its workload joins, with what priority, and what it asks for."""

import logging
import os
import pickle
import re
import sys
import time
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from secrets import token_hex
from typing import Any

from rq import Queue

from ...events import limits
from ...events.errors import Refused, unknown
from ...events.quota_specs import DEFAULT_QUEUE
from ...events.transport.connection import Link
from ...projections.state.cluster import Cluster
from ..access.calls.storage import context_key, payload_key
from ..access.calls.wire import Context, pack
from ..access.submitter import portable_environment, user_name
from .application import Application
from .job_options import job_options_in
from .slot import perform
from .tickets import Ticket

logger = logging.getLogger(__name__)

# How far in priority an RQ queue is behind the one before it. Jobs that are put `at_front` use the room between.
PRIORITY_STEP = 100
_CALLED = re.compile(rb"[\w.]{1,200}(?=\()")  # How RQ starts a description. Its arguments follow, and are not logged.
APPLICATION_KEPT_S = 30 * 86_400  # From when a bridge last had a ticket of it.


@dataclass(frozen=True, slots=True)
class BridgeOptions:
    queues: dict[str | None, str]  # The cohortq queue of an RQ queue, or with None, of any other.
    fallback_queue: str  # For an RQ queue with no namesake.
    resources: dict[str, int | float]  # What a job asks for, apart from its own wishes.


class SubmissionBuilder:
    def __init__(self, link: Link, application: Application, options: BridgeOptions, serializer: Any) -> None:
        self.routes: dict[str, str | None] = {}  # The cohortq queue of each RQ queue, while that exists.
        self._link, self._application, self._options, self._serializer = link, application, options, serializer
        self._known: list[str] = []
        self._leads: dict[str, dict[str, int]] = {}  # By RQ queue, of the tickets that were put in front.
        self._user = user_name()
        path = list(map(os.path.abspath, sys.path))
        self._context = pack(tuple(Context(sys.executable, os.getcwd(), path, portable_environment())))
        self._call = pack([(pickle.dumps(partial(perform, application)), b"")])
        self._context_name = "rq-" + sha256(self._context + self._call).hexdigest()[:32]

    def open(self, cluster: Cluster, tickets: list[Ticket]) -> None:
        """Look the queues up, and store what the nodes need in order to run these tickets and new ones."""
        book = cluster.quotas
        self._known = sorted((book.declared or {DEFAULT_QUEUE}) | book.local_queues.keys())
        wanted = {name: self._wanted(name) for name in self._application.queues}
        routes = {name: queue if queue in self._known else None for name, queue in wanted.items()}
        for name, queue in routes.items():
            if queue and queue != self.routes.get(name):
                logger.info("Jobs of the RQ queue %s go to %s.", name, queue)
            elif not queue and self.routes.get(name):
                logger.warning("Jobs of the RQ queue %s stay there, as %s takes no work.", name, wanted[name])
        self.routes = routes
        self._leads = {
            name: {each.id: each.lead for each in tickets if each.lead and each.queue == name} for name in routes
        }
        keys, transaction = self._link.keys, self._link.redis.pipeline()
        transaction.set(context_key(keys, self._context_name), self._context)
        transaction.set(payload_key(keys, self._context_name), self._call)
        for name in {self._context_name, *(ticket.request["context"] for ticket in tickets)}:
            transaction.expire(context_key(keys, name), APPLICATION_KEPT_S)
            transaction.expire(payload_key(keys, name), APPLICATION_KEPT_S)
        transaction.execute()

    def check(self) -> None:
        for name, queue in self.routes.items():
            if queue is None and self._wanted(name) != self._options.fallback_queue:
                raise unknown("queue", self._wanted(name), self._known)
            if queue is None:
                raise Refused(f"No queue takes the jobs of {name!r}. Give --queue one of: {', '.join(self._known)}.")

    def _wanted(self, name: str) -> str:
        given = self._options.queues.get(name) or self._options.queues.get(None)
        return given or (name if name in self._known else self._options.fallback_queue)

    def issue(self, queue: Queue, ids: list[str], in_front: int) -> list[Ticket]:
        """Tickets for the first jobs of a queue, of which the first `in_front` were put there `at_front`."""
        reads = self._link.redis.pipeline(transaction=False)
        for job in ids:
            reads.hmget(queue.job_class.key_for(job), ["enqueued_at", "meta", "status", "description"])
        issued, leads = f"rq-{time.time_ns():x}-{token_hex(4)}", self._leads[queue.name]
        ahead_of = max(leads.values(), default=0)
        tickets = []
        for place, (job, (enqueued_at, meta, status, description)) in enumerate(zip(ids, reads.execute(), strict=True)):
            identity, fault = f"{issued}-{place:04}", None if status else "It has expired."
            lead = min(ahead_of + in_front - place, PRIORITY_STEP - 1) if place < in_front else 0
            if lead:
                leads[identity] = lead
            request = self._request(queue.name, job, identity, lead)
            if called := _CALLED.match(description or b""):
                request["function"] = called[0].decode()
            try:
                job_options = job_options_in(meta, self._serializer)
                request |= job_options | {"resources": request["resources"] | job_options.get("resources", {})}
            except Refused as error:
                fault = str(error)
            tickets.append(Ticket(identity, queue.name, job, (enqueued_at or b"").decode(), lead, request, fault))
        return tickets

    def forget(self, ticket: Ticket) -> None:
        self._leads[ticket.queue].pop(ticket.id, None)

    def _request(self, queue: str, job: str, ticket_id: str, lead: int) -> dict[str, Any]:
        sharing = [name for name, route in self.routes.items() if route == self.routes[queue]]
        return {
            "type": "workload.submitted",
            "name": (f"rq-{job}" if job.isdecimal() else job)[: limits.NAME_LENGTH],  # A number would read as an id.
            "user": self._user,
            "queue": self.routes[queue],
            "priority": lead - PRIORITY_STEP * sharing.index(queue),
            "resources": self._options.resources,
            "rq": True,
            "key": ticket_id,
            "payload": ticket_id,
            "context": self._context_name,
        }
