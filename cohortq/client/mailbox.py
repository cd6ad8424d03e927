"""Reading what nodes and the scheduler send to a client, from one thread, and keeping its keys in Redis in order."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
import redis

from ..events.errors import Refused
from ..events.transport.connection import LONGEST_BLOCK_S, Link
from ..events.transport.retry import RETRY_S, Retrier
from ..workers.access.calls.storage import KEPT_S, calls_key, context_key, fetch_kept, payload_key, results_key
from ..workers.access.calls.wire import CallResult, Printed, pack, unpack
from ..workers.access.locate import is_in_job
from ..workers.access.values.references import OUTLINE_MARK
from ..workers.access.views import Views
from .outbox import WRITES_KEPT_S, Outbox, logger
from .prints import show_print
from .submissions import Submission, WorkloadStatus
from .values import ClientStore

ENTRIES_IN_READ = 256
TIDY_S = 0.25  # Deleting what is no longer needed takes a write, so it is done for many calls at once.
RENEW_S = KEPT_S / 6


class Mailbox:
    """Passes each result and event to its submission."""

    def __init__(self, link: Link, client: str, outbox: Outbox, values: ClientStore) -> None:
        self.by_key: dict[str, Submission] = {}
        self.by_id: dict[str, Submission] = {}
        self.shows_prints = True
        self.unneeded: list[str] = []  # Keys to delete.
        self.unneeded_results: list[tuple[str, int]] = []  # The names of results that no call has as an input.
        self._link, self._outbox, self._values = link, outbox, values
        self._stream = link.keys.mailbox(client)
        self._cursor = self._trimmed = b"0"
        self._tidied_at = self._renewed_at = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="cohortq-mailbox", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with suppress(redis.RedisError):
            self._link.redis.xadd(self._stream, {"closed": ""})  # Wakes the thread.
            self._thread.join(1)
        with suppress(redis.RedisError):
            self._link.redis.unlink(self._stream, *self.unneeded)

    def _serve(self) -> None:
        while not self._closed.is_set():
            try:
                self._read()
                self._tidy()
                self._renew()
            except redis.RedisError as error:
                if self.by_key:
                    self._outbox.check_for_losses()
                Retrier(self._link, background=True, stop=self._closed).wait_out(error)
            except Exception:
                if not self._closed.is_set():  # Closing takes the connection from under a read.
                    logger.exception("A message to the client couldn't be handled.")

    def _read(self) -> None:
        block_s = TIDY_S if self.unneeded or self._trimmed != self._cursor else LONGEST_BLOCK_S
        streams = self._link.read({self._stream: self._cursor}, ENTRIES_IN_READ, block_s)
        for entry, fields in streams.get(self._stream, ()):
            before, self._cursor = self._cursor, entry
            if b"results" in fields:
                try:
                    results = fetch_kept(self._link, unpack(fields[b"results"]))
                except redis.RedisError:
                    self._cursor = before  # The entry is read again after the outage.
                    raise
                self._take_results(results)
            elif b"prints" in fields:
                self._take_prints(unpack(fields[b"prints"]))
            elif b"mail" in fields:
                self._take_mail(orjson.loads(fields[b"mail"]))
            elif b"standing" in fields:
                status = WorkloadStatus(*unpack(fields[b"standing"]))
                if submission := self.by_id.get(status.workload):
                    submission.on_status(status)

    def _take_prints(self, prints: list[Printed]) -> None:
        """Inside a job, only its own work's output is shown. Actors that call each other would echo it for ever."""
        for job, number, stream, text in prints if self.shows_prints else ():
            submission = self.by_id.get(job)
            if (submission and submission.is_ours) or not is_in_job():
                show_print(stream, text, submission.cell_of(number) if submission else None)

    def _take_results(self, results: list[CallResult]) -> None:
        for payload, number, fate, body in results:
            if body.startswith(OUTLINE_MARK):
                body = self._values.take_result(body)  # If no future keeps it, its files are freed.
            if submission := self.by_key.get(payload):
                submission.on_result(number, fate, body)

    def _take_mail(self, mail: list[Any]) -> None:
        """Replies come first, as they say which ids are whose."""
        for letter in mail:
            if letter["type"] == "reply":
                self._outbox.on_reply(letter)
        for letter in mail:
            if submission := self.by_id.get(letter.get("workload")):
                submission.on_event(letter)

    def _tidy(self) -> None:
        """Delete the mail that was read, and the keys that nothing needs any more."""
        if time.monotonic() - self._tidied_at < TIDY_S or not (self.unneeded or self._trimmed != self._cursor):
            return
        unneeded = self.unneeded.copy()
        pipeline: Any = self._link.redis.pipeline(transaction=False)  # A full Redis refuses any transaction.
        pipeline.xtrim(self._stream, minid=self._cursor, approximate=False).xdel(self._stream, self._cursor)
        while self.unneeded_results:
            payload, index = self.unneeded_results.pop()
            pipeline.hdel(results_key(self._link.keys, payload), index)
        if unneeded:
            pipeline.unlink(*unneeded)
        pipeline.execute()
        del self.unneeded[: len(unneeded)]
        self._trimmed, self._tidied_at = self._cursor, time.monotonic()

    def _renew(self) -> None:
        """Keep the keys of unfinished work from expiring."""
        if time.monotonic() - self._renewed_at < RENEW_S:
            return
        keys, needed = self._link.keys, set()
        for submission in list(self.by_key.values()):
            if submission.has_keys:
                needed |= {calls_key(keys, submission.key), results_key(keys, submission.key)}
            needed |= {results_key(keys, source.key) for source in submission.sources()}
            if submission.context and not submission.detached:
                needed |= {payload_key(keys, submission.key), context_key(keys, submission.context.name)}
        pipeline = self._link.redis.pipeline(transaction=False)
        for key in needed:
            pipeline.expire(key, KEPT_S)
        pipeline.expire(self._outbox.writes_key, WRITES_KEPT_S)
        pipeline.execute()
        self._renewed_at = time.monotonic()

    def follow(self, workload_id: str, payload: str | None) -> None:
        """Watch another client's workload in the views, as the scheduler sends its news only to that client."""
        threading.Thread(target=self._follow, args=[workload_id, payload], name="cohortq-follow", daemon=True).start()

    def _follow(self, workload_id: str, payload: str | None) -> None:
        """Put each change of its status in our own mailbox, so that it arrives after the results sent before it."""
        told = None
        while workload_id in self.by_id:
            try:
                for status in _statuses(self._link, workload_id, payload, self._closed):
                    if status != told and workload_id in self.by_id:
                        self._link.redis.xadd(self._stream, {"standing": pack(tuple(status))})
                        self._link.redis.expire(self._stream, KEPT_S)
                        told = status
            except Exception:  # Redis or the projector is away, or the client has closed its connections.
                pass
            self._closed.wait(RETRY_S)
        if self._closed.is_set():
            self._link.redis.close()


def _statuses(link: Link, workload_id: str, payload: str | None, closed: threading.Event) -> Iterator[WorkloadStatus]:
    try:
        for record in Views(link).follow(workload_id, LONGEST_BLOCK_S, closed):
            submission = record["submission"]
            if submission.get("program", {}).get("payload") != payload:
                raise Refused("Its handle is from another cluster.")
            is_whole = len(record["open_runs"]) == len(submission["bundles"])
            yield WorkloadStatus(workload_id, record["state"], record["reason"], is_whole)
    except Refused as error:
        yield WorkloadStatus(workload_id, "failed", str(error))
