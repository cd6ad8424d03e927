"""Writing to the inbox, and reading the log and a mailbox."""

import time
from collections.abc import Mapping, Sequence
from secrets import token_hex
from typing import Any

import orjson
import redis

from .. import limits
from ..codec import Position, position_of
from ..errors import Refused, Unreachable
from ..orders import Reply
from .connection import Command, Link
from .retry import Retrier, first_contact, is_full

MAILBOX_TTL_S = 3600
REPLY_TIMEOUT_S = 30.0
FULL = "Redis is out of memory, so it takes no new work. Raise its maxmemory."

_SEND = """
if tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[2]) then return 0 end
redis.call('XADD', KEYS[1], '*', 'event', ARGV[3], 'sender', ARGV[1], 'number', ARGV[2], 'reply', ARGV[4])
redis.call('SET', KEYS[2], ARGV[2], 'EX', ARGV[5])
return 1
"""


class Sender:
    """Appends numbered messages to the inbox. One that is sent again, after a lost reply, is appended once.

    One thread at a time may use it.
    """

    def __init__(self, link: Link, prefix: str = "producer-") -> None:
        self.link = link
        self.id = prefix + token_hex(8)
        self.count = 0
        self._mail_cursor = b"0"

    def prepare(self, events: Sequence[Mapping[str, Any]], *, reply: bool) -> Command:
        """The Redis command that sends the next message. It is safe to repeat, and can be part of a transaction."""
        try:
            body = orjson.dumps(events)
        except orjson.JSONEncodeError as error:
            raise Refused(f"The event can't be written as JSON: {error}.") from None
        if len(body) > limits.MESSAGE_BYTES:
            raise Refused(f"The message has {len(body):,} bytes, and the limit is {limits.MESSAGE_BYTES:,}.")
        self.count += 1
        keys = self.link.keys
        return "EVAL", _SEND, 2, keys.inbox, keys.sent(self.id), self.id, self.count, body, int(reply), MAILBOX_TTL_S

    def ask(self, events: Sequence[Mapping[str, Any]], patience_s: float = REPLY_TIMEOUT_S) -> Reply:
        """Send events, and wait until the scheduler has logged or refused each."""
        command = self.prepare(events, reply=True)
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
            self.link.call(*command)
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


def read_lines(link: Link, after_seq: int, count: int = 5000, block_s: float = 0) -> list[bytes]:
    """The next lines of the log in Redis, unchecked. An entry's id is `SEQ-0`, and its `event` is the line."""
    streams = link.read_words({link.keys.log: f"{after_seq}-0"}, count, block_s)
    return [line for _, entries in streams for _, (_, line) in entries]


def log_head(link: Link) -> Position:
    newest: Any = link.redis.xrevrange(link.keys.log, count=1)
    return position_of(orjson.loads(newest[0][1][b"event"])) if newest else Position()
