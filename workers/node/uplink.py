"""One incarnation's traffic with Redis. It is in threads, so that jobs and their limits go on while Redis is away."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import orjson
import redis

from ...events.codec import Position, position_of
from ...events.orders import NODE_SENDER, Order
from ...events.reports import Report
from ...events.transport.connection import LONGEST_BLOCK_S, Command, Link
from ...events.transport.retry import Retrier, raise_passing
from ...events.transport.streams import Sender

TRIM_EVERY = 256  # Entries of the orders stream.
COUNT_TTL_S = 7 * 86_400  # An expired count of our messages would look like a lost one, so it is renewed daily.
_RENEW_S = 86_400

logger = logging.getLogger("cohortq.node")

_Batch = tuple[list[Command], list[Report]]


class Listener(Protocol):
    """Called in the uplink's threads."""

    def ordered(self, orders: list[Order]) -> None: ...
    def join_refused(self, reason: str) -> None: ...
    def history_lost(self) -> None: ...
    def all_written(self) -> None: ...


class Uplink:
    def __init__(self, link: Link, listener: Listener) -> None:
        self._link, self._listener = link, listener
        self._sender = Sender(link, NODE_SENDER)
        self.incarnation = self._sender.id
        self._orders = link.keys.orders(self.incarnation)
        self._mailbox = link.keys.mailbox(self.incarnation)
        self._count = link.keys.sent(self.incarnation)
        self._acknowledged = 0
        self._outcomes_sent = self._outcomes_written = 0
        self._batches: SimpleQueue[_Batch | None] = SimpleQueue()
        self._fetches: SimpleQueue[tuple[Sequence[Command], Callable[[list[Any]], None]] | None] = SimpleQueue()
        self._closed = threading.Event()
        self._retrier = Retrier(link, "Jobs go on meanwhile.", background=True, stop=self._closed)

    def open(self) -> None:
        for loop in self._write_batches, self._read_orders, self._serve_fetches:
            threading.Thread(target=loop, name=f"cohortq{loop.__name__}", daemon=True).start()

    def send(self, commands: list[Command], reports: list[Report]) -> None:
        self._outcomes_sent += _count_outcomes(reports)
        self._batches.put((commands, reports))

    @property
    def owes_outcomes(self) -> bool:
        return self._outcomes_written < self._outcomes_sent

    def fetch(self, commands: Sequence[Command], on_replies: Callable[[list[Any]], None]) -> None:
        self._fetches.put((commands, on_replies))

    def finish(self) -> None:
        """Nothing more will be sent. `all_written` follows."""
        self._batches.put(None)

    def close(self) -> None:
        self._closed.set()
        self._batches.put(None)
        self._fetches.put(None)

    def _write_batches(self) -> None:
        """What piles up during one write goes in the next."""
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
        with suppress(redis.RedisError):
            self._link.redis.delete(self._orders, self._mailbox, self._count)
        self._listener.all_written()

    def _write(self, commands: list[Command], reports: list[Report]) -> None:
        if reports:
            commands.append(self._sender.prepare(reports, reply=self._sender.count == 0))  # The first is the join.
        commands = [("GET", self._count), *commands, ("EXPIRE", self._count, COUNT_TTL_S)]
        if replies := self._persist(self._link.transact, commands):
            if int(replies[0] or 0) < self._acknowledged:
                self._listener.history_lost()
            self._acknowledged = self._sender.count
            self._outcomes_written += _count_outcomes(reports)
            for error in (reply for reply in replies if isinstance(reply, Exception)):
                logger.error("Redis refused a write: %s", error)

    def _serve_fetches(self) -> None:
        while fetch := self._fetches.get():
            commands, on_replies = fetch
            if (replies := self._persist(self._link.exchange, commands)) is not None:
                on_replies(replies)

    def _persist(self, send: Callable[[Sequence[Command]], list[Any]], commands: Sequence[Command]) -> list[Any] | None:
        """Try until Redis takes the commands, or else until the uplink is closed."""
        while not self._closed.is_set():
            with self._retrier:
                return raise_passing(send(commands))
        return None

    def _read_orders(self) -> None:
        cursors: dict[str, bytes | str] = {self._mailbox: "0", self._orders: "0"}
        last, untrimmed, in_doubt = Position(), 0, False
        while not self._closed.is_set():
            try:
                if in_doubt and not self._history_survives(last):
                    return self._listener.history_lost()
                if untrimmed >= TRIM_EVERY:
                    self._link.redis.xtrim(self._orders, minid=cursors[self._orders], approximate=False)
                    untrimmed = 0
                streams = self._link.read(cursors, 1000, LONGEST_BLOCK_S)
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
        count: Any = self._link.redis.get(self._count)
        if int(count or 0) < acknowledged:
            return False
        entries: Any = self._link.redis.xrange(self._link.keys.log, min=f"{last.seq}-0", count=1)
        if not (last.seq and entries):
            return not last.seq
        found = position_of(orjson.loads(entries[0][1][b"event"]))
        return found.seq > last.seq or found == last  # What was trimmed since had been archived.


def _count_outcomes(reports: list[Report]) -> int:
    return sum(report["type"] == "task.finished" for report in reports)
