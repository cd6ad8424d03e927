"""Connections to the Redis server of a cluster."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool

from ..errors import Refused
from ..users import local_user
from .keys import Keys, keys_for
from .sign_in import SignIn
from .urls import RedisAddress, parse_url, redacted

SOCKET_TIMEOUT_S = 10.0  # A connection that is silent for this long is given up, so blocking reads must be shorter.
LONGEST_BLOCK_S = 5.0
# Where a dead connection must be noticed soon, as a node's must, it is given up when an answer is this late.
SILENCE_S = 3.0
URGENT_BLOCK_S = 2.0  # With `SILENCE_S`, how long a dead connection can hold up an urgent read.
_SLOW_LINK_BYTES_PER_S = 128 << 10  # An answer isn't late while its command could still be on the way at this rate.
_SEND_BYTES = 256 << 10  # A socket's timeout covers a whole send, so a large command is sent in pieces.
_ALWAYS: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0)}  # The options that no URL can change.

Command = Sequence[Any]  # Such as `("GET", key)`.
Entry = tuple[bytes, dict[bytes, bytes]]


@dataclass(frozen=True, slots=True)
class Link:
    """One cluster on one server. Threads can share it."""

    redis: redis.Redis
    keys: Keys
    url: str = field(default="", repr=False)
    troubles: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # See `Retrier`.
    renew: Callable[[], str] | None = field(default=None, repr=False, compare=False)  # See `SignIn`.

    @property
    def user(self) -> str:
        """The caller's name. An account proves it. With the admin account it is what this process says of itself."""
        return self.keys.account or local_user()

    @property
    def is_known_to_sentinels(self) -> bool:
        """Whether a sentinel has told this link of its primary, be that up or down."""
        pool = self.redis.connection_pool
        return isinstance(pool, SentinelConnectionPool) and pool.sentinel_manager.have_known_primary

    def of(self, owner: str | None) -> "Link":
        """This link, with `keys.of(owner)`."""
        return replace(self, keys=self.keys.of(owner))

    def another(self) -> "Link":
        """A link like this one, with connections of its own."""
        return connect(self.url, self.keys.cluster, self.renew).of(self.keys.owner)

    def read(
        self, cursors: Mapping[str, bytes | str], count: int, block_s: float = 0, *, urgent: bool = False
    ) -> dict[str, list[Entry]]:
        """The entries after each stream's cursor, waiting up to `block_s` for the first. For `urgent`, see `call`."""
        silence_s = SILENCE_S + block_s if urgent else None
        streams = checked(self.exchange([xread(cursors, count, block_s)], silence_s))[0] or ()
        return {stream.decode(): with_fields(entries) for stream, entries in streams}

    def call(self, *command: Any, urgent: bool = False) -> Any:
        """The reply as the server gives it. An `urgent` command gives a silent connection up after `SILENCE_S`."""
        silence_s = SILENCE_S + size_bytes(command) / _SLOW_LINK_BYTES_PER_S if urgent else None
        return checked(self.exchange([command], silence_s))[0]

    def transact(self, commands: Sequence[Command]) -> list[Any]:
        """Run all the commands or none. One that fails only once it runs has its error for a reply."""
        replies: list[Any] = checked(self.exchange([("MULTI",), *commands, ("EXEC",)]))[-1]
        return replies

    def exchange(self, commands: Sequence[Command], silence_s: float | None = None) -> list[Any]:
        """One round trip, with errors among the replies. It takes half the CPU time of redis-py's pipeline.

        With `silence_s`, that replaces the socket's timeout while the replies are awaited.
        """
        timeout = {"timeout": silence_s} if silence_s else {}
        pool, replies = self.redis.connection_pool, []
        connection: Any = pool.get_connection()
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            for _ in commands:
                try:
                    replies.append(connection.read_response(**timeout))
                except redis.ResponseError as error:
                    replies.append(error)
        except BaseException:
            connection.disconnect()  # Or its next user would get the replies that are still to come.
            raise
        finally:
            pool.release(connection)
        return replies


def xread(cursors: Mapping[Any, bytes | str], count: int, block_s: float = 0) -> Command:
    """The command that reads streams. Its reply pairs each stream with its entries, or is None if there are none."""
    block = ("BLOCK", max(1, round(min(block_s, LONGEST_BLOCK_S) * 1000))) if block_s > 0 else ()
    return "XREAD", "COUNT", count, *block, "STREAMS", *cursors, *cursors.values()


