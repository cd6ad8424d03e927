"""Tickets, which tie each job in one of RQ's lists to the workload that is to run it.

A job stays in its list until it starts, and for that long its *ticket* is *waiting*. An attempt *claims* the ticket,
with the id of its grant, in the script that takes the job out of the list. So a job runs only if it is still there. If
anyone else has taken it out, such as `rq worker` or `queue.remove`, it is *withdrawn*, and its workload is cancelled.

Grants' ids only grow, so a later claim fences every earlier attempt out. The transaction that records the outcome also
ends the claim: it becomes 0 if the job finished, and -1 otherwise.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from hashlib import sha1
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import orjson
from redis.exceptions import NoScriptError
from rq import Queue
from rq.defaults import RQ_KEY_PREFIX
from rq.suspension import WORKERS_SUSPENDED

from ...events.transport.connection import Link
from ...events.transport.streams import Sender
from . import ticket_scripts as scripts

Fields = dict[bytes, bytes]  # A job's hash.

OPEN = ("queued", "started")  # The statuses of a job that awaits its outcome.
TICKETS_PER_SCRIPT = 500  # Redis serves no one else while a script runs.
_LOCK_S = 90  # Outlasts a job's callback, which RQ gives 60 s.

_Item = TypeVar("_Item")


class Ticket(NamedTuple):
    id: str  # Also its workload's `key` and `payload`. Ids sort in the order in which they were issued.
    queue: str
    job: str
    enqueued_at: str  # Tells this enqueueing from others of the same job, such as its retries.
    lead: int  # The priority that `at_front` adds, or 0.
    request: dict[str, Any]  # The event that submits its workload.
    fault: str | None  # Why it can't be submitted, if so.


class Claim(NamedTuple):
    verdict: str  # claimed, suspended, finished, withdrawn or superseded.
    job: str = ""
    fields: Fields | None = None


class Tickets:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._redis: Any = link.redis
        self._tickets, self._claims = link.keys.own("rq", "tickets"), link.keys.own("rq", "claims")
        self._waiting = link.keys.own("rq", "waiting:")  # A queue's name follows.

    def _run(self, source: str, *arguments: Any) -> Any:
        arguments = 3, self._tickets, self._claims, self._waiting, RQ_KEY_PREFIX, *arguments
        try:
            return self._link.call("EVALSHA", _digest(source), *arguments)
        except NoScriptError:
            return self._link.call("EVAL", scripts.PRELUDE + source, *arguments)

    def _run_on_all(self, source: str, ids: Sequence[str], *arguments: Any) -> list[str]:
        """Run a script on any number of tickets, and join the lists that it returns."""
        return [text.decode() for batch in in_batches(ids) for text in self._run(source, *arguments, *batch) or ()]

    # For the bridge.

    def count_unticketed(self, queue: Queue, jobs: Sequence[str]) -> int:
        """How many of these jobs come before the first that has a waiting ticket."""
        count = 0
        for batch in in_batches(jobs):
            count += (found := int(self._run(scripts.COUNT_UNTICKETED, queue.name, *batch)))
            if found < len(batch):
                break
        return count

    def issue(self, queue: Queue, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Store a batch of tickets, and return them, except those of jobs that have one or no longer wait."""
        keys = {"queue_key": queue.key, "started_key": queue.started_job_registry.key}
        texts = [
            orjson.dumps(each._asdict() | keys | {"job_key": queue.job_class.key_for(each.job)}) for each in tickets
        ]
        return list(compress(tickets, self._run(scripts.ISSUE, *texts)))

    def fetch(self, ids: Sequence[str]) -> list[Ticket]:
        """Return those of these tickets that still exist."""
        return [_parsed(text) for batch in in_batches(ids) for text in self._redis.hmget(self._tickets, batch) if text]

    def of_queues(self, queues: Iterable[str]) -> list[Ticket]:
        """Return the tickets of these RQ queues, in the order in which their jobs are to run."""
        tickets = map(_parsed, dict(self._redis.hscan_iter(self._tickets, count=TICKETS_PER_SCRIPT)).values())
        names = set(queues)
        return sorted((each for each in tickets if each.queue in names), key=lambda each: (-each.lead, each.id))

    def waiting(self, queue: Queue) -> dict[str, str]:
        """Return the ids of a queue's waiting tickets, by job."""
        pairs = self._redis.hscan_iter(self._waiting + queue.name, count=TICKETS_PER_SCRIPT)
        return {job.decode(): ticket_id.decode() for job, ticket_id in pairs}

    def counts(self, queue: Queue) -> list[int]:
        """Return how many jobs a queue's list has, and how many waiting tickets."""
        return self._link.transact([("LLEN", queue.key), ("HLEN", self._waiting + queue.name)])

    def lead_of(self, queue: Queue, job: str) -> int:
        """The lead of a job's waiting ticket, or 0 if it has none."""
        ticket_id = self._redis.hget(self._waiting + queue.name, job)
        return max((ticket.lead for ticket in self.fetch([ticket_id] if ticket_id else [])), default=0)

    def statuses(self, tickets: Sequence[Ticket]) -> list[str]:
        """Return each job's status if it is in `OPEN`. Otherwise: `settled` if it had begun, or else `withdrawn`."""
        return self._run_on_all(scripts.STATUSES, [ticket.id for ticket in tickets])

    def put_back(self, tickets: Sequence[Ticket], seq: int) -> None:
        """Return to the front of their lists, in this order, jobs whose workloads were waiting after the event `seq`.

        This ends the claims of attempts that were lost or preempted. A job that was claimed since then is left alone.
        """
        self._run_on_all(scripts.PUT_BACK, [ticket.id for ticket in reversed(tickets)], seq)

    def take_out(self, ticket: Ticket) -> str | None:
        """See that a job is out of its list, so that nobody runs it. Return its status, unless it needs no outcome."""
        status = self._run(scripts.TAKE_OUT, ticket.id)
        return status.decode() if status else None

    def withdraw(self, ids: Sequence[str]) -> set[str]:
        """Drop those of these tickets that are waiting, and return their ids. RQ's lists stay as they are."""
        return set(self._run_on_all(scripts.WITHDRAW, ids))

    def drop(self, tickets: Sequence[Ticket]) -> None:
        self._run_on_all(scripts.DROP, [ticket.id for ticket in tickets])

    def lock(self, ticket: Ticket) -> Any:
        """Return a lock that keeps other bridges from recording this outcome. It expires if its holder is killed."""
        return self._redis.lock(f"{self._claims}:{ticket.id}", timeout=_LOCK_S)

    # For an attempt.

    def claim(self, ticket_id: str, grant: int) -> Claim:
        """Claim a ticket, take its job out of the list and mark it as started, or say why the job must not run."""
        verdict, *claimed = self._run(scripts.CLAIM, ticket_id, grant, WORKERS_SUSPENDED)
        if not claimed:
            return Claim(verdict.decode())
        job, fields = claimed
        return Claim(verdict.decode(), job.decode(), dict(zip(fields[::2], fields[1::2], strict=True)))

    def is_claimed_by(self, ticket_id: str, grant: int) -> bool:
        return bool(self._link.call("HGET", self._claims, ticket_id) == b"%d" % grant)

    def has_finished(self, ticket_id: str) -> bool:
        """Whether some attempt has recorded its job's success."""
        return bool(self._link.call("HGET", self._claims, ticket_id) == b"0")

    def release(self, ticket_id: str, transaction: Any, *, finished: bool) -> None:
        """End a claim, in the transaction that records its outcome."""
        transaction.hset(self._claims, ticket_id, 0 if finished else -1)


def cancel_workloads(link: Link, workloads: Sequence[str]) -> None:
    """Cancel the workloads of jobs that were withdrawn."""
    for batch in in_batches(workloads):
        Sender(link).ask([{"type": "workload.cancelled", "workload": each, "force": True} for each in batch])


def in_batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + TICKETS_PER_SCRIPT] for start in range(0, len(items), TICKETS_PER_SCRIPT))


@cache
def _digest(source: str) -> str:
    """The name by which Redis knows a script once it has run it."""
    return sha1((scripts.PRELUDE + source).encode(), usedforsecurity=False).hexdigest()


def _parsed(text: bytes) -> Ticket:
    return Ticket(*map(orjson.loads(text).get, Ticket._fields))
