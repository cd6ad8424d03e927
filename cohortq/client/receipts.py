"""Waiting for the scheduler's answer to a request."""

import threading
from collections.abc import Callable
from contextlib import suppress

from ..events.errors import Refused, Unreachable
from ..events.orders import Receipt
from ..events.transport.streams import REPLY_TIMEOUT_S


class PendingReceipt:
    """Holds a request's receipt once that has come. Threads can share it. Repeats after a failover are ignored.

    A `Future` would do, but its dozen objects keep the garbage collector busy when there are thousands.
    """

    __slots__ = ("_awaited", "_callbacks", "_receipts")

    def __init__(self) -> None:
        self._receipts: list[Receipt] = []
        self._callbacks: list[Callable[[Receipt], None]] = []
        self._awaited = threading.Lock()
        self._awaited.acquire()

    @property
    def has_come(self) -> bool:
        return bool(self._receipts)

    def give(self, receipt: Receipt) -> None:
        self._receipts.append(receipt)
        with suppress(RuntimeError):
            self._awaited.release()
        self._call_back()

    def then(self, callback: Callable[[Receipt], None]) -> None:
        """Call back with the receipt, at once if it has come."""
        self._callbacks.append(callback)
        self._call_back()

    def _call_back(self) -> None:
        while self._receipts and self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # Another thread took it.
                return
            callback(self._receipts[0])

    def wait(self, timeout_s: float) -> Receipt | None:
        if not self._receipts and self._awaited.acquire(timeout=timeout_s):
            with suppress(RuntimeError):
                self._awaited.release()  # For the next thread that waits.
        return self._receipts[0] if self._receipts else None

    def accepted(self) -> Receipt:
        """Wait until the scheduler has accepted the request, and raise if it didn't."""
        if (receipt := self.wait(REPLY_TIMEOUT_S)) is None:
            raise Unreachable(
                f"No scheduler answered within {REPLY_TIMEOUT_S:g} s. The request takes effect when one does. "
                "See `cohortq status`."
            )
        if "error" in receipt:
            raise Refused(receipt["error"])
        return receipt
