"""Writing to the inbox, and reading the log and a mailbox."""

import time
from collections.abc import Mapping, Sequence
from itertools import takewhile
from secrets import token_hex
from typing import Any

import orjson
import redis

from .. import limits
from ..codec import Position, position_of
from ..errors import Refused, Unreachable
from ..orders import Receipt, Reply
from ..users import sender_id
from .connection import Command, Link, checked, size_bytes, xread
from .retry import Retrier, first_contact, is_full
from .slices import SLICE_BYTES

MAILBOX_TTL_S = 3600
REPLY_TIMEOUT_S = 30.0
FULL = "Redis is out of memory, so it takes no new work. Raise its maxmemory."

# The requests that a full Redis still takes, as they add no work, and most of them make room.
ALWAYS_TAKEN = frozenset(
    {"workload.cancelled", "workload.updated", "task.finished", "client.left", "quotas.deleted"}
    | {"node.cordoned", "node.uncordoned", "node.capacity_changed", "user.identified", "token.revoked"}
    | {"workload.requeued", "workload.signalled", "grant.renewed", "actor.awaited"}
)

# Returns the number of the sender's last message before this one, and then the error of each write that failed.
# Redis refuses only a script's first write for lack of memory, and never an EXPIRE. So that goes first to get past it.
_SEND = """
local inbox, count = KEYS[1], KEYS[2]
local sender, number, events, reply, ttl, even_if_full = unpack(ARGV, 1, 6)
local answer = {tonumber(redis.call('GET', count) or 0)}
if answer[1] >= tonumber(number) then return answer end
if even_if_full == '1' then redis.call('EXPIRE', count, ttl) end
if events ~= '[]' or reply == '1' then
  redis.call('XADD', inbox, '*', 'event', events, 'sender', sender, 'number', number, 'reply', reply)
end
redis.call('SET', count, number, 'EX', ttl)
local at = 7
while at <= #ARGV do
  local last = at + tonumber(ARGV[at])
  local result = redis.pcall(unpack(ARGV, at + 1, last))
  if type(result) == 'table' and result.err then answer[#answer + 1] = result.err end
  at = last + 1
end
return answer
"""


class Sender:
    """Appends numbered messages to the inbox. One that is sent again, after a lost reply, is appended once.

    One thread at a time may use it.
    """

    def __init__(self, link: Link, prefix: str = "producer-", count_ttl_s: int = MAILBOX_TTL_S) -> None:
        self.link = link
        self.id = sender_id(prefix + token_hex(8), link.keys.owner)
        self.count = 0
        self._count_ttl_s = count_ttl_s
        self._mail_cursor = b"0"

    def prepare(
        self,
        events: Sequence[Mapping[str, Any]],
        *,
        reply: bool,
        writes: Sequence[Command] = (),
        even_if_full: bool = False,
    ) -> Command:
        """The Redis command that sends the next message. It is safe to repeat, and can be part of a transaction.

        `writes` are done in the same atomic step, and also only once. With `even_if_full`, a full Redis takes it all,
        unless it is in a transaction.
        """
        body = encode_message(events)
        self.count += 1
        keys = self.link.keys.inbox, self.link.keys.sent(self.id)
        message = self.id, self.count, body, int(reply), self._count_ttl_s, int(even_if_full)
        return "EVAL", _SEND, 2, *keys, *message, *(word for write in writes for word in (len(write), *write))

    def ask(self, events: Sequence[Mapping[str, Any]], patience_s: float = REPLY_TIMEOUT_S) -> Reply:
        """Send events, in as many messages as they need, and wait until the scheduler has logged or refused each."""
        receipts: list[Receipt] = []
        while True:
            rest = events[len(receipts) :]
            reply = self._ask_once(rest[next(limits.into_messages(rest), slice(0))], patience_s)
            receipts += takewhile(lambda receipt: not receipt.get("unread"), reply["receipts"])
            if len(receipts) >= len(events):
                return reply | {"receipts": receipts}

    def _ask_once(self, events: Sequence[Mapping[str, Any]], patience_s: float) -> Reply:
        command = self.prepare(events, reply=True, even_if_full=all(map(is_always_taken, events)))
        give_up_at = time.monotonic() + patience_s
        first_contact(self.link, lambda: self._send_unless_full(command), patience_s)
        retrier, in_doubt = Retrier(self.link), False
        while (left_s := give_up_at - time.monotonic()) > 0:
            with retrier:
                if in_doubt:  # A failover may have lost the message.
                    self.link.call(*command)
                in_doubt = True
                if reply := self._await_reply(left_s):
                    return reply
        raise Unreachable(
            f"No scheduler answered within {patience_s:g} s. The request stays in the inbox, and takes effect "
            "when one leads. See `cohortq status`."
        )

    def _send_unless_full(self, command: Command) -> None:
        try:
            send_bounded(self.link, [command])
        except redis.ResponseError as error:
            if is_full(error):
                raise Refused(FULL) from None
            raise

    def _await_reply(self, block_s: float) -> Reply | None:
        mailbox = self.link.keys.mailbox(self.id)
        for entry_id, fields in self.link.read({mailbox: self._mail_cursor}, 100, block_s).get(mailbox, ()):
            self._mail_cursor = entry_id
            for mail in orjson.loads(fields[b"mail"]):
                if mail["type"] == "reply" and mail["number"] == self.count:
                    reply: Reply = mail
                    return reply
        return None


def is_always_taken(request: object) -> bool:
    kind = request.get("type") if isinstance(request, Mapping) else None
    return isinstance(kind, str) and kind in ALWAYS_TAKEN


def encode_message(events: Sequence[Mapping[str, Any]]) -> bytes:
    try:
        body = orjson.dumps(events)
    except orjson.JSONEncodeError as error:
        raise Refused(f"The event can't be written as JSON: {error}.") from None
    if len(body) > limits.MESSAGE_BYTES:
        raise Refused(f"The message has {len(body):,} bytes, and the limit is {limits.MESSAGE_BYTES:,}.")
    return body


def send_bounded(link: Link, commands: Sequence[Command]) -> list[Any]:
    """The replies to commands that are safe to repeat. Raises `Refused` if they are too large for this server.

    Redis hangs up on what passes its limits, which looks like an outage, except that a small command still works.
    """
    for _ in range(2):
        try:
            return checked(link.exchange(commands))
        except (redis.ConnectionError, redis.ResponseError) as error:
            hung_up = isinstance(error, redis.ConnectionError) or "Protocol error" in str(error)
            if not hung_up or (size := sum(map(size_bytes, commands))) <= 2 * SLICE_BYTES:
                raise
            link.call("PING")
    raise Refused(
        f"Redis hangs up on this request of {size:,} bytes. Raise its proto-max-bulk-len and client-query-buffer-limit."
    )


def read_lines(link: Link, after_seq: int, count: int = 5000, block_s: float = 0) -> list[bytes]:
    """The next lines of the log in Redis, unchecked. An entry's id is `SEQ-0`, and its `event` is the line."""
    streams = link.call(*xread({link.keys.log: f"{after_seq}-0"}, count, block_s)) or ()
    return [line for _, entries in streams for _, (_, line) in entries]


def log_head(link: Link) -> Position:
    newest: Any = link.redis.xrevrange(link.keys.log, count=1)
    return position_of(orjson.loads(newest[0][1][b"event"])) if newest else Position()
