"""Fetching what a node needs in order to run a call or an actor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....services.node.instructions import Task
from ...access.calls.storage import context_key, payload_key
from ...access.calls.wire import Call, Context, unpack
from .protocol import Host

CACHE_BYTES = 32 << 20  # The latest payload is kept whatever its size.

MISSING = "Its function and arguments are not in Redis: its client has left, or Redis has lost them."


class LoadedCall(NamedTuple):
    task: Task
    context: Context
    call: Call


class Payloads:
    """One payload holds a whole batch, which many leases share, so the latest are kept."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._cache: dict[str, Any] = {}
        self._cached_bytes = 0

    def load(self, tasks: Sequence[Task], on_loaded: Callable[[list[LoadedCall | None]], None]) -> None:
        """Call back with each task's work, or None where Redis doesn't hold it."""
        programs = {task.workload: task.program for task in tasks}
        keys = self._host.link.keys
        wanted = {
            workload: (context_key(keys, program.get("context", "")), payload_key(keys, program.get("payload", "")))
            for workload, program in programs.items()
        }
        found: dict[str, Any] = {key: self._cache.get(key) for pair in wanted.values() for key in pair}
        absent = [key for key, value in found.items() if value is None]

        def work_of(task: Task) -> LoadedCall | None:
            context, payload = wanted[task.workload]
            try:
                return LoadedCall(task, Context(*found[context]), found[payload][task.number])
            except (TypeError, LookupError):
                return None

        def fetched(replies: list[Any]) -> None:
            found.update((key, self._keep(key, reply)) for key, reply in zip(absent, replies, strict=True))
            on_loaded(list(map(work_of, tasks)))

        if absent:
            self._host.fetch([("GET", key) for key in absent], fetched)
        else:
            fetched([])

    def _keep(self, key: str, packed: Any) -> Any:
        try:
            value = unpack(packed)
        except (TypeError, ValueError, EOFError):
            return None
        if self._cached_bytes + len(packed) > CACHE_BYTES:
            self.clear()
        self._cache[key] = value
        self._cached_bytes += len(packed)
        return value

    def clear(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0
