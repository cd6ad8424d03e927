"""Requests that start no work of this client's."""

from typing import Any

from ..events.orders import Receipt
from ..events.transport.connection import Command
from .receipts import PendingReceipt


class PlainRequest:
    """One event, sent as it is."""

    def __init__(self, event: dict[str, Any]) -> None:
        self.event = event
        self.answer = PendingReceipt()

    @property
    def has_ended(self) -> bool:
        return self.answer.has_come

    def seal(self, writes: dict[str, Command]) -> dict[str, Any]:
        return self.event

    def on_receipt(self, receipt: Receipt) -> None:
        self.answer.give(receipt)