def with_fields(entries: Any) -> list[Entry]:
    """The server gives an entry's fields as one list, of names and values in turn."""
    return [(entry, dict(zip(words[::2], words[1::2], strict=True))) for entry, words in entries]


def size_bytes(command: Command) -> int:
    """About how much sending a command takes. Whatever can be long in one is bytes."""
    return sum([len(word) for word in command if type(word) is bytes]) + 32 * len(command)


def checked(replies: list[Any]) -> list[Any]:
    """Return the replies, or raise the first of them that is an error."""
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


class _Packer:
    """Encodes commands in C. redis-py's own packer first encodes each argument in Python, which is slow."""

    def pack(self, name: str | bytes, *arguments: Any) -> list[bytes] | list[memoryview]:
        try:
            packed = hiredis.pack_command((*name.split(), *arguments))
        except TypeError as error:
            if bytearray not in map(type, arguments):
                raise redis.DataError(str(error)) from None
            return self.pack(name, *(bytes(each) if isinstance(each, bytearray) else each for each in arguments))
        if len(packed) <= _SEND_BYTES:
            return [packed]
        return [memoryview(packed)[start : start + _SEND_BYTES] for start in range(0, len(packed), _SEND_BYTES)]


class _Sentinels(redis.Sentinel):
    have_known_primary = False

    def check_master_state(self, state: dict[str, Any], service_name: str) -> Any:
        """redis-py calls this with what a sentinel says of the primary, if it knows one of that name."""
        self.have_known_primary = True
        return super().check_master_state(state, service_name)  # type: ignore[no-untyped-call]

    def discover_master(self, service_name: str) -> Any:
        """As redis-py's, with a short error. Its own spells out every setting of every connection."""
        try:
            return super().discover_master(service_name)
        except MasterNotFoundError as error:
            reasons = re.findall(r"> - (?:\S+: )?(.*?)\.?(?=, <|$)", str(error))
            told = f" ({'; '.join(dict.fromkeys(reasons))})" if reasons else ""
            raise MasterNotFoundError(f"No sentinel names a working primary for {service_name!r}{told}") from None


def connect(url: str, cluster: str = "default", renew: Callable[[], str] | None = None) -> Link:
    """A link to a cluster. Nothing is sent yet. An account's URL names its cluster itself, and can be renewed.

    A failed command is never repeated for you, as only its caller knows whether that is safe.
    """
    address = parse_url(url)
    usual = {"socket_timeout": SOCKET_TIMEOUT_S, "socket_connect_timeout": 3, "max_connections": 10_000}
    options: dict[str, Any] = usual | address.options | _ALWAYS
    if options["socket_timeout"] <= LONGEST_BLOCK_S:
        raise Refused(
            f"The socket_timeout of {redacted(url)!r} must be above {LONGEST_BLOCK_S:g} s, a read's longest wait."
        )
    keys = keys_for(options.get("username", ""), cluster, options["db"])
    if keys.account:
        options["redis_connect_func"] = SignIn(options.get("password", ""), renew)
    server = _through_sentinel(address, options) if address.service else redis.Redis(**options)
    server.get_connection_kwargs()["command_packer"] = _Packer()
    return Link(server, keys, url, renew=renew)


def link_to_neighbour(link: Link, host: str, port: int) -> Link:
    """A link to one of the sentinels or replicas behind a link that goes through Sentinel."""
    options: dict[str, Any] = _sentinel_options(parse_url(link.url).options) | _ALWAYS | {"host": host, "port": port}
    return Link(redis.Redis(**options), link.keys)


def _sentinel_options(options: dict[str, Any]) -> dict[str, Any]:
    """The sentinels are reached with the primary's credentials and TLS."""
    return options | {"db": 0, "socket_timeout": 1, "socket_connect_timeout": 1}


def _through_sentinel(address: RedisAddress, options: dict[str, Any]) -> redis.Redis:
    sentinels: Any = _Sentinels(address.sentinels, sentinel_kwargs=_sentinel_options(options))
    server: redis.Redis = sentinels.master_for(address.service, **options)
    return server
