"""Who holds an RQ job, from when it leaves its RQ queue until its workload has ended.

A job is always in its queue or has a *ticket*, as one script moves it either way. An attempt *claims* the ticket before
it runs the job, with the id of its grant. Ids only grow, so a later claim fences every earlier attempt out. The
transaction that records the outcome also ends the claim: it becomes 0 if the job finished, and -1 otherwise.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import orjson
from rq import Queue
from rq.defaults import RQ_KEY_PREFIX
from rq.suspension import WORKERS_SUSPENDED

from ...events.transport.connection import Link

_PRELUDE = """
local tickets, claims, rq = KEYS[1], KEYS[2], ARGV[1]

-- `queued` or `started`, or false once the job has its outcome, was cancelled, has expired or was enqueued anew.
local function status_of(ticket)
  if not ticket then return false end
  local status, enqueued_at = unpack(redis.call('HMGET', ticket.job_key, 'status', 'enqueued_at'))
  local claim = redis.call('HGET', claims, ticket.id)
  enqueued_at = enqueued_at or ''
  if not status or status == 'canceled' or claim == '0' or claim == '-1' then return false end
  if enqueued_at > ticket.enqueued_at then return false end
  if enqueued_at < ticket.enqueued_at then return 'queued' end -- An earlier run of this id overwrote the hash.
  return (status == 'queued' or (status == 'started' and claim)) and status
end

-- Left in place, a lost attempt's execution would expire, and RQ would then fail the job as abandoned.
local function forget_executions(ticket)
  local executions = rq .. ':executions:' .. ticket.job
  for _, id in ipairs(redis.call('ZRANGE', executions, 0, -1)) do
    redis.call('ZREM', ticket.started_key, ticket.job .. ':' .. id)
    redis.call('DEL', rq .. ':execution:' .. ticket.job .. ':' .. id)
  end
  redis.call('DEL', executions)
end

local function stored(id)
  local text = redis.call('HGET', tickets, id)
  return text and cjson.decode(text)
end
"""

# A full Redis lets a script finish once it has made a write. The first here is LREM, which is allowed even then, so a
# job is never removed from its queue without getting its ticket.
_TAKE = """
local taken = {}
for at = 2, #ARGV do
  local ticket = cjson.decode(ARGV[at])
  local status, enqueued_at = unpack(redis.call('HMGET', ticket.job_key, 'status', 'enqueued_at'))
  if (enqueued_at or '') == ticket.enqueued_at and redis.call('LREM', ticket.queue_key, 1, ticket.job) == 1 then
    if status and status ~= 'queued' and status ~= 'canceled' then
      redis.call('HSET', ticket.job_key, 'status', 'queued') -- RQ runs whatever is in the list.
    end
    redis.call('HSET', tickets, ticket.id, ARGV[at])
    table.insert(taken, at - 2)
  end
end
return taken
"""

_CLAIM = """
local ticket, grant = stored(ARGV[2]), ARGV[3]
if not ticket then return {'withdrawn'} end
local earlier = redis.call('HGET', claims, ticket.id)
if earlier and tonumber(earlier) > tonumber(grant) then return {'superseded'} end
if earlier == '-1' then return {'superseded'} end
-- cohortq 0.1 ended every claim with 0, so the status has to agree.
if earlier == '0' and redis.call('HGET', ticket.job_key, 'status') ~= 'failed' then return {'finished'} end
if earlier == '0' then return {'superseded'} end
if not status_of(ticket) then return {'withdrawn'} end
if redis.call('EXISTS', ARGV[4]) == 1 then return {'suspended'} end
if earlier then forget_executions(ticket) end
redis.call('HSET', claims, ticket.id, grant)
redis.call('HSET', ticket.job_key, 'status', 'started', 'enqueued_at', ticket.enqueued_at)
return {'claimed', ticket.job, redis.call('HGETALL', ticket.job_key)}
"""

_REVOKE = """
local ticket, seq = stored(ARGV[2]), ARGV[3]
local claim = ticket and redis.call('HGET', claims, ticket.id)
if claim and tonumber(claim) < tonumber(seq) and status_of(ticket) then
  forget_executions(ticket)
  redis.call('HSET', claims, ticket.id, seq)
  redis.call('HSET', ticket.job_key, 'status', 'queued')
