"""Sending requests to the scheduler in the user's name, and passing on what it answers."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..events.errors import Refused
from ..events.orders import Receipt
from ..events.transport.connection import Link
from ..events.transport.streams import Sender
from .render.terminal import notice

RawEvent = dict[str, Any]

_REQUESTS_IN_MESSAGE = 500  # Few enough that the scheduler's pass stays short.
_INDEXES_IN_REQUEST = 100_000


def signed(link: Link, requests: Sequence[RawEvent]) -> list[RawEvent]:
    """The requests with `user` set to this user, unless they name one."""
    signature = {"user": link.user}
    return [signature | request for request in requests]


def for_tasks(request: RawEvent, indexes: Sequence[int]) -> list[RawEvent]:
    """The requests that ask this of some tasks of an array. The last tasks go first, as the first are next to start."""
    starts = range(0, len(indexes), _INDEXES_IN_REQUEST)
    return [request | {"indexes": indexes[start : start + _INDEXES_IN_REQUEST]} for start in reversed(starts)]


def ask(link: Link, requests: Sequence[RawEvent]) -> Iterator[Receipt]:
    """Send requests, and yield each one's receipt once it is durably accepted or refused."""
    sender = Sender(link)
    for start in range(0, len(requests), _REQUESTS_IN_MESSAGE):
        yield from sender.ask(signed(link, requests[start : start + _REQUESTS_IN_MESSAGE]))["receipts"]


def demand(link: Link, requests: Sequence[RawEvent]) -> list[Receipt]:
    """Send requests, print their notices, and raise if any was refused."""
    receipts = list(ask(link, requests))
    print_notices(receipts)
    if errors := [receipt["error"] for receipt in receipts if "error" in receipt]:
        raise Refused("\n".join(errors))
    return receipts


def print_notices(receipts: Sequence[Receipt]) -> list[str]:
    """Print the receipts' notices, each only once, and return them."""
    texts = list(dict.fromkeys(text for receipt in receipts for text in receipt.get("notices", ())))
    for text in texts:
        notice(text)
    return texts
