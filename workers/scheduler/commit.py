"""Writing all that a pass produced in one Lua call, or none of it."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import orjson

from ...events.codec import Position, encode
from ...events.log import Event
from ...events.orders import Order
from ...events.transport.streams import MAILBOX_TTL_S
from ..access.environments import Environments
from ..access.health import Load
from .election import Deposed, Term

DEAD_ORDERS_TTL_S = 600

# Lua doesn't roll back, so every check comes before the first write. Redis refuses only a script's first write for
# lack of memory, and never a trim. So the trim goes first, and a full Redis takes every commit.
_COMMIT = """
local term, log, inbox = KEYS[1], KEYS[2], KEYS[3]
local token, seq, seal, consumed, lines = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], tonumber(ARGV[5])
if redis.call('GET', term) ~= token then return 'another scheduler leads' end
local head = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
if (head and head[2][2]:sub(-#seal) or '00000000"}') ~= seal or (head and head[1] or '0-0') ~= ARGV[2] .. '-0' then
  return 'the log is not as it left it'
end
if consumed ~= '0-0' and #redis.call('XRANGE', inbox, consumed, consumed) == 0 then
  return 'the inbox is not as it read it'
end

redis.call('XTRIM', inbox, 'MINID', consumed)
redis.call('XDEL', inbox, consumed)
for line = 1, lines do
  redis.call('XADD', log, string.format('%d-0', seq + line), 'event', ARGV[5 + line])
end
local at = 6 + lines
while at <= #ARGV do
  local last = at + tonumber(ARGV[at])
  redis.call(unpack(ARGV, at + 1, last))
  at = last + 1
end
"""


class Commit:
    """One pass's events, orders and mail. Each is encoded as it is added, so a failure to encode sends nothing."""

    def __init__(self, term: Term, after: Position, events: Iterable[Event], consumed: bytes = b"0-0") -> None:
        """`consumed` is the id of the last inbox entry that the pass took."""
        self._term, self._keys = term, term.link.keys
        lines, self.position = encode(events, after)
        self._arguments: list[Any] = [term.token, after.seq, b'%08x"}' % after.crc, consumed, len(lines), *lines]

    def order(self, incarnation: str, orders: Sequence[Order], *, alive: bool) -> None:
        stream, (seq, crc) = self._keys.orders(incarnation), self.position
        # A pass that logs nothing can still dismiss a node, so a `seq` can repeat.
        self._write("XADD", stream, f"{seq}-*", "orders", orjson.dumps(orders), "crc", b"%08x" % crc)
        if not alive:
            self._write("EXPIRE", stream, DEAD_ORDERS_TTL_S)
        elif "welcome" in map(itemgetter("order"), orders):  # It may be back from the dead.
            self._write("PERSIST", stream)

    def mail(self, sender: str, mail: Sequence[object]) -> None:
        mailbox = self._keys.mailbox(sender)
        self._write("XADD", mailbox, "*", "mail", orjson.dumps(mail))
        self._write("EXPIRE", mailbox, MAILBOX_TTL_S)

    def store_environments(self, by_job: Mapping[str, Mapping[str, str]]) -> None:
        for command in Environments(self._keys).storing(by_job):
            self._write(*command)

    def store_load(self, load: Load) -> None:
        self._write("HSET", self._keys("load"), "workloads", load.workloads, "grants", load.grants)

    def _write(self, *command: object) -> None:
        self._arguments += len(command), *command

    def send(self) -> None:
        """Write it all, or raise `Deposed`. After an error of Redis, it may or may not have been written."""
        keys = self._term.key, self._keys.log, self._keys.inbox
        if refusal := self._term.link.call("EVAL", _COMMIT, len(keys), *keys, *self._arguments):
            raise Deposed(refusal.decode())
