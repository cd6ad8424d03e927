"""How a cluster is doing: who leads it, how much it holds, and what its server promises to keep."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import redis

from ...events.transport.connection import Link
from .local.server import OLDEST_MAJOR_VERSION


@dataclass(frozen=True)
class Durability:
    version: str
    appendonly: bool
    appendfsync: str | None  # None where the server hides its configuration.
    maxmemory_policy: str
    maxmemory_bytes: int  # 0 for no limit.
    used_memory_bytes: int
    writes_fail: bool

    def unfit(self) -> str | None:
        """Why no scheduler will run on this server."""
        if int(self.version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
            return f"Redis is version {self.version}, and cohortq needs {OLDEST_MAJOR_VERSION}.0 or newer."
        if self.maxmemory_policy != "noeviction":
            return f"Redis can evict jobs, as its maxmemory-policy is {self.maxmemory_policy}. Set it to noeviction."
        return None


def durability_of(link: Link) -> Durability:
    info: Any = link.redis.info()
    try:
        settings: Any = link.redis.config_get("appendfsync")
    except redis.ResponseError:
        settings = {}
    return Durability(
        version=str(info["redis_version"]),
        appendonly=bool(info["aof_enabled"]),
        appendfsync=settings.get("appendfsync"),
        maxmemory_policy=info["maxmemory_policy"],
        maxmemory_bytes=info["maxmemory"],
        used_memory_bytes=info["used_memory"] - info.get("mem_not_counted_for_evict", 0),
        writes_fail=info.get("aof_last_write_status", "ok") != "ok",
    )


class Load(NamedTuple):
    """How much the cluster held at the last commit."""

    workloads: int = 0  # Unfinished.
    grants: int = 0


def load_of(link: Link) -> Load:
    counts: Any = link.redis.hmget(link.keys("load"), Load._fields)
    return Load(*(int(count or 0) for count in counts))


def leader_of(link: Link) -> str | None:
    """The name of the scheduler that holds the lease."""
    name = link.redis.get(link.keys("leader"))
    return name.decode() if isinstance(name, bytes) else None
