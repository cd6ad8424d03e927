"""What a node worker and its guards say to each other, over a socket.

Only the worker that started a guard asks it for children. That message is large and frequent, and goes as `marshal`.
All others are JSON, as they may pass between different versions of cohortq and of Python.
"""

import json
import marshal
import socket
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from json.encoder import encode_basestring
from typing import Any, Literal, NotRequired, TypedDict

# The version of the JSON messages and of the journal. Raise it when a worker from after a change can't adopt the guards
# from before it. It is in the names of a guard's files, so a worker knows it before it reads or says anything.
GUARD_PROTOCOL = 1

MOST_FDS = 10  # A child is given descriptors under the numbers below this.
_SIZE_BYTES = 4
_FDS_BYTES = socket.CMSG_LEN(4 * MOST_FDS)
_MARSHAL, _JSON = b"m", b"j"


class ProcessLimits(TypedDict, total=False):
    """What a child gets in the place of the guard's own."""

    umask: int
    nice: int
    rlimits: dict[int, tuple[int, int]]  # The soft and the hard limit, by `resource.RLIMIT_*`.


class Inheritance(TypedDict):
    """What a child takes over from its submitter. It is large, and the same for all the tasks of an array."""

    environment: dict[str, str]
    limits: ProcessLimits


class CommandTerms(TypedDict):
    """What a guard needs in order to look after a command with no worker."""

    time_s: float | None
    grace_s: float  # Between SIGTERM and SIGKILL, at the time limit.
    patience_s: tuple[float, float]  # With no worker, it runs on for as long as it has run, within these bounds.
    warning: tuple[str, float] | None  # A signal's name, such as "USR1", and how long before the time limit it is sent.


class ScriptSpec(TypedDict):
    """A script to run. The first word of `argv` is then only its name."""

    text: str
    beside_original: bool  # Whether that name is also a path, in whose folder the script expects its neighbours.


class NamedFilesSpec(TypedDict):
    """The paths to which output goes too. They may be equal."""

    stdout: str | None
    stderr: str | None
    append: bool
    merge: bool  # The child's stderr is its stdout, which keeps their order exactly.


class CommandExtras(TypedDict, total=False):
    """What only some commands have."""

    script: ScriptSpec
    files: NamedFilesSpec
    terminal: tuple[int, int] | None  # If present, its streams are its caller's: on a terminal of this size, or pipes.


class ChildSpec(TypedDict):
    """Asks for a child."""

    say: Literal["run"]
    argv: list[str]
    inheritance: Inheritance | None  # None for the same as the guard's last child had.
    variables: dict[str, str]  # Added to the inherited environment, for this child alone.
    directory: str | None  # None for a scratch folder.
    memory_bytes: int | None
    output: str | None  # Its output's path, less `.out` and `.err`. None discards it.
    runs_calls: bool  # Whether it goes on to name another path for each call: see `shared_output`.
    fd_numbers: list[int]  # The child's numbers for the descriptors that come with the message.
    terms: CommandTerms | None  # Only a child that has these outlasts its worker, and has its exit in the journal.
    extras: CommandExtras


class StopMessage(TypedDict):
    """End the child. Another such message can only shorten the grace."""

    say: Literal["stop"]
    grace_s: float
    warn: bool  # Send the child's warning signal, if it has one, in the place of SIGTERM.


class SignalMessage(TypedDict):
    """Send a signal to the child, or to its whole tree."""

    say: Literal["signal"]
    name: str  # Such as "USR1".
    all_processes: bool


class LimitMessage(TypedDict):
    """Change the child's time limit, which still counts from its start."""

    say: Literal["limit"]
    time_s: float


class AdoptMessage(TypedDict):
    """A new worker's first words. Without them, a connection doesn't count as a worker."""

    say: Literal["adopt"]
    protocol: int


class CallerMessage(TypedDict):
    """Comes with a socket, which carries the frames of one tunnel: see `callers`."""

    say: Literal["caller"]
    name: str


