"""Writing all that a pass produced in one Lua call, or none of it."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType

import orjson

from ...events.codec import Position, encode
from ...events.log import Event
from ...events.orders import Order
from ...events.transport.connection import Command
from ...events.transport.streams import MAILBOX_TTL_S
from ...events.workload_specs import EnvironmentParts
from ..access.environments import Environments
from ..access.health import Load
from .election import Deposed, Term

DEAD_ORDERS_TTL_S = 600
_NONE: Mapping[str | None, bytes] = MappingProxyType({})

# Lua doesn't roll back, so every check comes before the first write. Redis refuses only a script's first write for
# lack of memory, and never a trim. So the trims go first, and a full Redis takes every commit.
#
# An entry that was read can be gone because a failover lost it. Its sender will then send it again, or give it up.
# But a user can also trim their own inbox, which must stop nobody. What tells the two apart is the leader's
# subscription to heartbeats, as no subscription survives a failover.
_COMMIT = """
local term, log, nodes_inbox = KEYS[1], KEYS[2], ARGV[7]
local token, seq, seal, heartbeats = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local lines, own_writes = tonumber(ARGV[5]), tonumber(ARGV[6])
if redis.call('GET', term) ~= token then return 'another scheduler leads' end
local head = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
if (head and head[2][2]:sub(-#seal) or '00000000"}') ~= seal or (head and head[1] or '0-0') ~= ARGV[2] .. '-0' then
  return 'the log is not as it left it'
end
for place = 3, #KEYS do
  local inbox, consumed = KEYS[place], ARGV[5 + place]
  if #redis.call('XRANGE', inbox, consumed, consumed) == 0 then
    if inbox == nodes_inbox or redis.call('PUBSUB', 'NUMSUB', heartbeats)[2] == 0 then
      return 'the inbox is not as it read it'
    end
  end
end

redis.call('XTRIM', nodes_inbox, 'MINID', '0-0')
for place = 3, #KEYS do
  local inbox, consumed = KEYS[place], ARGV[5 + place]
  redis.call('XTRIM', inbox, 'MINID', consumed)
  redis.call('XDEL', inbox, consumed)
  -- An inbox that its user gave the highest id would take no more entries.
  if inbox ~= nodes_inbox and redis.call('XLEN', inbox) == 0 then redis.call('DEL', inbox) end
end
local at = 6 + #KEYS
for line = 1, lines do
  redis.call('XADD', log, string.format('%d-0', seq + line), 'event', ARGV[at + line - 1])
end
at = at + lines
while at <= #ARGV do
  local last = at + tonumber(ARGV[at])
  redis[own_writes > 0 and 'call' or 'pcall'](unpack(ARGV, at + 1, last))
  at, own_writes = last + 1, own_writes - 1
end
"""


class Commit:
    """One pass's events, orders and mail. Each is encoded as it is added, so a failure to encode sends nothing."""

    def __init__(
        self, term: Term, after: Position, events: Sequence[Event], consumed: Mapping[str | None, bytes] = _NONE
    ) -> None:
        """`consumed` has the id of the last entry that the pass took from each account's inbox."""
        self.events = events
        self._term, self._keys, self._after, self._consumed = term, term.link.keys, after, consumed
        self._lines, self.position = encode(events, after)
        self._writes: list[Command] = []
        self._writes_for_users: list[Command] = []  # A user can spoil their own keys. These go last, and may fail.

    def order(self, incarnation: str, orders: Sequence[Order], *, alive: bool) -> None:
        stream, (seq, crc) = self._keys.orders(incarnation), self.position
        # A pass that logs nothing can still dismiss a node, so a `seq` can repeat.
        self.write("XADD", stream, f"{seq}-*", "orders", orjson.dumps(orders), "crc", b"%08x" % crc)
        if not alive:
            self.write("EXPIRE", stream, DEAD_ORDERS_TTL_S)
        elif "welcome" in map(itemgetter("order"), orders):  # It may be back from the dead.
            self.write("PERSIST", stream)

    def mail(self, mailbox: str, mail: Sequence[object]) -> None:
        self._writes_for_users += ("XADD", mailbox, "*", "mail", orjson.dumps(mail)), ("EXPIRE", mailbox, MAILBOX_TTL_S)

    def store_environments(self, by_owner: Mapping[str | None, Mapping[str, EnvironmentParts]]) -> None:
        for owner, by_job in by_owner.items():
            self._writes_for_users += Environments(self._keys.of(owner)).storing(by_job)

    def store_load(self, load: Load) -> None:
        self.write("HSET", self._keys("load"), "workloads", load.workloads, "grants", load.grants)

    def write(self, *command: object) -> None:
        """Add a write to one of the cluster's own keys."""
        self._writes.append(command)

    def send(self) -> None:
        """Write it all, or raise `Deposed`. After an error of Redis, it may or may not have been written."""
        keys = self._term.key, self._keys.log, *map(self._keys.inbox_of, self._consumed)
        fence = self._term.token, self._after.seq, b'%08x"}' % self._after.crc, self._keys.heartbeats
        arguments = [*fence, len(self._lines), len(self._writes), self._keys.inbox, *self._consumed.values()]
        arguments += self._lines
        for command in self._writes + self._writes_for_users:
            arguments += len(command), *command
        if refusal := self._term.link.call("EVAL", _COMMIT, len(keys), *keys, *arguments):
            raise Deposed(refusal.decode())
