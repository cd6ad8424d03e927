"""Sending a client's requests from one thread. Whatever gathers during one write goes out in the next."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import redis

from ..events.connection import OUTAGES, Link
from ..events.errors import Refused
from ..events.orders import Receipt, Reply
from ..events.streams import Sender, unreachable
from ..workers.calls.storage import KEPT_S, Command, calls_key

WAITING_BYTES = 256 << 20  # With more than this unsent, whoever adds to it waits.
EVENTS_IN_MESSAGE = 1000
RETRY_S = 0.1

# Appends calls to an actor's stream, once however often it is sent.
_CALL_ACTOR = """
if tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[1]) then return end
for at = 3, #ARGV do redis.call('XADD', KEYS[1], '*', 'call', ARGV[at]) end
redis.call('EXPIRE', KEYS[1], ARGV[2])
redis.call('SET', KEYS[2], ARGV[1], 'EX', ARGV[2])
"""

logger = logging.getLogger("cohortq")


class Request(Protocol):
    adds_work: bool  # A full Redis refuses these. The others wait for room, as they make some.

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        """Return the event to send, if there still is one, and add the keys that it needs."""

    def on_receipt(self, receipt: Receipt) -> None: ...


@dataclass(slots=True)
class _Load:
    requests: list[Request] = field(default_factory=list)
    open: dict[Hashable, Any] = field(default_factory=dict)  # Those of the requests that can still grow.
    actor_calls: dict[str, list[tuple[bytes, Callable[[Exception], None]]]] = field(default_factory=dict)
    size_bytes: int = 0


class Outbox:
    """Hold `lock` to call any method but `on_reply` and `close`."""

    def __init__(self, link: Link) -> None:
        self.sender = Sender(link, "client-")
        self.lock = threading.Condition()
        self.counter_key = link.keys.sent(self.sender.id + "-calls")
        self._link = link
        self._load = _Load()
        self._unanswered: dict[int, list[Request]] = {}
        self._appends = 0
        self._closed = False
        threading.Thread(target=self._serve, name="cohortq-outbox", daemon=True).start()

    def make_room(self, size_bytes: int) -> None:
        while self._load.size_bytes > WAITING_BYTES and not self._closed:
            self.lock.wait()
        self._load.size_bytes += size_bytes

    def post(self, request: Request, key: Hashable = None) -> None:
        """With a key, `unsent` finds the request until it is sealed."""
        self._load.requests.append(request)
        self._load.open[key] = request
        self.lock.notify_all()

    def unsent(self, key: Hashable) -> Any:
        return self._load.open.get(key)

    def call_actor(self, payload: str, call: bytes, on_refusal: Callable[[Exception], None]) -> None:
        self._load.actor_calls.setdefault(payload, []).append((call, on_refusal))
        self.lock.notify_all()

    def on_reply(self, reply: Reply) -> None:
        for request, receipt in zip(self._unanswered.pop(reply["number"], ()), reply["receipts"], strict=False):
            request.on_receipt(receipt)

    def close(self) -> None:
        """What is unsent is dropped."""
        with self.lock:
            self._closed = True
            self.lock.notify_all()

    def _serve(self) -> None:
        while True:
            with self.lock:
                self.lock.wait_for(lambda: self._load.requests or self._load.actor_calls or self._closed)
                if self._closed:
                    return
                load, self._load = self._load, _Load()
                self.lock.notify_all()
            self._send(load)
            del load  # It may hold large arguments.

    def _send(self, load: _Load) -> None:
        writes: dict[str, Command] = {}
        sealed = [(request, event) for request in load.requests if (event := request.seal(writes))]
        commands, numbers = list(writes.values()), []
        try:
            for start in range(0, len(sealed), EVENTS_IN_MESSAGE):
                requests, events = zip(*sealed[start : start + EVENTS_IN_MESSAGE], strict=True)
                commands.append(self.sender.prepare(events, reply=True))
                numbers.append(self.sender.count)
                self._unanswered[self.sender.count] = list(requests)
            for payload, calls in load.actor_calls.items():
                self._appends += 1
                keys = calls_key(self._link.keys, payload), self.counter_key
                commands.append(("EVAL", _CALL_ACTOR, 2, *keys, self._appends, KEPT_S, *(call for call, _ in calls)))
            self._commit(commands)
        except (redis.RedisError, Refused) as error:
            for number in numbers:
                self._unanswered.pop(number, None)
            self._refuse([request for request, _ in sealed], load, error)

    def _commit(self, commands: list[Command]) -> None:
        """All of it is safe to repeat."""
        warned = False
        while not self._closed:
            transaction: Any = self._link.redis.pipeline()
            for command in commands:
                transaction.execute_command(*command)
            try:
                transaction.execute()
                return
            except redis.AuthenticationError:
                raise
            except OUTAGES as error:
                if not warned:
                    logger.warning("%s Work waits until it is back.", unreachable(self._link, error))
                warned = True
                time.sleep(RETRY_S)

    def _refuse(self, requests: list[Request], load: _Load, error: Exception) -> None:
        is_full = isinstance(error, redis.OutOfMemoryError)
        if is_full:
            why = "Redis is out of memory, so it takes no new work. Raise its maxmemory."
        else:  # Only the end of its message is Redis's own: the start quotes the command.
            why = f"Redis didn't take the request: {str(error).rpartition('caused error: ')[2]}"
        for calls in load.actor_calls.values():
            for _, on_refusal in calls:
                on_refusal(Refused(why))
        for request in requests:
            if is_full and not request.adds_work:
                with self.lock:
                    self.post(request)
            else:
                request.on_receipt({"error": why})
        time.sleep(RETRY_S)
