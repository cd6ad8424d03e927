"""Requests that start no work of this client's."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from ..events.connection import Command
from ..events.errors import Refused, Unreachable
from ..events.orders import Receipt
from ..events.streams import PATIENCE_S


class Plain:
    """One event, sent as it is."""

    def __init__(self, event: dict[str, Any]) -> None:
        self.event = event
        self.adds_work = event.get("type") not in ("workload.cancelled", "client.left")
        self.receipt: Future[Receipt] = Future()

    @property
    def has_ended(self) -> bool:
        return self.receipt.done()

    def seal(self, writes: dict[str, Command]) -> dict[str, Any]:
        return self.event

    def on_receipt(self, receipt: Receipt) -> None:
        keep_first(self.receipt, receipt)


def keep_first(future: Future[Receipt], receipt: Receipt) -> None:
    """Another receipt can follow after a failover."""
    with suppress(InvalidStateError):
        future.set_result(receipt)


def awaited(receipt: Future[Receipt]) -> Receipt:
    """Wait until the scheduler has accepted an event, and raise if it didn't."""
    try:
        answer = receipt.result(PATIENCE_S)
    except TimeoutError:
        raise Unreachable(
            f"No scheduler answered within {PATIENCE_S:g} s. The request takes effect when one does. "
            "See `cohortq status`."
        ) from None
    if "error" in answer:
        raise Refused(answer["error"])
    return answer
