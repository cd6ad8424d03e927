"""Reading the inbox. It holds only what no pass has consumed, as a commit trims what it took."""

from collections import deque
from typing import Any, NamedTuple

import orjson

from ...events import limits
from ...events.transport.connection import Entry, Link

_ENTRIES_IN_READ = 1000
_EVENTS_IN_BURST = 2000  # A burst ends with the message that passes this.
_CONTAINERS = dict, list


class Message(NamedTuple):
    id: bytes
    sender: str
    reply_number: int | None  # Its number, if its sender waits for a reply.
    events: list[Any]
    fault: str | None = None  # Why it is rejected whole.


class Inbox:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._entries: deque[Entry] = deque()

    def take(self, block_s: float) -> list[Message]:
        """The next burst. The one before must have been committed."""
        if not self._entries:
            stream = self._link.keys.inbox
            self._entries.extend(self._link.read({stream: "0"}, _ENTRIES_IN_READ, block_s).get(stream, ()))
        burst, events = [], 0
        while self._entries and events < _EVENTS_IN_BURST:
            burst.append(message := parse(*self._entries.popleft()))
            events += len(message.events)
        return burst


def parse(entry_id: bytes, fields: dict[bytes, bytes]) -> Message:
    """Anyone can append anything, so this never raises."""
    sender = fields.get(b"sender", b"")[: limits.NAME_LENGTH].decode(errors="replace")
    number = fields.get(b"number", b"")
    awaited = sender and fields.get(b"reply") == b"1" and number.isdigit() and len(number) < 19
    reply_number = int(number) if awaited else None
    try:
        return Message(entry_id, sender, reply_number, _events_in(fields.get(b"event")))
    except ValueError as error:
        return Message(entry_id, sender, reply_number, [], f"Inbox entry {entry_id.decode()} {error}.")


def is_too_deep(event: object) -> bool:
    """Whether lists and objects nest so deep that code which recurses could run out of stack."""
    try:
        written = orjson.dumps(event)
    except orjson.JSONEncodeError:  # It writes fewer levels than it reads.
        return True
    if written.count(b"[") + written.count(b"{") <= limits.NESTING:
        return False
    level: Any = [[event]]
    for _ in range(limits.NESTING + 1):
        values = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        if not (level := [inner for each in values for inner in each if isinstance(inner, _CONTAINERS)]):
            return False
    return True


def _events_in(body: bytes | None) -> list[Any]:
    if body is None:
        raise ValueError("has no field named event")
    if len(body) > limits.MESSAGE_BYTES:
        raise ValueError(f"has {len(body):,} bytes, and the limit is {limits.MESSAGE_BYTES:,}")
    try:
        parsed = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"can't be read as JSON: {error}") from None
    events = parsed if isinstance(parsed, list) else [parsed]
    if len(events) > limits.EVENTS_IN_MESSAGE:
        raise ValueError(f"has {len(events):,} events, and the limit is {limits.EVENTS_IN_MESSAGE:,}")
    return events
