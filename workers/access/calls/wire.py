"""The messages that clients, nodes and call processes exchange.

Only clients and call processes unpickle. To a node, functions, arguments and results are bytes. What a node sends, and
what passes between one user's processes, is in marshal's format. What a node receives is not: see `from_users`.
"""

import marshal
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"  # Pickled code loads in no other.

# The descriptors that a call process is started with.
CHANNEL_FD = 3  # A socket to its node worker.
TOKENS_FD = 4  # A socket with a byte for each call that it may begin.
BEGUN_FD = 4  # For an actor instead, a pipe into which it writes a byte for each call that it begins.

# Added to the number of a call to an actor that a notebook makes. Only there must each print be traced to its call.
FROM_NOTEBOOK = 1 << 48

_MARSHAL_VERSION = 4  # Every supported Python reads it, so the two ends need not run the same one.
_LENGTH = struct.Struct("<Q")
_LARGEST_ANSWER_BYTES = 1 << 20  # A large result is in files, and the answer only names those.
_READ_BYTES = 64 << 10

Call = tuple[bytes, bytes]  # A pickled function or method name, and its pickled `(args, kwargs)`.
# From a call process: the type of what a call raised, its pickled result or `Failure`, and the seconds that it took.
CallOutcome = tuple[str | None, bytes, float]
# To a client: a payload's name, a call's number, what became of it, and the answer's pickle or why it was lost.
Fate = Literal["returned", "kept", "raised", "lost"]  # An actor's result is `kept` if it was also stored as an input.
CallResult = tuple[str, int, Fate, bytes]
Printed = tuple[str, int, int, bytes]  # To a client: a job, a call's number, 0 for stdout or 1 for stderr, and output.
ActorMessage = tuple[str, Call]  # To an actor's process: the label for what a call prints, and the call.


class Context(NamedTuple):
    """What makes a process on a node behave as its client does."""

    interpreter: str
    directory: str
    path: list[str]
    environment: dict[str, str]
    # Contexts that earlier releases stored end here, so each later field needs a default.
    python_version: str = ""
    argv: Sequence[str] = ()
    script: tuple[str, str] = ("", "")  # The path of `__main__`, and its module's name if it was run with `-m`.
    shows_prints: bool = False  # Whether what its calls print is sent to the client.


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


def framed(message: Any, encode: Callable[[Any], bytes] = pack) -> bytes:
    body = encode(message)
    return _LENGTH.pack(len(body)) + body


class Frames:
    """Reads the messages that were `framed` into a socket."""

    def __init__(self, connection: socket.socket, read_answer: Callable[[bytearray], Any] | None = None) -> None:
        """With `read_answer`, the other end isn't trusted. A message that is wrong or too long raises `ValueError`."""
        self._connection, self._decode = connection, read_answer or unpack
        self._largest_bytes = _LARGEST_ANSWER_BYTES if read_answer else sys.maxsize
        self._received = bytearray()

    def read(self) -> list[Any]:
        """Wait for one or more messages. Returns an empty list once the other end has closed."""
        while not (messages := self._complete()) and (chunk := self._connection.recv(_READ_BYTES)):
            self._received += chunk
        return messages

    def _complete(self) -> list[Any]:
        messages, received = [], self._received
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                if end > self._largest_bytes:
                    raise ValueError(f"A message has {end:,} bytes.")
                break
            messages.append(self._decode(received[_LENGTH.size : end]))
            del received[:end]
        return messages
