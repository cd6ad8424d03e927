"""Connections to the Redis server of a cluster."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .errors import Refused
from .keys import Keys

SOCKET_TIMEOUT_S = 10.0  # A connection that is silent for this long is given up, so blocking reads must be shorter.
LONGEST_BLOCK_S = 5.0

# What passes once the server is back, has loaded its data, or has been replaced by a replica.
OUTAGES = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError)

Entry = tuple[bytes, dict[bytes, bytes]]


@dataclass(frozen=True, slots=True)
class Link:
    """One cluster on one server. Threads can share it."""

    redis: redis.Redis
    keys: Keys
    url: str = field(default="", repr=False)

    def read(self, cursors: Mapping[str, bytes | str], count: int, block_s: float = 0) -> dict[str, list[Entry]]:
        """The entries after each stream's cursor, waiting up to `block_s` for the first."""
        block_ms = max(1, round(min(block_s, LONGEST_BLOCK_S) * 1000)) if block_s > 0 else None
        streams: Any = self.redis.xread({**cursors}, count=count, block=block_ms)  # type: ignore[dict-item]
        return {stream.decode(): entries for stream, entries in streams}


class _Packer:
    """redis-py's own encodes each argument in Python first, which is a tenth of a busy worker's time."""

    def pack(self, name: str | bytes, *arguments: Any) -> list[bytes]:
        try:
            return [hiredis.pack_command((*name.split(), *arguments))]
        except TypeError as error:
            if bytearray not in map(type, arguments):
                raise redis.DataError(str(error)) from None
        return self.pack(name, *(bytes(each) if isinstance(each, bytearray) else each for each in arguments))


def connect(url: str, cluster: str = "default") -> Link:
    """Nothing is sent yet. A failed command is never repeated for you, as only its caller knows if that is safe."""
    options: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": SOCKET_TIMEOUT_S,
        "socket_connect_timeout": 3,
        "max_connections": 10_000,
    }
    if not url.startswith(("redis://", "rediss://", "unix://", "redis+sentinel://")):
        raise Refused(f"{redacted(url)!r} must start with redis://, rediss://, unix:// or redis+sentinel://.")
    try:
        server = _through_sentinel(url, options) if "+" in url.split(":")[0] else _directly(url, options)
    except ValueError as error:
        raise Refused(f"{redacted(url)!r} is not a Redis address. Check its host, port and database.") from error
    return Link(server, Keys(cluster), url)


def _directly(url: str, options: dict[str, Any]) -> redis.Redis:
    return redis.Redis.from_url(url, command_packer=_Packer(), **options)


def _through_sentinel(url: str, options: dict[str, Any]) -> redis.Redis:
    """`redis+sentinel://[USER][:PASSWORD@]HOST:PORT[,HOST:PORT…]/SERVICE[/DB]`. The sentinels get the password too."""
    parts = urlsplit(url)
    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("no service")
    hosts = [urlsplit("//" + host) for host in parts.netloc.rpartition("@")[2].split(",")]
    options = options | {"username": unquote(parts.username or "") or None, "password": unquote(parts.password or "")}
    sentinel: Any = redis.Sentinel(
        [(host.hostname or "", host.port or 26379) for host in hosts],
        sentinel_kwargs=options | {"socket_timeout": 1, "socket_connect_timeout": 1},
    )
    server: redis.Redis = sentinel.master_for(service, db=int(database or 0), command_packer=_Packer(), **options)
    return server


def redacted(url: str) -> str:
    """The address with no password in it."""
    return re.sub(r"(?i)(password=)[^&]*", r"\1***", re.sub(r"^([^/@]*//)?.*@", r"\1***@", url))
