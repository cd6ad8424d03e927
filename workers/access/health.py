"""How a cluster is doing: who leads it, who is stalled, how much it holds, and what its server promises to keep."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import redis
from redis.exceptions import NoPermissionError

from ...events.transport.connection import Link, checked
from ...events.transport.retry import IN_CLUSTER_MODE, passes
from .accounts import accounts
from .local.server import OLDEST_MAJOR_VERSION
from .presence import STALLED, present

STALL_AFTER_S = 10.0  # A pass or a write takes well under a second.
_NEARLY_FULL = 0.9


@dataclass(frozen=True)
class Durability:
    """What the server is, and what it promises to keep."""

    version: str
    appendonly: bool
    appendfsync: str | None  # None where the server hides its configuration.
    maxmemory_policy: str
    maxmemory_bytes: int  # 0 for no limit.
    used_memory_bytes: int
    writes_fail: bool
    cluster_mode: bool = False

    def unfit(self) -> str | None:
        """Why no scheduler will run on this server."""
        if self.cluster_mode:
            return f"Redis {IN_CLUSTER_MODE}"
        if int(self.version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
            return f"Redis is version {self.version}, and cohortq needs {OLDEST_MAJOR_VERSION}.0 or newer."
        if self.maxmemory_policy != "noeviction":
            return f"Redis can evict jobs, as its maxmemory-policy is {self.maxmemory_policy}. Set it to noeviction."
        return None

    def problems(self) -> Iterator[str]:
        """What the operator should mend on this server."""
        if reason := self.unfit():
            yield reason
        if not self.appendonly:
            yield "Redis doesn't persist each write, so its restart loses jobs. Set appendonly to yes."
        elif self.appendfsync not in ("always", None):
            yield f"With appendfsync {self.appendfsync}, a power cut can lose the latest jobs. Set it to always."
        if self.writes_fail:
            yield "Redis can't write to its disk, so it takes no new work."
        if self.maxmemory_bytes and (share := self.used_memory_bytes / self.maxmemory_bytes) >= _NEARLY_FULL:
            yield f"Redis's memory is {share:.0%} full, and at 100% it takes no new work. Raise its maxmemory."


def durability_of(link: Link) -> Durability:
    info: Any = link.redis.info()
    try:
        settings: Any = link.redis.config_get("appendfsync")
    except redis.ResponseError as error:
        if passes(error):
            raise
        settings = {}
    return Durability(
        version=str(info["redis_version"]),
        appendonly=bool(info["aof_enabled"]),
        appendfsync=settings.get("appendfsync"),
        maxmemory_policy=info["maxmemory_policy"],
        maxmemory_bytes=info["maxmemory"],
        used_memory_bytes=info["used_memory"] - info.get("mem_not_counted_for_evict", 0),
        writes_fail=info.get("aof_last_write_status", "ok") != "ok",
        cluster_mode=bool(info.get("cluster_enabled")),
    )


def is_redis_full(link: Link) -> bool:
    """Whether it is at its `maxmemory`, or so near that large writes fail. False if this user may not ask."""
    with suppress(NoPermissionError):
        memory: Any = link.redis.info("memory")
        return bool(0 < _NEARLY_FULL * memory.get("maxmemory", 0) <= memory["used_memory"])
    return False


class Progress:
    """A worker's own measure of whether one of its loops still gets things done. Threads can share it."""

    def __init__(self) -> None:
        self._expected_since: float | None = None

    def expect(self) -> None:
        """There is something to do from now on, if there wasn't already."""
        self._expected_since = self._expected_since or time.monotonic()

    def made(self) -> None:
        """What was expected is done."""
        self._expected_since = None

    def is_stalled(self) -> bool:
        since = self._expected_since
        return since is not None and time.monotonic() - since > STALL_AFTER_S


class Stalls(NamedTuple):
    """The workers that are alive and yet make no progress."""

    scheduler: str | None
    nodes: list[str]

    def problems(self) -> Iterator[str]:
        lasted = f"for over {STALL_AFTER_S:g} s"
        if self.scheduler:
            yield f"The leader, {self.scheduler}, has made no progress {lasted}. See its log, or restart it."
        for node in self.nodes:
            yield f"Node {node} is alive, but its reports have made no progress {lasted}. See its worker's log."


def stalls_of(link: Link) -> Stalls:
    names = [name.removeprefix(STALLED) for name in present(link, STALLED)]
    nodes = [name.removeprefix("node:") for name in names if name.startswith("node:")]
    return Stalls(leader if (leader := leader_of(link)) in names else None, nodes)


class Load(NamedTuple):
    """How much the cluster held at the last commit."""

    workloads: int = 0  # Unfinished.
    grants: int = 0


def load_of(link: Link) -> Load:
    counts: Any = link.redis.hmget(link.keys("load"), Load._fields)
    return Load(*(int(count or 0) for count in counts))


def unread_messages(link: Link) -> int:
    """How many entries wait for the scheduler, in all inboxes."""
    inboxes = map(link.keys.inbox_of, (None, *accounts(link)))
    return sum(checked(link.exchange([("XLEN", inbox) for inbox in inboxes])))


def leader_of(link: Link) -> str | None:
    """The name of the scheduler that holds the lease."""
    name = link.redis.get(link.keys("leader"))
    return name.decode() if isinstance(name, bytes) else None
