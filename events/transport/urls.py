"""Reading a Redis URL. Every part of it is either honoured or refused by name."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from ..errors import Refused, suggestion

_SCHEMES = "redis://", "rediss://", "unix://", "redis+sentinel://"


def _switch(written: str) -> bool:
    return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}[written.lower()]


def _natural(written: str) -> int:
    if (number := int(written)) < 0:
        raise ValueError(written)
    return number


def _seconds(written: str) -> float:
    if not 0 < (seconds := float(written)) < 1e6:
        raise ValueError(written)
    return seconds


def _strictness(written: str) -> str:
    return {each: each for each in ("none", "optional", "required")}[written.lower()]


# The options of a URL, under redis-py's names. Those that would change replies or repeat commands are left out.
_OPTIONS: dict[str, Callable[[str], object]] = {
    "db": _natural,
    "username": str,
    "password": str,
    "client_name": str,
    "socket_timeout": _seconds,
    "socket_connect_timeout": _seconds,
    "socket_keepalive": _switch,
    "health_check_interval": _natural,
    "max_connections": _natural,
    "ssl": _switch,
    "ssl_ca_certs": str,
    "ssl_ca_path": str,
    "ssl_ca_data": str,
    "ssl_certfile": str,
    "ssl_keyfile": str,
    "ssl_password": str,
    "ssl_cert_reqs": _strictness,
    "ssl_check_hostname": _switch,
    "ssl_ciphers": str,
    "ssl_min_version": _natural,
}


class RedisAddress(NamedTuple):
    options: dict[str, Any]  # For redis-py's `Redis`. They always have `db`.
    service: str = ""  # With Sentinel, the name of the primary.
    sentinels: tuple[tuple[str, int], ...] = ()


def parse_url(url: str) -> RedisAddress:
    """Read any of these, each with an optional `[USER][:PASSWORD]@` and `?OPTION=VALUE&…`.

    `redis://HOST:PORT/DB`, `rediss://HOST:PORT/DB`, `unix:///PATH`, `redis+sentinel://HOST:PORT,HOST:PORT/SERVICE/DB`
    """
    try:
        if not url.startswith(_SCHEMES):
            raise Refused("It must start with redis://, rediss://, unix:// or redis+sentinel://.")
        return _address(urlsplit(url))
    except ValueError as error:
        advice = error if isinstance(error, Refused) else "Check its host, port and database."
        raise Refused(f"{redacted(url)!r} is not a Redis address. {advice}") from None


def _address(parts: SplitResult) -> RedisAddress:
    credentials = {"username": parts.username, "password": parts.password}
    options = _options(parts) | {name: unquote(value) for name, value in credentials.items() if value}
    if parts.scheme == "unix":
        return RedisAddress({"db": 0, "unix_socket_path": unquote(parts.path)} | options)
    if parts.scheme != "redis+sentinel":
        place = {"host": unquote(parts.hostname or "localhost"), "port": parts.port or 6379}
        return RedisAddress({"db": _natural(parts.path.strip("/") or "0")} | place | options)
    service, _, database = unquote(parts.path).strip("/").partition("/")
    if not service:
        raise Refused("End it with the name under which the sentinels know the primary, as in /mymaster.")
    hosts = [urlsplit("//" + host) for host in parts.netloc.rpartition("@")[2].split(",")]
    sentinels = tuple((host.hostname or "", host.port or 26379) for host in hosts)
    return RedisAddress({"db": _natural(database or "0")} | options, service, sentinels)


def _options(parts: SplitResult) -> dict[str, Any]:
    options: dict[str, Any] = {"ssl": True} if parts.scheme == "rediss" else {}
    for name, written in parse_qsl(parts.query, keep_blank_values=True):
        if name not in _OPTIONS:
            raise Refused(f"There is no option {name!r}.{suggestion(name, _OPTIONS)}")
        try:
            value = _OPTIONS[name](written)
        except (ValueError, KeyError):
            raise Refused(f"{written!r} is no value for {name}.") from None
        if options.setdefault(name, value) != value:
            raise Refused(f"It gives {name} two values.")
    if parts.scheme == "unix" and options.get("ssl"):
        raise Refused("A Unix socket takes no ssl.")
    if not options.get("ssl") and (idle := next((name for name in options if name.startswith("ssl_")), None)):
        raise Refused(f"Its option {idle} would do nothing without TLS. Add ssl=true.")
    return options


def with_credentials(url: str, username: str, password: str) -> str:
    """The same address for another user. Nothing that names or proves the first is left in it."""
    parts = urlsplit(url)
    personal = "username", "password", "client_name", "ssl_certfile", "ssl_keyfile", "ssl_password"
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] not in personal], safe="/")
    place = parts.netloc.rpartition("@")[2] + parts.path + (query and "?" + query)
    return f"{parts.scheme}://{quote(username, safe='+')}:{quote(password, safe='')}@{place}"


def redacted(url: str) -> str:
    """The address with no password in it."""
    return re.sub(r"(?i)(password=)[^&]*", r"\1***", re.sub(r"^([^/@]*//)?.*@", r"\1***@", url))
