"""Connections to the Redis server of a cluster."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from ..errors import Refused
from .keys import Keys

SOCKET_TIMEOUT_S = 10.0  # A connection that is silent for this long is given up, so blocking reads must be shorter.
LONGEST_BLOCK_S = 5.0
# Where a dead connection must be noticed soon, as a node's must, it is given up when an answer is this late.
SILENCE_S = 3.0

Command = Sequence[Any]  # Such as `("GET", key)`.
Entry = tuple[bytes, dict[bytes, bytes]]


@dataclass(frozen=True, slots=True)
class Link:
    """One cluster on one server. Threads can share it."""

    redis: redis.Redis
    keys: Keys
    url: str = field(default="", repr=False)
    troubles: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # See `Retrier`.

    def read(self, cursors: Mapping[str, bytes | str], count: int, block_s: float = 0) -> dict[str, list[Entry]]:
        """The entries after each stream's cursor, waiting up to `block_s` for the first."""
        return {
            stream.decode(): [(entry, dict(zip(words[::2], words[1::2], strict=True))) for entry, words in entries]
            for stream, entries in self.read_words(cursors, count, block_s)
        }

    def read_words(self, cursors: Mapping[str, bytes | str], count: int, block_s: float = 0) -> Any:
        """As the server gives them: pairs of a stream and its entries, each an id and its fields' names and values."""
        block = ("BLOCK", max(1, round(min(block_s, LONGEST_BLOCK_S) * 1000))) if block_s > 0 else ()
        return self.call("XREAD", "COUNT", count, *block, "STREAMS", *cursors, *cursors.values()) or ()

    def call(self, *command: Any) -> Any:
        """The reply as the server gives it."""
        return checked(self.exchange([command]))[0]

    def transact(self, commands: Sequence[Command]) -> list[Any]:
        """Run all the commands or none. One that fails only once it runs has its error for a reply."""
        replies: list[Any] = checked(self.exchange([("MULTI",), *commands, ("EXEC",)]))[-1]
        return replies

    def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One round trip, with errors among the replies. It takes half the CPU time of redis-py's pipeline."""
        pool, replies = self.redis.connection_pool, []
        connection: Any = pool.get_connection()
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError as error:
                    replies.append(error)
        except BaseException:
            connection.disconnect()  # Or its next user would get the replies that are still to come.
            raise
        finally:
            pool.release(connection)
        return replies


def checked(replies: list[Any]) -> list[Any]:
    """Raise the first that is an error."""
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


class _Packer:
    """redis-py's own encodes each argument in Python first, which is a tenth of a busy worker's time."""

    def pack(self, name: str | bytes, *arguments: Any) -> list[bytes]:
        try:
            return [hiredis.pack_command((*name.split(), *arguments))]
        except TypeError as error:
            if bytearray not in map(type, arguments):
                raise redis.DataError(str(error)) from None
        return self.pack(name, *(bytes(each) if isinstance(each, bytearray) else each for each in arguments))


class _Sentinels(redis.Sentinel):
    def discover_master(self, service_name: str) -> Any:
        """redis-py's error spells out every setting of every connection, each before the reason that it failed."""
        try:
            return super().discover_master(service_name)
        except MasterNotFoundError as error:
            reasons = re.findall(r"> - (?:\S+: )?(.*?)\.?(?=, <|$)", str(error))
            told = f" ({'; '.join(dict.fromkeys(reasons))})" if reasons else ""
            raise MasterNotFoundError(f"No sentinel names a working primary for {service_name!r}{told}") from None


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
    sentinel: Any = _Sentinels(
        [(host.hostname or "", host.port or 26379) for host in hosts],
        sentinel_kwargs=options | {"socket_timeout": 1, "socket_connect_timeout": 1},
    )
    server: redis.Redis = sentinel.master_for(service, db=int(database or 0), command_packer=_Packer(), **options)
    return server


def redacted(url: str) -> str:
    """The address with no password in it."""
    return re.sub(r"(?i)(password=)[^&]*", r"\1***", re.sub(r"^([^/@]*//)?.*@", r"\1***@", url))
