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
from ..access.calls.from_users import encode_context, encode_payload
from ..access.calls.storage import context_key, payload_key
from ..access.calls.wire import PYTHON_VERSION, Context
from .account import environment_for_jobs
from .application import Application
from .backlog import NewJobs
from .job_options import job_options_in
from .slot import perform
from .tickets import Ticket

logger = logging.getLogger(__name__)

# How far in priority an RQ queue is behind the one before it. Jobs that are put `at_front` use the room between.
PRIORITY_STEP = 100
_FUNCTION_NAME = re.compile(rb"[\w.]{1,200}(?=\()")  # Starts RQ's description. The arguments that follow stay private.
APPLICATION_KEPT_S = 30 * 86_400  # How long its context and settings stay in Redis after a bridge last used them.


@dataclass(frozen=True, slots=True)
class BridgeOptions:
    queues: dict[str | None, str]  # The cohortq queue for each RQ queue. The key None stands for all the others.
    fallback_queue: str  # For an RQ queue that `queues` doesn't cover, if no cohortq queue has its name.
    resources: dict[str, int | float]  # What a job asks for, unless its `meta` says otherwise.


class SubmissionBuilder:
    def __init__(self, link: Link, application: Application, options: BridgeOptions, serializer: Any) -> None:
        self.routes: dict[str, str | None] = {}  # The cohortq queue of each RQ queue, or None if it doesn't exist.
        self._link, self._application, self._options, self._serializer = link, application, options, serializer
        self._queue_names: list[str] = []
        self._user = link.user
        path = list(map(os.path.abspath, sys.path))
        self._context = encode_context(
            Context(sys.executable, os.getcwd(), path, environment_for_jobs(link), PYTHON_VERSION)
        )
        self._call = encode_payload([(pickle.dumps(partial(perform, application.to_json())), b"")])
        self._context_name = "rq-" + sha256(self._context + self._call).hexdigest()[:32]

    def refresh(self, cluster: Cluster, tickets: list[Ticket]) -> None:
        """Look the queues up, and store what the nodes need in order to run these tickets and new ones."""
        quotas = cluster.quotas
        self._queue_names = sorted((quotas.declared or {DEFAULT_QUEUE}) | quotas.local_queues.keys())
        destinations = {name: self._destination(name) for name in self._application.queues}
        routes = {name: queue if queue in self._queue_names else None for name, queue in destinations.items()}
        for name, queue in routes.items():
            if queue and queue != self.routes.get(name):
                logger.info("Jobs of the RQ queue %s go to %s.", name, queue)
            elif not queue and self.routes.get(name):
                logger.warning("Jobs of the RQ queue %s stay there, as %s takes no work.", name, destinations[name])
        self.routes = routes
        keys, transaction = self._link.keys, self._link.redis.pipeline()
        transaction.set(context_key(keys, self._context_name), self._context)
        transaction.set(payload_key(keys, self._context_name), self._call)
        for name in {self._context_name, *(ticket.request["context"] for ticket in tickets)}:
            transaction.expire(context_key(keys, name), APPLICATION_KEPT_S)
            transaction.expire(payload_key(keys, name), APPLICATION_KEPT_S)
        transaction.execute()

    def check_routes(self) -> None:
        """Refuse to start if the jobs of some RQ queue have no cohortq queue to go to."""
        for name, queue in self.routes.items():
            if queue is None and self._destination(name) != self._options.fallback_queue:
                raise unknown("queue", self._destination(name), self._queue_names)
            if queue is None:
                raise Refused(
                    f"No queue takes the jobs of {name!r}. Give --queue one of: {', '.join(self._queue_names)}."
                )

    def _destination(self, name: str) -> str:
        given = self._options.queues.get(name) or self._options.queues.get(None)
        return given or (name if name in self._queue_names else self._options.fallback_queue)

    def tickets_for(self, queue: Queue, new: NewJobs) -> list[Ticket]:
        reads = self._link.redis.pipeline(transaction=False)
        for job in new.ids:
            reads.hmget(queue.job_class.key_for(job), ["enqueued_at", "meta", "description"])
        batch_id, tickets = f"rq-{time.time_ns():x}-{token_hex(4)}", []
        for place, (job, (enqueued_at, meta, description)) in enumerate(zip(new.ids, reads.execute(), strict=True)):
            ticket_id, fault = f"{batch_id}-{place:04}", None
            lead = new.lead and min(new.lead + len(new.ids) - 1 - place, PRIORITY_STEP - 1)
            request = self._request(queue.name, job, ticket_id, lead)
            if called := _FUNCTION_NAME.match(description or b""):
                request["function"] = called[0].decode()
            try:
                job_options = job_options_in(meta, self._serializer)
                request |= job_options | {"resources": request["resources"] | job_options.get("resources", {})}
            except Refused as error:
                fault = str(error)
            tickets.append(Ticket(ticket_id, queue.name, job, (enqueued_at or b"").decode(), lead, request, fault))
        return tickets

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
