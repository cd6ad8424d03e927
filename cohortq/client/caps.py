"""`max_workers`: a cap on how many of a client's calls run at once."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class CallCap:
    """Lets calls be sent in the order in which they come, with at most `most` of them sent and unfinished."""

    def __init__(self, most: int) -> None:
        if not hasattr(most, "__index__") or isinstance(most, bool):
            raise TypeError(f"max_workers must be a whole number, not {most!r}.")
        if most < 1:
            raise ValueError("max_workers must be greater than 0")
        self.most = self._places = int(most)
        self._waiting: deque[tuple[Future[Any], Callable[[], None]]] = deque()
        self._lock = threading.Lock()
        self._is_sending = False

    def add(self, call: Future[Any], send: Callable[[], None]) -> None:
        """Call `send` when it is the call's turn. It has a place from then until its future is done."""
        self._waiting.append((call, send))
        self._send_those_due(freed=0)

    def _send_those_due(self, freed: int) -> None:
        """One thread at a time sends, which keeps the order. A cancelled call frees its place from inside that loop."""
        with self._lock:
            self._places += freed
            if self._is_sending:
                return
            self._is_sending = True
        while True:
            with self._lock:
                if not (self._waiting and self._places):
                    self._is_sending = False
                    return
                self._places -= 1
                call, send = self._waiting.popleft()
            send()
            Future.add_done_callback(call, lambda _: self._send_those_due(freed=1))
