"""Reading the views that the projector keeps in Redis."""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import islice, product
from typing import Any, TypeVar

import orjson

from ...events.errors import Refused, Unreachable
from ...events.ids import WorkloadId
from ...events.log import WorkloadSubmitted
from ...events.transport.connection import LONGEST_BLOCK_S, Link
from ...events.transport.keys import Keys
from ...events.transport.retry import Retrier, first_contact
from ...events.transport.streams import REPLY_TIMEOUT_S, log_head
from ...events.values.arrays import find_task, named_index, not_for_one_task
from ...projections.state.names import no_such_name, resolve_name
from ...projections.views.loans import with_loans
from ...projections.views.records import (
    FINISHED,
    UNFINISHED,
    NodeRecord,
    QueueRecord,
    WorkloadRecord,
    WorkloadState,
    has_labels,
)
from ...projections.views.tasks import task_record
from .presence import START_UP_S, is_present

T = TypeVar("T")

PROJECTOR = "projector"  # The name of its presence.
_RECORDS_IN_READ = 5000

logger = logging.getLogger("cohortq")


class ViewKeys:
    def __init__(self, keys: Keys) -> None:
        self.prefix = keys("views", "")
        self.position = self.prefix + "position"  # A stream of one entry, so that readers can block on it.
        self.workloads = self.prefix + "workloads"
        self.each = self.prefix + "each"
        self.names = self.prefix + "names"
        self.waits = self.prefix + "waits"
        self.nodes = self.prefix + "nodes"
        self.queues = self.prefix + "queues"
        self.totals = self.prefix + "totals"

    def index(self, state: WorkloadState, queue: str | None = None, user: str | None = None) -> str:
        """A sorted set of the ids in a state, in all queues or one, and of all users or one."""
        return self.prefix + "index:" + json.dumps([state, queue, user], separators=(",", ":"))


