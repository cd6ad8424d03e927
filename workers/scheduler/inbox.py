"""Reading the inboxes. Each holds only what no pass has consumed, as a commit trims what it took.

A personal cluster has one inbox, the admin account's. A shared one also has one for each user.
"""

from collections import deque
from collections.abc import Collection, Iterable
from math import inf
from typing import Any, NamedTuple

import orjson

from ...events import limits
from ...events.transport.connection import Entry, Link, checked, with_fields, xread
from ...services.intake.receive import Message

_ENTRIES_IN_READ = 1000
BYTES_IN_READ = 4 << 20  # An entry that is larger is read alone.
_MOST_SHARES = 50  # The users' inboxes in one read share those limits, but each gets at least one such share.
_FEW_INBOXES = 8  # Of more, most are empty, and asking first which are not costs less than a look in each.
_WEIGHT_OF_BURST = 250_000  # Some 2,000 ordinary events. A burst ends with the entry that reaches this.
TERMS_TO_FAIL = 4  # An entry that this many terms in a row began with, and didn't commit, is rejected.
_NO_REPLY = b"0", b"", b"false"

# XREAD can bound only the number of entries, and not their size. For each inbox that has entries, this gives its place
# among the keys, the entries, and whether they are all. No range can start after the highest id, hence the `pcall`.
_READ = """
local found = {}
for place, inbox in ipairs(KEYS) do
  local shares = inbox == ARGV[4] and 1 or tonumber(ARGV[3])
  local entries, from, most, room, is_all = {}, '-', ARGV[1] / shares, ARGV[2] / shares, 0
  while #entries < most do
    local entry = redis[from == '-' and 'call' or 'pcall']('XRANGE', inbox, from, '+', 'COUNT', 1)[1]
    if not entry then is_all = 1 break end
    for _, word in ipairs(entry[2]) do room = room - #word end
    if room < 0 and #entries > 0 then break end
    entries[#entries + 1], from = entry, '(' .. entry[1]
  end
  if #entries > 0 then found[#found + 1] = {place, entries, is_all} end
end
return found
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


class Inboxes:
    """Cuts the inboxes into bursts, for one term. They take turns, so a flood in one holds up no other.

    An entry may end every term that tries it, because Redis hangs up on its commit or the scheduler dies of it. So
    the terms that begin with one entry are counted. After one such term, entries are served one at a time until the
    guilty one is first, and after `TERMS_TO_FAIL` that one is rejected.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        # What is read and not yet taken, by account. The first has the next turn, and none is empty.
        self._unserved: dict[str | None, deque[Entry]] = {}
        self.taken_until = 0.0  # Every entry that nodes sent before this time has been taken.
        self._first_entry_key = link.keys("first-entry")
        self._is_counted = False
        self._one_at_a_time = False

    @property
    def backlogged(self) -> list[str]:
        """The users who have entries that no burst has had room for."""
        return list(filter(None, self._unserved))

    def take(self, block_s: float, users: Iterable[str] = ()) -> list[InboxEntry]:
        """The next burst, waiting up to `block_s` for it. The one before must have been committed.

        Besides the admin account's inbox, it looks in those of `users`.
        """
        self._one_at_a_time &= bool(self._unserved)
        exhausted = [account for account in (None, *users) if account not in self._unserved]
        read_all = bool(exhausted) and not self._one_at_a_time and self._read(exhausted, block_s)
        burst = self._next_burst()
        if read_all and None not in self._unserved:
            self.taken_until = inf
        elif last := next((entry for entry in reversed(burst) if entry.message.account is None), None):
            self.taken_until = int(last.id.partition(b"-")[0]) / 1000  # An id starts with its time, in milliseconds.
        elif self.taken_until == inf:
            self.taken_until = 0.0
        return burst

    def _read(self, accounts: list[str | None], block_s: float) -> bool:
        """Read on in these inboxes. Returns whether the admin account's is among them, and has been read to its end."""
        keys, reads_nodes = self._link.keys, accounts[0] is None
        by_inbox = {keys.inbox_of(account): account for account in accounts}
        block_s = 0 if self._unserved else block_s
        looks = [xread(dict.fromkeys(by_inbox, "0"), 1, block_s)]
        if len(by_inbox) > _FEW_INBOXES:
            filled = [inbox.decode() for inbox, _ in self._link.call(*looks.pop()) or ()]
            by_inbox = {inbox: by_inbox[inbox] for inbox in [keys.inbox] * reads_nodes + filled}
        bounds = _ENTRIES_IN_READ, BYTES_IN_READ, min(len(by_inbox), _MOST_SHARES), keys.inbox
        read = "EVAL", _READ, len(by_inbox), *by_inbox, *bounds
        found = checked(self._link.exchange([*looks, read] if block_s > 0 else [read]))[-1]
        accounts = list(by_inbox.values())
        self._unserved |= {accounts[place - 1]: deque(with_fields(entries)) for place, entries, _ in found}
        return reads_nodes and all(is_all for place, _, is_all in found if place == 1)

    def _next_burst(self) -> list[InboxEntry]:
        if self._unserved and not self._is_counted:
            self._one_at_a_time = self._put_suspect_first()
        if self._unserved and (self._one_at_a_time or not self._is_counted):
            self._is_counted, account = True, next(iter(self._unserved))
            failed_terms = self._link.call("EVAL", _COUNT_TERM, 1, self._first_entry_key, self._next_of(account))
            if self._one_at_a_time:
                entry = self._take_from(account)
                return [_given_up(entry, failed_terms) if failed_terms >= TERMS_TO_FAIL else entry]
        burst: list[InboxEntry] = []
        weight = 0
        while self._unserved and weight < _WEIGHT_OF_BURST:
            # Nodes report on everyone's work, so their inbox has the first half of a burst to itself.
            nodes_go_first = None in self._unserved and weight < _WEIGHT_OF_BURST // 2
            burst.append(self._take_from(None if nodes_go_first else next(iter(self._unserved))))
            weight += burst[-1].weight
        return burst

    def _take_from(self, account: str | None) -> InboxEntry:
        """Take an inbox's next entry out, and give the turn to the next inbox."""
        entries = self._unserved.pop(account)
        entry = parse(*entries.popleft(), account)
        if entries:
            self._unserved[account] = entries
        return entry

    def _next_of(self, account: str | None) -> bytes:
        return self._unserved[account][0][0] + b"@" + (account or "").encode()

    def _put_suspect_first(self) -> bool:
        """If the entry that the last term began with is still there, give it the first turn, and say so."""
        suspect = (self._link.call("GET", self._first_entry_key) or b"").rpartition(b" ")[0]
        for account, entries in self._unserved.items():
            if self._next_of(account) == suspect:
                self._unserved = {account: entries} | self._unserved
                return True
        return False


