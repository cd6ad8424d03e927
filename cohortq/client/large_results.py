"""A result that stays on its node until the program asks for it. One that only other calls use is never fetched."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from ..events.errors import CohortqError
from ..workers.access.calls import pickles
from ..workers.access.values.outlines import holds_of
from ..workers.access.values.references import ValueFile, ValueLost
from ..workers.access.values.transfer import in_thread
from .values import ClientStore


class LargeResult:
    """Stands in a finished future for its result."""

    def __init__(self, store: ClientStore, body: bytes, compute_again: Callable[[ValueLost], bytes] | None) -> None:
        """`compute_again` waits for a new pickle or outline of the result, or raises."""
        self._body, self._compute_again = body, compute_again
        self._store = store
        self._lock = threading.Lock()
        self._mapped: dict[ValueFile, list[memoryview]] = {}
        self._fetching: Future[None] | None = None
        self._loaded: Future[Any] = Future()
        store.unread.add(self)

    @property
    def has_outlived_client(self) -> bool:
        """Then its node has freed it, and this process has the only copy."""
        return self._store.is_closed

    def load(self, timeout_s: float | None) -> Future[Any]:
        """A finished future with the object, or with why it can't be had. Raises `TimeoutError`."""
        if not self._loaded.done():
            if not wait([fetching := self.fetch()], timeout_s).done:
                raise TimeoutError("The result is still being fetched.")
            with self._lock:
                if not self._loaded.done():
                    self._unpickle(fetching)
        return self._loaded

    def fetch(self) -> Future[None]:
        """Begin to get its files onto this machine, where they outlast the client."""
        with self._lock:
            if self._fetching is None:
                self._fetching = Future() if (is_here := self.map_local_files()) else in_thread(self._fetch)
                if is_here:
                    self._fetching.set_result(None)
            return self._fetching

    def map_local_files(self) -> bool:
        """Returns whether those are all."""
        with suppress(CohortqError, OSError):
            for hold in holds_of(self._body):
                if hold.file not in self._mapped and (buffers := self._store.find(hold.file)):
                    self._mapped[hold.file] = buffers
        return all(hold.file in self._mapped for hold in holds_of(self._body))

    def _fetch(self) -> None:
        while missing := [hold.file for hold in holds_of(self._body) if hold.file not in self._mapped]:
            try:
                self._mapped[missing[0]] = self._store.read(missing[0])
            except ValueLost as loss:
                self._store.note_lost(loss.source)
                if not self._compute_again:
                    raise
                self._body = self._compute_again(loss)

    def _unpickle(self, fetching: Future[None]) -> None:
        try:
            fetching.result()
            self._loaded.set_result(pickles.loads(self._body, "The result", "by the client", self._mapped.__getitem__))
        except Exception as error:
            self._loaded.set_exception(error)
        self._mapped = {}
        self._store.unread.discard(self)
