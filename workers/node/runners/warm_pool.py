"""Keeping idle processes for more of the same work, so that it needn't wait for Python to start."""

from asyncio import TimerHandle
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar

from ...access.presence import asking_for_clients, clients_present
from .protocol import Host

WARM_IDLE_S = 60.0
SWEEP_S = 1.0


class Warm(Protocol):
    key: Hashable  # It can take any work of the same key.
    client: str | None  # It ends when this client leaves.

    def retire(self) -> None:
        """End the idle process."""


W = TypeVar("W", bound=Warm)


class Pool(Generic[W]):
    """A process is kept until it has idled for `WARM_IDLE_S`, or its client has left."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._idle: dict[Hashable, dict[W, float]] = {}
        self._sweep: TimerHandle | None = None

    def take(self, key: Hashable) -> W | None:
        """Take the process that ran last, so that those which aren't needed stay idle and are retired."""
        if warm := next(reversed(self._idle.get(key, {})), None):
            self.forget(warm)
        return warm

    def keep(self, warm: W) -> None:
        self._idle.setdefault(warm.key, {})[warm] = self._host.loop.time()
        self._sweep = self._sweep or self._host.loop.call_later(SWEEP_S, self._retire_unneeded)

    def forget(self, warm: W) -> None:
        alike = self._idle.get(warm.key, {})
        if alike.pop(warm, None) is not None and not alike:
            del self._idle[warm.key]

    def idle(self) -> list[W]:
        return [warm for alike in self._idle.values() for warm in alike]

    def retire(self, warm: W) -> None:
        self.forget(warm)
        warm.retire()

    def close(self) -> None:
        for warm in self.idle():
            self.retire(warm)

    def _retire_unneeded(self) -> None:
        clients = list({warm.client for warm in self.idle() if warm.client})

        def sweep(replies: list[Any]) -> None:
            gone = set(clients) - clients_present(clients, replies[0]) if isinstance(replies[0], list) else set()
            for warm in self.idle():
                if warm.client in gone or self._idle[warm.key][warm] < self._host.loop.time() - WARM_IDLE_S:
                    self.retire(warm)
            self._sweep = self._host.loop.call_later(SWEEP_S, self._retire_unneeded) if self._idle else None

        self._host.fetch([asking_for_clients(self._host.link.keys, clients)], sweep)
