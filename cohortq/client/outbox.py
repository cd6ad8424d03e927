"""Sending a client's requests from one thread. Whatever gathers during one write goes out in the next."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import ceil
from typing import Any, NamedTuple, Protocol

import redis

from ..events.errors import Refused
from ..events.orders import Receipt, Reply
from ..events.transport.connection import Command, Link, checked
from ..events.transport.retry import RETRY_S, Retrier, explained, is_full, passes
from ..events.transport.streams import FULL, Sender
from ..workers.access.calls.storage import KEPT_S, calls_key

WAITING_BYTES = 256 << 20  # With more than this unsent, whoever adds to it waits.
_EVENTS_IN_MESSAGE = 1000
# A client numbers its writes, to learn which of them a failover lost. An expired count would look like a loss.
WRITES_KEPT_S = 86_400

# Appends calls to an actor's stream, once however often it is sent.
_CALL_ACTOR = """
if tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[1]) then return end
for at = 3, #ARGV do redis.call('XADD', KEYS[1], '*', 'call', ARGV[at]) end
redis.call('EXPIRE', KEYS[1], ARGV[2])
redis.call('SET', KEYS[2], ARGV[1], 'EX', ARGV[2])
"""

logger = logging.getLogger("cohortq")


class Sendable(Protocol):
    adds_work: bool  # A full Redis refuses these. The others wait for room, as they make some.

    @property
    def has_ended(self) -> bool:
        """Nothing waits for it any more."""

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        """Return the event to send, if there still is one, and add the keys that it needs."""

    def on_receipt(self, receipt: Receipt) -> None:
        """Another comes if a failover loses the request, or the pass that answered it."""


class ActorCall(NamedTuple):
    is_unanswered: Callable[[], bool]
    fail: Callable[[Exception], None]


@dataclass(slots=True)
class _Load:
    requests: list[Sendable] = field(default_factory=list)
    open: dict[Hashable, Any] = field(default_factory=dict)  # Those of the requests that can still grow.
    actor_calls: dict[str, list[tuple[bytes, ActorCall]]] = field(default_factory=dict)
    size_bytes: int = 0
    is_due: bool = False


class _Write(NamedTuple):
    number: int
    requests: list[Sendable]
    actor_calls: list[ActorCall]
    messages: range  # Their numbers.

    @property
    def is_awaited(self) -> bool:
        has_request = any(not request.has_ended for request in self.requests)
        return has_request or any(call.is_unanswered() for call in self.actor_calls)

    def fail(self, why: str) -> None:
        for call in self.actor_calls:
            call.fail(Refused(why))
        for request in self.requests:
            request.on_receipt({"error": why})


class Outbox:
    """Hold `lock` to call `make_room`, `post`, `unsent` or `call_actor`."""

    def __init__(self, link: Link) -> None:
        self.sender = Sender(link, "client-")
        self.lock = threading.Condition()
        self.appends_key = link.keys.sent(self.sender.id + "-calls")
        self.writes_key = link.keys.sent(self.sender.id + "-writes")
        self._link = link
        self._load = _Load()
        self._asked: dict[int, Sequence[Sendable]] = {}  # By message, for as long as its write is remembered.
        self._append_numbers = count(1)
        self._written = 0
        self._remembered: list[_Write] = []
        self._prune_at = 0
        self._loads_taken = self._loads_sent = 0
        self._closed = False
        threading.Thread(target=self._serve, name="cohortq-outbox", daemon=True).start()

    def make_room(self, size_bytes: int) -> None:
        while self._load.size_bytes > WAITING_BYTES and not self._closed:
            self.lock.wait()
        self._load.size_bytes += size_bytes

    def post(self, request: Sendable, key: Hashable = None) -> None:
        """With a key, `unsent` finds the request until it is sealed."""
        self._load.requests.append(request)
        self._load.open[key] = request
        self._wake()

    def unsent(self, key: Hashable) -> Any:
        return self._load.open.get(key)

    def call_actor(self, payload: str, body: bytes, call: ActorCall) -> None:
        self._load.actor_calls.setdefault(payload, []).append((body, call))
        self._wake()

    def _wake(self) -> None:
        if not self._load.is_due:
            self._load.is_due = True
            self.lock.notify_all()

    def check_for_losses(self) -> None:
        """Any write does that, even an empty one."""
        with self.lock:
            self._wake()

    def flush(self, timeout_s: float | None = None) -> None:
        """Wait until all that was posted so far has been written to Redis, or refused."""
        with self.lock:
            last = self._loads_taken + self._load.is_due
            self.lock.wait_for(lambda: self._closed or self._loads_sent >= last, timeout_s)

    def on_reply(self, reply: Reply) -> None:
        for request, receipt in zip(self._asked.get(reply["number"], ()), reply["receipts"], strict=False):
            request.on_receipt(receipt)

    def close(self) -> None:
        """What is unsent is dropped."""
        with self.lock:
            self._closed = True
            self.lock.notify_all()

    def _serve(self) -> None:
        while True:
            with self.lock:
                self._loads_sent = self._loads_taken
                self.lock.notify_all()
                self.lock.wait_for(lambda: self._load.is_due or self._closed)
                self._loads_taken += 1
                if self._closed:
                    return
                load, self._load = self._load, _Load()
                self.lock.notify_all()
            self._send(load)
            del load  # It may hold large arguments.

    def _send(self, load: _Load) -> None:
        writes: dict[str, Command] = {}
        sealed = [(request, event) for request in load.requests if (event := request.seal(writes))]
        calls = [call for calls in load.actor_calls.values() for _, call in calls]
        first = self.sender.count + 1
        messages = range(first, first + ceil(len(sealed) / _EVENTS_IN_MESSAGE))
        write = _Write(self._written + 1, [request for request, _ in sealed], calls, messages)
        try:
            survived = self._commit([*writes.values(), *self._messages(sealed), *self._appends(load)], write.number)
        except (redis.RedisError, Refused) as error:
            self._forget(write)
            self._refuse(write, error)
            return
        while self._remembered and self._remembered[-1].number > survived:
            self._forget(lost := self._remembered.pop())
            lost.fail("Redis lost the request in a failover, after it had taken it. It may have run.")
        self._written = write.number
        self._remember(write)

    def _remember(self, write: _Write) -> None:
        """For as long as anything waits for it. The others are dropped whenever the list has doubled."""
        if len(self._remembered) >= self._prune_at:
            earlier, self._remembered = self._remembered, []
            for each in earlier:
                if each.is_awaited:
                    self._remembered.append(each)
                else:
                    self._forget(each)
            self._prune_at = 2 * len(self._remembered)
        self._remembered.append(write)

    def _forget(self, write: _Write) -> None:
        for number in write.messages:
            self._asked.pop(number, None)

    def _messages(self, sealed: list[tuple[Sendable, dict[str, Any]]]) -> Iterator[Command]:
        for start in range(0, len(sealed), _EVENTS_IN_MESSAGE):
            requests, events = zip(*sealed[start : start + _EVENTS_IN_MESSAGE], strict=True)
            yield self.sender.prepare(events, reply=True)
            self._asked[self.sender.count] = requests

    def _appends(self, load: _Load) -> Iterator[Command]:
        for payload, calls in load.actor_calls.items():
            keys = calls_key(self._link.keys, payload), self.appends_key
            yield "EVAL", _CALL_ACTOR, 2, *keys, next(self._append_numbers), KEPT_S, *(body for body, _ in calls)

    def _commit(self, commands: list[Command], number: int) -> int:
        """Write through any outage, as all of it is safe to repeat. Returns the last write that Redis knew before."""
        commands = [("SET", self.writes_key, number, "EX", WRITES_KEPT_S, "GET"), *commands]
        while not self._closed:
            try:
                return int(checked(self._link.transact(commands))[0] or 0)
            except redis.RedisError as error:
                if is_full(error) or not passes(error):
                    raise
                Retrier(self._link, "Work waits until it is back.").wait_out(error)
        return number

    def _refuse(self, write: _Write, error: Exception) -> None:
        if is_full(error):
            with self.lock:
                for request in write.requests:
                    if not request.adds_work:
                        self.post(request)
            write = write._replace(requests=[request for request in write.requests if request.adds_work])
            write.fail(FULL)
        else:
            write.fail(f"The request wasn't sent. {explained(error)}")
        time.sleep(RETRY_S)
