"""Sending a client's requests from one thread. Whatever gathers during one write goes out in the next.

No write is much larger than a slice.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

import redis

from ..events.errors import Refused
from ..events.limits import into_messages
from ..events.orders import CLIENT_SENDER, Receipt, Reply
from ..events.transport.connection import Command, Link, checked
from ..events.transport.retry import RETRY_S, Retrier, explained, is_full, passes
from ..events.transport.slices import in_bounded_runs
from ..events.transport.streams import FULL, Sender, encode_message, is_always_taken, send_bounded
from ..workers.access.calls.storage import KEPT_S, calls_key

WAITING_BYTES = 256 << 20  # With more than this unsent, whoever adds to it waits.
STORED_BYTES = 1 << 30  # So do they on a shared cluster, while Redis holds more than this for their unfinished calls.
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
    """A request to the scheduler."""

    @property
    def has_ended(self) -> bool:
        """Whether nothing waits for it any more."""

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        """Return the event to send, if there still is one, and add the commands that store what it needs."""

    def on_receipt(self, receipt: Receipt) -> None:
        """Take the scheduler's answer. A second one follows if a failover loses the request or the first answer."""


class ActorCall(NamedTuple):
    """How the outbox follows one call to an actor."""

    is_unanswered: Callable[[], bool]
    fail: Callable[[Exception], None]


class _Sealed(NamedTuple):
    """A request that can no longer change."""

    request: Sendable
    event: dict[str, Any]
    writes: dict[str, Command]
    size_bytes: int


class _Append(NamedTuple):
    """Calls to one actor, each with its packed entry."""

    payload: str
    calls: list[tuple[bytes, ActorCall]]
    size_bytes: int


@dataclass(slots=True)
class _Load:
    """What has gathered since the last write."""

    requests: list[Sendable] = field(default_factory=list)
    open: dict[Hashable, Any] = field(default_factory=dict)  # Those of the requests that can still grow.
    actor_calls: dict[str, list[tuple[bytes, ActorCall]]] = field(default_factory=dict)
    size_bytes: int = 0
    is_due: bool = False


class _Write(NamedTuple):
    """What one transaction held."""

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


def again_later(send: Callable[[], None]) -> None:
    """For what must arrive, after Redis has refused or lost it."""
    timer = threading.Timer(RETRY_S, send)
    timer.daemon = True
    timer.start()


