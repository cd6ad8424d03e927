"""Reading the inbox. It holds only what no pass has consumed, as a commit trims what it took."""

from collections import deque
from math import inf
from typing import Any, NamedTuple

import orjson

from ...events import limits
from ...events.transport.connection import Entry, Link, checked, with_fields, xread
from ...services.intake.receive import Message

_ENTRIES_IN_READ = 1000
BYTES_IN_READ = 4 << 20  # And so in a burst, which is a part of one read. An entry that is larger is read alone.
_WEIGHT_OF_BURST = 250_000  # Some 2,000 ordinary events. A message that is heavier is a burst of its own.
TERMS_TO_FAIL = 4  # An entry that this many terms in a row began with, and didn't commit, is rejected.

# XREAD can bound only the number of entries, and not their size. This also says whether it has read them all.
_READ = """
local entries, from, room = {}, '-', tonumber(ARGV[2])
while #entries < tonumber(ARGV[1]) do
  local entry = redis.call('XRANGE', KEYS[1], from, '+', 'COUNT', 1)[1]
  if not entry then return {entries, 1} end
  for _, word in ipairs(entry[2]) do room = room - #word end
  if room < 0 and #entries > 0 then break end
  entries[#entries + 1], from = entry, '(' .. entry[1]
end
return {entries, 0}
"""
# Counts the terms in a row that began with one entry. Deleting first lets it run when Redis is full.
_COUNT_TERM = """
local entry, terms = string.match(redis.call('GET', KEYS[1]) or '', '(.+) (%d+)')
local earlier = entry == ARGV[1] and tonumber(terms) or 0
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1] .. ' ' .. (earlier + 1))
return earlier
"""


class InboxEntry(NamedTuple):
    id: bytes
    reply_number: int | None  # Its number, if its sender waits for a reply.
    message: Message
    weight: int = 0


class Inbox:
    """Cuts the inbox into bursts, for one term.

    An entry may end every term that tries it, because Redis hangs up on its commit or the scheduler dies of it. So
    the terms that begin with one entry are counted. After one such term, entries are served one at a time until the
    guilty one is first, and after `TERMS_TO_FAIL` that one is rejected.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._entries: deque[Entry] = deque()
        self.taken_until = 0.0  # Every entry that was sent before this time has been taken.
        self._is_counted = False
        self._one_at_a_time = False

    def take(self, block_s: float) -> list[InboxEntry]:
        """The next burst, waiting up to `block_s` for it. The one before must have been committed."""
        read_all = False
        if not self._entries:
            entries, read_all = self._read(block_s)
            self._entries.extend(entries)
            self._one_at_a_time = False
        burst = self._next_burst()
        # An entry's id starts with the time at which it was added, in milliseconds.
        self.taken_until = inf if read_all and not self._entries else int(burst[-1].id.partition(b"-")[0]) / 1000
        return burst

    def _next_burst(self) -> list[InboxEntry]:
        if self._entries and not self._is_counted:
            self._is_counted = True
            failed_terms = self._link.call("EVAL", _COUNT_TERM, 1, self._link.keys("first-entry"), self._entries[0][0])
            self._one_at_a_time = failed_terms > 0
            if failed_terms >= TERMS_TO_FAIL:
                return [_given_up(parse(*self._entries.popleft()), failed_terms)]
        burst: list[InboxEntry] = []
        weight = 0
        while self._entries and weight < _WEIGHT_OF_BURST and not (burst and self._one_at_a_time):
            entry = parse(*self._entries[0])
            if burst and entry.weight > _WEIGHT_OF_BURST:
                break
            self._entries.popleft()
            burst.append(entry)
            weight += entry.weight
        return burst

    def _read(self, block_s: float) -> tuple[list[Entry], bool]:
        stream = self._link.keys.inbox
        wait = [xread({stream: "0"}, 1, block_s)] if block_s > 0 else []
        replies = self._link.exchange([*wait, ("EVAL", _READ, 1, stream, _ENTRIES_IN_READ, BYTES_IN_READ)])
        entries, read_all = checked(replies)[-1]
        return with_fields(entries), bool(read_all)


def _given_up(entry: InboxEntry, failed_terms: int) -> InboxEntry:
    fault = (
        f"The scheduler failed {failed_terms} times to commit inbox entry {entry.id.decode()}. What it causes may be "
        "too large for Redis's proto-max-bulk-len or client-query-buffer-limit. The scheduler's log has the errors."
    )
    # If even its rejection keeps failing, the reply, with a receipt for each event, is what is too large.
    reply_number = entry.reply_number if failed_terms < 2 * TERMS_TO_FAIL else None
    return InboxEntry(entry.id, reply_number, entry.message._replace(fault=fault))


def parse(entry_id: bytes, fields: dict[bytes, bytes]) -> InboxEntry:
    """Read an entry. Anyone can append anything, so what is wrong with one is its `fault`, and is never raised."""
    sender = fields.get(b"sender", b"")[: limits.NAME_LENGTH].decode(errors="replace")
    number = fields.get(b"number", b"")
    awaited = sender and fields.get(b"reply") == b"1" and number.isdigit() and len(number) < 19
    reply_number = int(number) if awaited else None
    try:
        events = _events_in(fields.get(b"event"))
    except ValueError as error:
        return InboxEntry(entry_id, reply_number, Message(sender, [], f"Inbox entry {entry_id.decode()} {error}."))
    if (weight := limits.weight_of(events)) > limits.MESSAGE_WEIGHT:
        fault = (
            f"Inbox entry {entry_id.decode()} weighs {weight:,} or more, and the limit is {limits.MESSAGE_WEIGHT:,}. "
            "Split its events, or its lists of lines, bundles, indexes or quota objects, among several entries."
        )
        return InboxEntry(entry_id, reply_number, Message(sender, events, fault))
    return InboxEntry(entry_id, reply_number, Message(sender, events), weight)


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
