"""What a node worker and its guards say to each other, over a socket."""

import marshal
import socket
from typing import Any, TypedDict

MOST_FDS = 10  # A child is given descriptors under the numbers below this.
_HEADER_BYTES = 4


class ProcessLimits(TypedDict, total=False):
    """What a child gets in the place of the guard's own."""

    umask: int
    nice: int
    rlimits: dict[int, tuple[int, int]]  # The soft and the hard limit, by `resource.RLIMIT_*`.


class ChildSpec(TypedDict):
    """Asks for a child. The only other message from the worker is a number: stop the child, with that much grace."""

    argv: list[str]
    environment: dict[str, str]
    directory: str | None  # None for a scratch folder.
    limits: ProcessLimits
    output: str | None  # Its output's path, less `.out` and `.err`. None discards it.
    runs_calls: bool  # Whether it goes on to name another path for each call: see `shared_output`.
    fd_numbers: list[int]  # The child's numbers for the descriptors that come with the message.


ExitFields = tuple[int | None, float, str | None, str | None]  # The guard's answer: the fields of `runners.Exit`.


def send_message(peer: socket.socket, message: ChildSpec | ExitFields | float, fds: list[int] | None = None) -> None:
    body = marshal.dumps(message)  # type: ignore[arg-type]  # It takes a TypedDict as it does any dict.
    framed = len(body).to_bytes(_HEADER_BYTES) + body
    if fds:
        framed = framed[socket.send_fds(peer, [framed], fds) :]
    if framed:
        peer.sendall(framed)


def receive_message(peer: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. The message is None once the peer is gone."""
    try:
        header, fds, _, _ = socket.recv_fds(peer, _HEADER_BYTES, MOST_FDS)
        body, size = b"", int.from_bytes(header)
        while len(body) < size and (more := peer.recv(size - len(body))):
            body += more
        return marshal.loads(body), fds
    except (ConnectionError, EOFError):
        return None, []
