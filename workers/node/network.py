"""Where the ranks of a gang meet: an address of this machine, and a port."""

import socket
from collections.abc import Container
from contextlib import suppress

from ...events.transport.connection import Link

_ANY_PORT = 9  # A route doesn't depend on it.


def own_address(link: Link) -> str:
    """The address from which this machine reaches Redis, which is the likeliest to reach it from other nodes."""
    pool = link.redis.connection_pool
    connection = pool.get_connection()
    host = getattr(connection, "host", None)  # Under Sentinel, the present primary's. A Unix socket has none.
    pool.release(connection)
    return address_toward(host) if host else "127.0.0.1"


def address_toward(host: str) -> str:
    """The address from which this machine reaches another, by IPv4 if it can. With no route, this machine's name."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # For UDP, this only chooses the route, and sends nothing.
                return str(probe.getsockname()[0])
    return socket.gethostname()


def free_port(avoid: Container[int]) -> int | None:
    with suppress(OSError):
        for _ in range(100):
            with socket.socket() as probe:
                probe.bind(("", 0))  # It never listens.
                if (port := int(probe.getsockname()[1])) not in avoid:
                    return port
    return None
