"""What clients, nodes and child processes hand each other.

Only a client and its children unpickle. To a node, functions, arguments and results are bytes.
"""

import marshal
import socket
import struct
from typing import Any, Literal, NamedTuple

PICKLE_BYTES = 500 << 20  # For one call, and for one result. Redis takes no string over 512 MiB.

# A child's descriptors.
CHANNEL_FD = 3
TOKENS_FD = 4

_MARSHAL_VERSION = 4  # Every supported Python reads it, so the two ends need not run the same one.
_LENGTH = struct.Struct("<Q")
_READ_BYTES = 64 << 10

Call = tuple[bytes, bytes]  # A pickled function or method name, and its pickled `(args, kwargs)`.
# From a child: the type of what a call raised, its pickled result or `Failure`, and the seconds that it took.
CallOutcome = tuple[str | None, bytes, float]
# To a client: a payload's name, a call's number, what became of it, and the answer's pickle or why it was lost.
Fate = Literal["returned", "raised", "lost"]
CallResult = tuple[str, int, Fate, bytes]


class Context(NamedTuple):
    """What makes a process on a node behave as its client does."""

    interpreter: str
    directory: str
    path: list[str]
    environment: dict[str, str]


class Failure(NamedTuple):
    """An exception, in a form that can be read even where its class can't."""

    summary: str
    traceback: str
    exception: bytes | None


def result_of(payload: str, number: int, answer: CallOutcome) -> CallResult:
    return payload, number, "raised" if answer[0] else "returned", answer[1]


def pack(message: Any) -> bytes:
    """Encode plain values. An object that occurs many times, as a batch's function does, is written once."""
    return marshal.dumps(message, _MARSHAL_VERSION)


unpack = marshal.loads


def framed(message: Any) -> bytes:
    body = pack(message)
    return _LENGTH.pack(len(body)) + body


class Frames:
    """Reads the messages that were `framed` into a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = bytearray()

    def read(self) -> list[Any]:
        """At least one message, or none once the other end has closed."""
        while not (messages := self._complete()) and (chunk := self._connection.recv(_READ_BYTES)):
            self._received += chunk
        return messages

    def _complete(self) -> list[Any]:
        messages, received = [], self._received
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(unpack(received[_LENGTH.size : end]))
            del received[:end]
        return messages
