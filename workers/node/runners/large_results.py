"""Storing a call's large result in slices, before its task counts as finished."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ....events.errors import CohortqError
from ....events.transport.slices import SLICE_BYTES
from ...access.calls.storage import undeliverable, upload_aside
from ..processes.exits import Exit
from .protocol import Host


class LargeResults:
    """Stands between a call process and its runner, and replaces each large result with a reference.

    What the process says after such a result, and its exit, wait until that is stored, so their order is kept. A result
    that can't be stored becomes a failure of its call.
    """

    def __init__(
        self, host: Host, owner: str | None, on_messages: Callable[[list[Any]], None], on_exit: Callable[[Exit], None]
    ) -> None:
        self._link = host.link.of(owner)
        self._host, self._on_messages, self._on_exit = host, on_messages, on_exit
        self._held: list[Any] = []  # If there are any, the first is being uploaded.
        self._exit: Exit | None = None

    def take_messages(self, messages: list[Any]) -> None:
        is_uploading = bool(self._held)
        self._held += messages
        if not is_uploading:
            self._pass_on()

    def take_exit(self, exit: Exit) -> None:
        if self._held:
            self._exit = exit
        else:
            self._on_exit(exit)

    def _pass_on(self) -> None:
        sizes = [len(message[0][1]) if message else 0 for message in self._held]
        first_large = next((at for at, size in enumerate(sizes) if size > SLICE_BYTES), len(sizes))
        ready, held = self._held[:first_large], self._held[first_large:]
        self._held = held
        if held:
            self._host.transfer(partial(upload_aside, self._link, held[0][0][1]), self._uploaded)
        if ready:
            self._on_messages(ready)
        if self._exit and not held:
            self._on_exit(self._exit)

    def _uploaded(self, reference: bytes | CohortqError) -> None:
        message = self._held[0]
        raised, _, seconds = message[0]
        if isinstance(reference, CohortqError):
            raised, reference = "Undeliverable", undeliverable(reference)
        self._held[0] = (raised, reference, seconds), *message[1:]
        self._pass_on()
