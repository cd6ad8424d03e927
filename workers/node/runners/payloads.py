"""Fetching what a node needs in order to run a call or an actor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ....events.errors import CohortqError
from ....events.transport.slices import SLICE_BYTES, read_in_slices
from ....services.node.instructions import Task
from ...access.calls.from_users import read_context, read_payload, read_stored
from ...access.calls.storage import context_key, payload_key
from ...access.calls.wire import Call, Context
from .protocol import Host

CACHE_BYTES = 32 << 20  # The latest payload is kept whatever its size.

MISSING = "Its function and arguments are not in Redis: its client has left, or Redis has lost them."


class LoadedCall(NamedTuple):
    """A task, with all that a process needs to run it."""

    task: Task
    context: Context
    call: Call


OnLoaded = Callable[[list[LoadedCall | None]], None]


class Payloads:
    """Fetches payloads and contexts. It caches the latest, as many leases can share one payload."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._cache: dict[str, Any] = {}
        self._cached_bytes = 0
        self._downloading: dict[str, list[Callable[[Any], None]]] = {}  # Those who wait for each large value.

    def load(self, owner: str | None, tasks: Sequence[Task], on_loaded: OnLoaded) -> None:
        """Call back with each task's work, or None where Redis doesn't hold it."""
        programs = {task.workload: task.program for task in tasks}
        keys = self._host.link.keys.of(owner)
        wanted = {
            workload: (context_key(keys, program.get("context", "")), payload_key(keys, program.get("payload", "")))
            for workload, program in programs.items()
        }
        found: dict[str, Any] = {key: self._cache.get(key) for pair in wanted.values() for key in pair}
        absent = [key for key, value in found.items() if value is None]

        def work_of(task: Task) -> LoadedCall | None:
            context, payload = wanted[task.workload]
            try:
                return LoadedCall(task, found[context], found[payload][task.number]) if found[context] else None
            except (TypeError, LookupError):
                return None

        def arrived(key: str, value: Any) -> None:
            found[key] = value
            absent.remove(key)
            if not absent:
                on_loaded(list(map(work_of, tasks)))

        def fetched(starts: list[Any]) -> None:
            for key, start in list(zip(absent, starts, strict=True)):
                read = read_context if key.startswith(context_key(keys, "")) else read_payload
                keep = partial(self._keep, key, partial(read_stored, read, owner=owner))
                if isinstance(start, bytes) and len(start) <= SLICE_BYTES:
                    arrived(key, keep(start))
                else:  # A long string, such as cohortq 0.1 made of large arguments.
                    self._download(key, keep, partial(arrived, key))

        if absent:
            self._host.fetch([("GETRANGE", key, 0, SLICE_BYTES) for key in absent], fetched)
        else:
            on_loaded(list(map(work_of, tasks)))

    def _download(self, key: str, keep: Callable[[bytes], Any], on_value: Callable[[Any], None]) -> None:
        def done(packed: bytes | CohortqError) -> None:
            value = keep(packed) if isinstance(packed, bytes) else None
            for waiter in self._downloading.pop(key):
                waiter(value)

        if key not in self._downloading:
            self._host.transfer(partial(read_in_slices, self._host.link, key), done)
        self._downloading.setdefault(key, []).append(on_value)

    def _keep(self, key: str, read: Callable[[bytes], Any], packed: bytes) -> Any:
        """Read and cache what was fetched. Returns None if that is nothing, or damaged."""
        try:
            value = read(packed)
        except ValueError:
            return None
        if self._cached_bytes + len(packed) > CACHE_BYTES:
            self.clear()
        self._cache[key] = value
        self._cached_bytes += len(packed)
        return value

    def clear(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0