class DropCallersMessage(TypedDict):
    """The callers whom this worker hasn't connected have gone."""

    say: Literal["drop_unconnected_callers"]


class AskMessage(TypedDict):
    """Asks a guard that has no worker how long it will wait for one. This doesn't adopt it."""

    say: Literal["ask"]


class WaitMessage(TypedDict):
    """The guard's answer to that."""

    left_s: float  # Of the child's patience. It is 0 for a child that is being killed for want of a worker.
    grace_s: float


class MeasureMessage(TypedDict):
    """Asks what the child has used so far, and passes on a reading of its GPUs. None is a figure that is unknown."""

    say: Literal["measure"]
    gpu_memory_bytes: int | None
    gpu_busy: float | None


class MeasuredMessage(TypedDict):
    """The guard's answer to that."""

    so_far: dict[str, float]
    seconds: float  # For how long the child had run when it was measured.
    gpu_idle_s: float


class ExitMessage(TypedDict):
    """The only message that a guard sends unasked: the child and all its descendants have ended."""

    code: int | None
    seconds: float
    ending: str | None
    reason: str | None
    memory_bytes: list[int]  # If it held too much memory, how much that was, and its limit. Otherwise it is empty.
    used: NotRequired[dict[str, float]]  # Unless it never ran. See `Gauge.used`.


def encode_exit(exit: ExitMessage) -> bytes:
    """The message as JSON. `json.dumps` would add a few percent to the cost of a short command."""
    code, ending, reason = exit["code"], exit["ending"], exit["reason"]
    used = ",".join([f'"{name}":{figure}' for name, figure in exit.get("used", {}).items()])
    return (
        f'{{"code":{"null" if code is None else code},"seconds":{exit["seconds"]:.6f},"used":{{{used}}},'
        f'"ending":{encode_basestring(ending) if ending else "null"},'
        f'"reason":{encode_basestring(reason) if reason else "null"},"memory_bytes":{exit["memory_bytes"]}}}'
    ).encode(errors="replace")


def send_spec(guard: socket.socket, spec: ChildSpec, fds: list[int]) -> None:
    _send(guard, _MARSHAL, marshal.dumps(spec), fds)  # type: ignore[arg-type]  # It takes a TypedDict as any dict.


def send_json(peer: socket.socket, message: bytes, flags: int = 0, fds: list[int] | None = None) -> None:
    _send(peer, _JSON, message, fds or [], flags)


def _send(peer: socket.socket, codec: bytes, body: bytes, fds: list[int], flags: int = 0) -> None:
    framed = codec + len(body).to_bytes(_SIZE_BYTES) + body
    if fds:
        framed = framed[peer.sendmsg([framed], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))], flags) :]
    if framed:
        peer.sendall(framed, flags)


def send_frame(peer: socket.socket, frame: bytes) -> None:
    peer.sendall(len(frame).to_bytes(_SIZE_BYTES) + frame)


def frames_from(peer: socket.socket) -> Iterator[bytes]:
    """The frames that come over a tunnel's socket, until it is closed."""
    with suppress(OSError), peer.makefile("rb") as stream:
        while len(header := stream.read(_SIZE_BYTES)) == _SIZE_BYTES:
            if len(frame := stream.read(size := int.from_bytes(header))) == size:
                yield frame


def receive_message(peer: socket.socket, parse_json: Callable[[bytes], Any] = json.loads) -> tuple[Any, list[int]]:
    """The next message and its descriptors. The message is None once the peer is gone, or if it sent no message."""
    try:
        header, ancillary, _, _ = peer.recvmsg(len(_JSON) + _SIZE_BYTES, _FDS_BYTES)
        fds = memoryview(ancillary[0][2]).cast("i").tolist() if ancillary else []
        codec, size, body = header[:1], int.from_bytes(header[1:]), b""
        if codec not in (_MARSHAL, _JSON):
            return None, []
        while len(body) < size and (more := peer.recv(size - len(body))):
            body += more
        return marshal.loads(body) if codec == _MARSHAL else parse_json(body), fds
    except (ConnectionError, EOFError, ValueError):
        return None, []