def consumed_by(burst: Collection[InboxEntry]) -> dict[str | None, bytes]:
    """The id of the last entry that a burst has of each account's inbox."""
    return {entry.message.account: entry.id for entry in burst}


def _given_up(entry: InboxEntry, failed_terms: int) -> InboxEntry:
    fault = (
        f"The scheduler failed {failed_terms} times to commit inbox entry {entry.id.decode()}. What it causes may be "
        "too large for Redis's proto-max-bulk-len or client-query-buffer-limit. The scheduler's log has the errors."
    )
    # If even its rejection keeps failing, the reply, with a receipt for each event, is what is too large.
    reply_number = entry.reply_number if failed_terms < 2 * TERMS_TO_FAIL else None
    return InboxEntry(entry.id, reply_number, entry.message._replace(fault=fault))


def parse(entry_id: bytes, fields: dict[bytes, bytes], account: str | None = None) -> InboxEntry:
    """Read an entry. Anyone can append anything, so what is wrong with one is its `fault`, and is never raised."""
    sender = fields.get(b"sender", b"")[: limits.NAME_LENGTH].decode(errors="replace")
    number = fields.get(b"number", b"0")
    reply, is_number = fields.get(b"reply", b"").lower(), number.isdigit() and len(number) < 19
    reply_number = (int(number) if is_number else 0) if sender and reply not in _NO_REPLY else None
    try:
        events = _events_in(fields.get(b"event"))
        if reply not in _NO_REPLY:
            _check_reply_fields(fields, reply, is_number)
    except ValueError as error:
        fault = f"Inbox entry {entry_id.decode()} {error}."
        return InboxEntry(entry_id, reply_number, Message(sender, [], fault, account))
    if (weight := limits.weight_of(events)) > limits.MESSAGE_WEIGHT:
        fault = (
            f"Inbox entry {entry_id.decode()} weighs {weight:,} or more, and the limit is {limits.MESSAGE_WEIGHT:,}. "
            "Split its events, or its lists of lines, bundles, indexes or quota objects, among several entries."
        )
        return InboxEntry(entry_id, reply_number, Message(sender, events, fault, account))
    return InboxEntry(entry_id, reply_number, Message(sender, events, None, account), weight)


def _check_reply_fields(fields: dict[bytes, bytes], reply: bytes, is_number: bool) -> None:
    """An entry whose reply couldn't be found has no effect, as its sender would wait in vain and send it again."""
    if reply not in (b"1", b"true"):
        raise ValueError(f"has the reply {reply[:40].decode(errors='replace')!r}, which must be 1 or 0")
    if not 0 < len(fields.get(b"sender", b"")) <= limits.NAME_LENGTH:
        raise ValueError(f"asks for a reply, and so needs a sender of 1 to {limits.NAME_LENGTH} characters")
    if not is_number:
        number = fields[b"number"][:40].decode(errors="replace")
        raise ValueError(f"has the number {number!r}, which must be 1 to 18 digits")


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