end
"""

_STATUSES = """
local statuses = {}
for at = 2, #ARGV do
  local claimed = redis.call('HEXISTS', claims, ARGV[at]) == 1
  table.insert(statuses, status_of(stored(ARGV[at])) or (claimed and 'settled' or 'withdrawn'))
end
return statuses
"""

_GIVE_BACK = """
local given = {}
for at = #ARGV, 2, -1 do
  local ticket = stored(ARGV[at])
  if status_of(ticket) == 'queued' then
    redis.call('HDEL', tickets, ticket.id)
    redis.call('HDEL', claims, ticket.id)
    redis.call('LPUSH', ticket.queue_key, ticket.job)
    table.insert(given, at - 2)
  end
end
return given
"""

Fields = dict[bytes, bytes]  # A job's hash.

OPEN = ("queued", "started")  # The statuses of a job that awaits its outcome.
TICKETS_PER_SCRIPT = 500  # Redis serves no one else while a script runs.
_LOCK_S = 90  # Outlasts a job's callback, which RQ gives 60 s.


class Ticket(NamedTuple):
    id: str  # Also its workload's `key` and `payload`. Ids sort in the order that the jobs were taken.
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

    def _run(self, source: str, *arguments: Any) -> Any:
        return self._link.call("EVAL", _PRELUDE + source, 2, self._tickets, self._claims, RQ_KEY_PREFIX, *arguments)

    def take(self, queue: Queue, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Move jobs out of their queue. Returns the tickets of those that were still in it."""
        keys = {"queue_key": queue.key, "started_key": queue.started_job_registry.key}
        texts = [
            orjson.dumps(each._asdict() | keys | {"job_key": queue.job_class.key_for(each.job)}) for each in tickets
        ]
        return [tickets[place] for place in self._run(_TAKE, *texts)]

    def give_back(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Put those that wait at the front of their queues, in order, and return them."""
        given = []
        for start in reversed(range(0, len(tickets), TICKETS_PER_SCRIPT)):
            batch = tickets[start : start + TICKETS_PER_SCRIPT]
            given += [batch[place] for place in self._run(_GIVE_BACK, *(ticket.id for ticket in batch))]
        return given

    def of_queues(self, queues: Iterable[str]) -> list[Ticket]:
        """Return the tickets of these RQ queues, in the order in which their jobs stood there."""
        stored = map(orjson.loads, dict(self._redis.hscan_iter(self._tickets, count=TICKETS_PER_SCRIPT)).values())
        tickets, names = (Ticket(*map(fields.get, Ticket._fields)) for fields in stored), set(queues)
        return sorted((each for each in tickets if each.queue in names), key=lambda each: (-each.lead, each.id))

    def statuses(self, tickets: Sequence[Ticket]) -> list[str]:
        """Return each job's status if it is in `OPEN`. Otherwise: `settled` if it was claimed, or else `withdrawn`."""
        return [status.decode() for status in self._run(_STATUSES, *(ticket.id for ticket in tickets))]

    def drop(self, tickets: Sequence[Ticket]) -> None:
        if ids := [ticket.id for ticket in tickets]:
            self._redis.pipeline().hdel(self._tickets, *ids).hdel(self._claims, *ids).execute()

    def lock(self, ticket: Ticket) -> Any:
        """Return a lock that keeps other bridges from recording this outcome. It expires if its holder is killed."""
        return self._redis.lock(f"{self._claims}:{ticket.id}", timeout=_LOCK_S)

    def claim(self, ticket_id: str, grant: int) -> Claim:
        """Claim a ticket for an attempt and mark its job as started, or say why the job must not run."""
        verdict, *claimed = self._run(_CLAIM, ticket_id, grant, WORKERS_SUSPENDED)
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

    def revoke(self, ticket_id: str, seq: int) -> None:
        """End a claim from before the event `seq`, whose attempt was lost or preempted, and mark its job as queued."""
        self._run(_REVOKE, ticket_id, seq)
