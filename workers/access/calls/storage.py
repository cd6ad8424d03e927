"""Where calls and their results are kept in Redis. None of it is in the log.

A client deletes what it no longer needs, and renews the rest. So what a killed client leaves expires after `KEPT_S`.
"""

from ....events.transport.connection import Command
from ....events.transport.keys import Keys
from ....events.transport.streams import MAILBOX_TTL_S
from .wire import CallResult, pack

KEPT_S = MAILBOX_TTL_S


def payload_key(keys: Keys, name: str) -> str:
    """A packed list of calls, by task index. An actor's has one: its class and that class's arguments."""
    return keys("python", "payload", name)


def context_key(keys: Keys, name: str) -> str:
    """A packed `Context`. Detached work has one of its own, named as its payload is."""
    return keys("python", "context", name)


def calls_key(keys: Keys, payload: str) -> str:
    """A stream of the unanswered calls to an actor. An entry's `call` packs a client, a number and a `Call`."""
    return keys("python", "calls", payload)


def keys_of(keys: Keys, payload: str) -> list[str]:
    """All that can be deleted once a workload has ended."""
    return [payload_key(keys, payload), context_key(keys, payload), calls_key(keys, payload)]


def delivery(keys: Keys, client: str, results: list[CallResult]) -> list[Command]:
    """Results share the scheduler's stream to a client, so they arrive ahead of the news that their tasks ended."""
    mailbox = keys.mailbox(client)
    return [("XADD", mailbox, "*", "results", pack(results)), ("EXPIRE", mailbox, KEPT_S)]