class Outbox:
    """Sends requests and actors' calls. Hold `lock` to call `make_room`, `post`, `unsent` or `call_actor`."""

    def __init__(self, link: Link) -> None:
        self.sender = Sender(link, CLIENT_SENDER)
        self.lock = threading.Condition()
        self.appends_key = link.keys.sent(self.sender.id + "-calls")
        self.writes_key = link.keys.sent(self.sender.id + "-writes")
        self._link = link
        self._load = _Load()
        self._asked: dict[int, Sequence[Sendable]] = {}  # By message, for as long as its write is remembered.
        self._stop = threading.Event()
        self._stored: dict[Hashable, int] = {}  # On a shared cluster, the bytes of each unfinished payload and call.
        self._stored_bytes = 0
        self._append_numbers = count(1)
        self._written = 0
        self._remembered: list[_Write] = []
        self._prune_at = 0
        self._loads_taken = self._loads_sent = 0
        self._closed = False
        threading.Thread(target=self._serve, name="cohortq-outbox", daemon=True).start()

    def make_room(self, size_bytes: int) -> None:
        """Wait until there is room for more unsent bytes, and count them."""
        while self._load.size_bytes > WAITING_BYTES or self._stored_bytes > STORED_BYTES:
            if self._closed:
                break
            self.lock.wait()
        self._load.size_bytes += size_bytes

    def note_stored(self, work: Hashable, size_bytes: int) -> None:
        """Count what Redis holds for some work, until `note_freed`, if that Redis is other users' too."""
        if self._link.keys.owner:
            with self.lock:
                self._stored[work] = size_bytes
                self._stored_bytes += size_bytes

    def note_freed(self, work: Hashable) -> None:
        if work in self._stored:
            with self.lock:
                was_full = self._stored_bytes > STORED_BYTES
                self._stored_bytes -= self._stored.pop(work, 0)
                if was_full:
                    self.lock.notify_all()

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
        """Have the requests failed that a failover lost. Any write finds them, so this makes an empty one."""
        with self.lock:
            self._wake()

    def flush(self, timeout_s: float | None = None) -> None:
        """Wait until all that was posted so far has been written to Redis, or refused."""
        with self.lock:
            last_load = self._loads_taken + self._load.is_due
            self.lock.wait_for(lambda: self._closed or self._loads_sent >= last_load, timeout_s)

    def on_reply(self, reply: Reply) -> None:
        for request, receipt in zip(self._asked.get(reply["number"], ()), reply["receipts"], strict=False):
            request.on_receipt(receipt)

    def close(self) -> None:
        """Stop sending. What is unsent is dropped."""
        self._stop.set()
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
            del load  # It may hold large values.

    def _send(self, load: _Load) -> None:
        parts: list[_Sealed | _Append] = [*filter(None, map(self._seal, load.requests))]
        for payload, calls in load.actor_calls.items():
            parts += [_Append(payload, *run) for run in in_bounded_runs(calls, [len(body) for body, _ in calls])]
        for run, _ in in_bounded_runs(parts, [part.size_bytes for part in parts]):
            sealed = [part for part in run if type(part) is _Sealed]
            self._write(sealed, [part for part in run if type(part) is _Append])

    def _seal(self, request: Sendable) -> _Sealed | None:
        """The request as it is to be written now. None if it is withdrawn or refused."""
        writes: dict[str, Command] = {}
        if not (event := request.seal(writes)):
            return None
        try:
            event_bytes = len(encode_message([event]))
        except Refused as error:
            request.on_receipt({"error": str(error)})
            return None
        stored_bytes = sum(len(word) for write in writes.values() for word in write if isinstance(word, bytes))
        return _Sealed(request, event, writes, event_bytes + stored_bytes)

    def _write(self, sealed: list[_Sealed], appends: list[_Append]) -> None:
        """Send one transaction, and fail the earlier ones that Redis turns out to have lost."""
        number, first_message = self._written + 1, self.sender.count + 1
        values = {key: command for each in sealed for key, command in each.writes.items()}
        counting = "SET", self.writes_key, number, "EX", WRITES_KEPT_S, "GET"
        commands = [counting, *values.values(), *self._messages(sealed), *map(self._append_command, appends)]
        calls = [call for append in appends for _, call in append.calls]
        write = _Write(number, [each.request for each in sealed], calls, range(first_message, self.sender.count + 1))
        try:
            replies = self._through_outages([("MULTI",), *commands, ("EXEC",)])
        except (redis.RedisError, Refused) as error:
            self._forget(write)
            if not is_full(error):
                write.fail(f"The request wasn't sent. {explained(error, self._link)}")
            else:
                write._replace(requests=[each.request for each in sealed if not is_always_taken(each.event)]).fail(FULL)
                self._write_into_full([each for each in sealed if is_always_taken(each.event)])
            return
        survived = int(replies[0] or 0) if replies else number
        while self._remembered and self._remembered[-1].number > survived:
            self._forget(lost := self._remembered.pop())
            lost.fail("Redis lost the request in a failover, after it had taken it. It may have run.")
        self._written = write.number
        self._remember(write)

    def _write_into_full(self, sealed: list[_Sealed]) -> None:
        """Send the requests that a full Redis must take. It refuses every transaction, so they go without one."""
        first_message = self.sender.count + 1
        commands = list(self._messages(sealed, even_if_full=True))
        write = _Write(
            self._written, [each.request for each in sealed], [], range(first_message, self.sender.count + 1)
        )
        self._remember(write)
        try:
            for command in commands:
                self._through_outages([command])
        except (redis.RedisError, Refused) as error:
            write.fail(f"The request wasn't sent. {explained(error, self._link)}")

    def _remember(self, write: _Write) -> None:
        """Keep a write for as long as anything waits for it. The others are dropped whenever the list has doubled."""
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

    def _messages(self, sealed: list[_Sealed], even_if_full: bool = False) -> Iterator[Command]:
        for run in into_messages([each.event for each in sealed], _EVENTS_IN_MESSAGE):
            part = sealed[run]
            yield self.sender.prepare([each.event for each in part], reply=True, even_if_full=even_if_full)
            self._asked[self.sender.count] = [each.request for each in part]

    def _append_command(self, append: _Append) -> Command:
        keys = calls_key(self._link.keys, append.payload), self.appends_key
        return "EVAL", _CALL_ACTOR, 2, *keys, next(self._append_numbers), KEPT_S, *(body for body, _ in append.calls)

    def _through_outages(self, commands: list[Command]) -> list[Any]:
        """The last command's replies, or none if the outbox is closed first. The commands must be safe to repeat."""
        while not self._closed:
            try:
                return checked(send_bounded(self._link, commands)[-1])
            except redis.RedisError as error:
                if is_full(error) or not passes(error):
                    raise
                Retrier(self._link, "Work waits until it is back.", stop=self._stop).wait_out(error)
        return []
