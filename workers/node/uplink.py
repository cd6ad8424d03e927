"""One incarnation's traffic with Redis. It is in threads, so that jobs and their limits go on while Redis is away."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

import orjson
import redis

from ...events.codec import Position, position_of
from ...events.errors import CohortqError
from ...events.limits import into_messages
from ...events.orders import NODE_SENDER, Order
from ...events.reports import Report
from ...events.transport.connection import SILENCE_S, URGENT_BLOCK_S, Command, Link, checked, size_bytes
from ...events.transport.retry import Retrier, is_full, raise_passing
from ...events.transport.slices import in_bounded_runs
from ...events.transport.streams import Sender
from ..access.calls.storage import without_bulk
from ..access.health import Progress

T = TypeVar("T")

TRIM_EVERY = 256  # Entries of the orders stream.
COUNT_TTL_S = 7 * 86_400  # An expired count of our messages would look like a lost one, so it is renewed daily.
_RENEW_S = 86_400
_REPORTS_IN_MESSAGE = 2000
_SMALL_WRITE_BYTES = 64 << 10  # Results beyond this don't get into a full Redis.

logger = logging.getLogger("cohortq.node")

_Batch = tuple[list[Command], list[Report]]


class Listener(Protocol):
    """What an uplink tells its node. These are called in the uplink's threads."""

    def ordered(self, orders: list[Order]) -> None: ...
    def join_refused(self, reason: str) -> None: ...
    def history_lost(self) -> None: ...
    def all_written(self) -> None: ...