class Views:
    """Call `catch_up` first, and what you then read has every write that was accepted before."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.keys = ViewKeys(link.keys)
        self._redis: Any = link.redis

    def _reads(self) -> Any:
        """A few reads in one round trip. They are no transaction, as a full Redis refuses even one that only reads."""
        return self._redis.pipeline(transaction=False)

    def position(self) -> int:
        """The `seq` of the last event that the views hold."""
        return self._moved(b"0", 0)[1]

    def _moved(self, cursor: bytes, block_s: float) -> tuple[bytes, int]:
        entries = self.link.read({self.keys.position: cursor}, 1, block_s).get(self.keys.position)
        return (entries[0][0], int(entries[0][1][b"seq"])) if entries else (cursor, 0)

    def catch_up(self, seq: int | None = None) -> int:
        """Wait until the views hold an event, by default the log's last, and return their position.

        While Redis is too full for them to be written, this warns and returns early: they still show what to cancel.
        """
        return first_contact(self.link, lambda: self._catch_up(seq), REPLY_TIMEOUT_S)

    def _catch_up(self, seq: int | None) -> int:
        wanted = log_head(self.link).seq if seq is None else seq
        (cursor, reached), moved_at = self._moved(b"0", 0), time.monotonic()
        while reached < wanted:
            before, (cursor, reached) = cursor, self._moved(cursor, START_UP_S)
            if cursor == before:
                wanted = min(wanted, log_head(self.link).seq)  # A failover may have lost the log's tail.
                reached = self.position()
                if reached < wanted:
                    from .health import is_redis_full  # Here, as few commands get this far.

                    if is_redis_full(self.link):
                        logger.warning("Redis is full, so what is shown is %s events behind.", f"{wanted - reached:,}")
                        break
                    self._check_projector(wanted - reached, time.monotonic() - moved_at)
            else:
                moved_at = time.monotonic()
        return reached

    def _check_projector(self, behind: int, still_s: float) -> None:
        lag = f"the views are {behind:,} events behind the log"
        if not is_present(self.link, PROJECTOR):
            raise Unreachable(f"No projector runs, and {lag}. Start one with `cohortq worker projector`.")
        if still_s > REPLY_TIMEOUT_S:
            raise Unreachable(f"The projector hasn't moved for {still_s:.0f} s, and {lag}. See `cohortq status`.")

    def find(self, job: str, user: str | None = None) -> WorkloadRecord | None:
        """The workload that a user means by an id, NAME or USER/NAME. With no user, NAME is anyone's latest."""
        if stored := self._redis.hget(self.keys.workloads, job.encode(errors="surrogateescape")):
            return self._parsed([stored])[0]
        named = resolve_name(job, user, self._uses_of)
        return next(iter(self.records([named] if named else [])), None)

    def _find_own(self, job: str) -> WorkloadRecord | None:
        return self.find(job, self.link.user)

    def _uses_of(self, name: str) -> dict[str, WorkloadId] | None:
        stored = self._redis.hget(self.keys.names, name.encode(errors="surrogateescape"))
        return orjson.loads(stored) if stored else None

    def workload(self, job: str) -> WorkloadRecord:
        """As `find` for the caller, but it catches up first, and refuses a job that isn't known."""
        self.catch_up()
        if record := self._find_own(job):
            return record
        if (task := find_task(job, self._find_own)) and "tasks" in task[0]:
            raise not_for_one_task(job)
        if job.isdecimal():
            raise Refused(f"There is no job {job!r}. Only `cohortq events` knows of jobs that ended long ago.")
        stored = islice(self._redis.hscan_iter(self.keys.names, count=1000), 2000)
        known = ((name.decode(), orjson.loads(uses)) for name, uses in stored)
        raise no_such_name(job, self.link.user, self._uses_of(job), known)

    def job_or_task(self, job: str) -> WorkloadRecord:
        """As `workload`, but `job` may also name one task of an array. That task's record has an `index`."""
        self.catch_up()
        if record := self._find_own(job):
            return record
        if task := find_task(job, self._find_own):
            index = named_index(job, task[0]["submission"].get("array"), task[1])
            return task[0] if index is None else task_record(task[0], index)
        return self.workload(job)

    def submission(self, record: WorkloadRecord) -> WorkloadSubmitted:
        """The event that submitted a workload, with its `each`."""
        each = self._redis.hget(self.keys.each, record["id"])
        return {**record["submission"], "each": orjson.loads(each)} if each else record["submission"]

    def records(self, ids: Sequence[str]) -> list[WorkloadRecord]:
        """The records of those of the ids that are still kept."""
        return list(self._read_records(ids))

    def _read_records(self, ids: Sequence[str]) -> Iterator[WorkloadRecord]:
        for start in range(0, len(ids), _RECORDS_IN_READ):
            yield from self._parsed(self._redis.hmget(self.keys.workloads, ids[start : start + _RECORDS_IN_READ]))

    def _parsed(self, stored: Iterable[bytes | None]) -> list[WorkloadRecord]:
        records: list[WorkloadRecord] = [orjson.loads(each) for each in stored if each]
        if shapes := list({record["shape"] for record in records if "shape" in record}):
            found = zip(shapes, self._redis.hmget(self.keys.waits, shapes), strict=True)
            waits = {shape: orjson.loads(wait) for shape, wait in found if wait}
            for record in records:
                if wait := waits.get(record.get("shape", "")):
                    record["waits"] = wait
        return records

    def ids(
        self,
        states: Sequence[WorkloadState],
        queues: Sequence[str] = (),
        user: str | None = None,
        limit: int | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> tuple[list[str], int]:
        """The ids of up to `limit` workloads that match, newest first, and how many match in all.

        Labels have no index, so selecting by them reads each record that matches otherwise.
        """
        if labels:
            records = self._read_records(self.ids(states, queues, user)[0])
            ids: list[str] = [each["id"] for each in records if has_labels(each["submission"].get("labels"), labels)]
            return ids[:limit], len(ids)
        reads = self._reads()
        for state, queue in product(dict.fromkeys(states), dict.fromkeys(queues) or [None]):
            index = self.keys.index(state, queue, user)
            reads.zcard(index).zrevrange(index, 0, (limit or 0) - 1)
        replies = reads.execute()
        newest = islice(merge(*replies[1::2], key=int, reverse=True), limit)
        return [workload_id.decode() for workload_id in newest], sum(replies[::2])

    def workloads(
        self,
        states: Sequence[WorkloadState] = UNFINISHED,
        *,
        queues: Sequence[str] = (),
        user: str | None = None,
        limit: int | None = None,
    ) -> tuple[list[WorkloadRecord], int]:
        """The newest `limit` workloads that match, oldest first, and how many match in all."""
        ids, total = self.ids(states, queues, user, limit)
        return self.records(ids[::-1]), total

    def counts(self) -> dict[WorkloadState, int]:
        """How many workloads are kept in each state."""
        reads, states = self._reads(), (*UNFINISHED, *FINISHED)
        for state in states:
            reads.zcard(self.keys.index(state))
        return dict(zip(states, reads.execute(), strict=True))

    def nodes(self) -> list[NodeRecord]:
        nodes: list[NodeRecord] = list(map(orjson.loads, self._redis.hvals(self.keys.nodes)))
        return sorted(nodes, key=lambda node: node["name"])

    def node(self, name: str) -> NodeRecord | None:
        stored = self._redis.hget(self.keys.nodes, name)
        return orjson.loads(stored) if stored else None

    def queues(self) -> list[QueueRecord]:
        return with_loans(map(orjson.loads, self._redis.hvals(self.keys.queues)))

    def totals(self) -> dict[str, int]:
        return {key.decode(): int(value) for key, value in self._redis.hgetall(self.keys.totals).items()}

    def watch(
        self, read: Callable[[], T], timeout_s: float | None = None, stop: threading.Event | None = None
    ) -> Iterator[T]:
        """What `read` returns now, and again whenever that changes, until the time is up.

        It rides out outages. Set `stop` before closing the link under it, which would otherwise be told as one.
        """
        give_up_at = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        seen: list[T] = []
        retrier = Retrier(self.link, "Waiting for it to come back.", stop=stop)
        while not (stop and stop.is_set()):
            with retrier:
                cursor = self._moved(b"0", 0)[0]
                while True:
                    if seen != [value := read()]:
                        seen = [value]
                        yield value
                    if (left_s := give_up_at - time.monotonic()) <= 0:
                        return
                    before, cursor = cursor, self._moved(cursor, min(left_s, LONGEST_BLOCK_S))[0]
                    if cursor == before:  # A rebuild or a failover may have started the stream anew.
                        cursor = self._moved(b"0", 0)[0]
            if time.monotonic() >= give_up_at:
                return

    def follow(
        self, workload_id: str, timeout_s: float | None = None, stop: threading.Event | None = None
    ) -> Iterator[WorkloadRecord]:
        """A workload's record each time that it changes, until it has ended or the time is up."""
        for record in self.watch(lambda: self.find(workload_id) or self.workload(workload_id), timeout_s, stop):
            yield record
            if record["state"] in FINISHED:
                return

    def wait(self, workload_id: str, timeout_s: float | None = None) -> WorkloadRecord | None:
        """A workload's record once it has ended, or None if the time is up first."""
        return next((record for record in self.follow(workload_id, timeout_s) if record["state"] in FINISHED), None)