class Uplink:
    """Writes a node's reports and results, reads its orders, and fetches what its runners ask for.

    Each of these has a thread and a connection of its own, so none holds up another.
    """

    def __init__(self, link: Link, listener: Listener) -> None:
        self._link, self._listener = link, listener
        self._sender = Sender(link, NODE_SENDER, COUNT_TTL_S)
        self.incarnation = self._sender.id
        self._orders = link.keys.orders(self.incarnation)
        self._mailbox = link.keys.mailbox(self.incarnation)
        self._count = link.keys.sent(self.incarnation)
        self.progress = Progress()  # Of the writes.
        self._has_asked_to_join = False
        self._acknowledged = 0  # The number of the last message that Redis took.
        self._outcomes_sent = self._outcomes_written = 0
        self.batches_sent = self.batches_written = 0  # How many calls of `send` there were, and how many Redis has.
        self._batches: SimpleQueue[_Batch | None] = SimpleQueue()
        self._fetches: SimpleQueue[tuple[Sequence[Command], Callable[[list[Any]], None]] | None] = SimpleQueue()
        self._closed = threading.Event()
        self._retrier = Retrier(link, "Jobs go on meanwhile.", background=True, stop=self._closed)

    def open(self) -> None:
        for loop in self._write_batches, self._read_orders, self._serve_fetches:
            threading.Thread(target=loop, name=f"cohortq{loop.__name__}", daemon=True).start()

    def send(self, commands: list[Command], reports: list[Report]) -> None:
        self._outcomes_sent += _count_outcomes(reports)
        self.batches_sent += 1
        self._batches.put((commands, reports))

    @property
    def owes_outcomes(self) -> bool:
        """Whether the end of some task is not in Redis yet."""
        return self._outcomes_written < self._outcomes_sent

    def fetch(self, commands: Sequence[Command], on_replies: Callable[[list[Any]], None]) -> None:
        self._fetches.put((commands, on_replies))

    def transfer(self, move: Callable[[threading.Event], T], on_done: Callable[[T | CohortqError], None]) -> None:
        """Run a long read beside the other traffic. `move` is given the event that says to stop."""

        def run() -> None:
            try:
                outcome: T | CohortqError = move(self._closed)
            except CohortqError as error:
                outcome = error
            if not self._closed.is_set():
                on_done(outcome)

        threading.Thread(target=run, name="cohortq_transfer", daemon=True).start()

    def finish(self) -> None:
        """Say that nothing more will be sent. The listener hears `all_written` once the rest is in Redis."""
        self._batches.put(None)

    def close(self) -> None:
        self._closed.set()
        self._batches.put(None)
        self._fetches.put(None)

    def _write_batches(self) -> None:
        """Write until `finish` or `close`. What piles up during one write goes in the next."""
        batches: list[_Batch | None] = []
        while None not in batches:
            try:
                batches = [self._batches.get(timeout=_RENEW_S)]
            except Empty:
                batches = []
            batches += [self._batches.get() for _ in range(self._batches.qsize())]
            self._write(
                [command for batch in batches if batch for command in batch[0]],
                [report for batch in batches if batch for report in batch[1]],
            )
            if not self._closed.is_set():
                self.batches_written += len(batches) - batches.count(None)
        with suppress(redis.RedisError):
            self._link.redis.delete(self._orders, self._mailbox, self._count)
        self._listener.all_written()

    def _write(self, commands: list[Command], reports: list[Report]) -> None:
        """Write the commands in order, and the first of the reports with the last of them."""
        *earlier, last = in_bounded_runs(commands, map(size_bytes, commands))
        for run in earlier:
            self._send(*run, reports=[])
        first, *later = list(into_messages(reports, _REPORTS_IN_MESSAGE)) or [slice(0)]
        self._send(*last, reports[first])
        for part in later:
            self._send([], 0, reports[part])
        if not self._closed.is_set():
            self._outcomes_written += _count_outcomes(reports)

    def _send(self, writes: list[Command], writes_bytes: int, reports: list[Report]) -> None:
        """Send one message, through any outage. A full Redis takes it too, less any large results."""
        is_join = bool(reports) and not self._has_asked_to_join  # The only report that is answered.
        self._has_asked_to_join |= is_join
        is_small = writes_bytes <= _SMALL_WRITE_BYTES
        message = self._sender.prepare(reports, reply=is_join, writes=writes, even_if_full=is_small)
        self.progress.expect()
        while not self._closed.is_set():
            try:
                known, *errors = self._link.call(*message, urgent=True)
            except redis.RedisError as error:
                self._retrier.wait_out(error)
                if is_full(error):
                    writes = [without_bulk(write, error) for write in writes]
                    message = self._sender.prepare(reports, reply=is_join, writes=writes, even_if_full=True)
                continue
            if known < self._acknowledged:
                self._listener.history_lost()
            self._acknowledged = self._sender.count
            self.progress.made()
            for refusal in errors:
                if b"requires the key to exist" not in refusal:  # A client may have deleted its actor's stream.
                    logger.error("Redis refused a write: %s", refusal.decode(errors="replace"))
            return

    def _serve_fetches(self) -> None:
        while fetch := self._fetches.get():
            commands, on_replies = fetch
            while not self._closed.is_set():
                with self._retrier:
                    on_replies(raise_passing(self._link.exchange(commands, SILENCE_S)))
                    break

    def _read_orders(self) -> None:
        """Pass on orders, and the answer to the join. After any doubt, check that a failover has lost nothing."""
        cursors: dict[str, bytes | str] = {self._mailbox: "0", self._orders: "0"}
        last, untrimmed, in_doubt = Position(), 0, False
        while not self._closed.is_set():
            try:
                if in_doubt and not self._history_survives(last):
                    return self._listener.history_lost()
                if untrimmed >= TRIM_EVERY:
                    self._link.call("XTRIM", self._orders, "MINID", cursors[self._orders], urgent=True)
                    untrimmed = 0
                streams = self._link.read(cursors, 1000, URGENT_BLOCK_S, urgent=True)
            except redis.RedisError as error:
                in_doubt = True
                self._retrier.wait_out(error)
                continue
            in_doubt = not streams  # The connection can also be replaced with no error, between two reads.
            for _, fields in streams.get(self._mailbox, ()):
                cursors.pop(self._mailbox, None)
                for receipt in orjson.loads(fields[b"mail"])[0]["receipts"][:1]:
                    if "error" in receipt:
                        self._listener.join_refused(receipt["error"])
            if entries := streams.get(self._orders):
                cursors[self._orders], newest = entries[-1]
                last = Position(int(entries[-1][0].partition(b"-")[0]), int(newest[b"crc"], 16))
                untrimmed += len(entries)
                self._listener.ordered([order for _, fields in entries for order in orjson.loads(fields[b"orders"])])
        return None

    def _history_survives(self, last: Position) -> bool:
        """Whether Redis still has the reports that it acknowledged, and the pass that gave our last orders."""
        acknowledged = self._acknowledged
        first_since = "XRANGE", self._link.keys.log, f"{last.seq}-0", "+", "COUNT", 1
        count, entries = checked(self._link.exchange([("GET", self._count), first_since], SILENCE_S))
        if int(count or 0) < acknowledged:
            return False
        if not (last.seq and entries):
            return not last.seq
        found = position_of(orjson.loads(entries[0][1][1]))
        return found.seq > last.seq or found == last  # What was trimmed since had been archived.


def _count_outcomes(reports: list[Report]) -> int:
    return sum(report["type"] == "task.finished" for report in reports)
