"""The process that runs a client's code, under that client's interpreter. It talks only to its node worker."""

import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import CoroutineType
from typing import Any, NoReturn

from ...events.limits import NAME_LENGTH
from ..access.calls import open_clients, pickles
from ..access.calls.definitions import Definitions
from ..access.calls.from_users import encode, encode_failure
from ..access.calls.wire import CHANNEL_FD, TOKENS_FD, Call, CallOutcome, Frames, framed
from . import prints
from .leftovers import Leftovers
from .script import Script, stand_in_for
from .sources import Sources

EXIT_S = 2  # An outdated process has this long to exit, as the lease waits for that.

_HERE = f"on node {os.environ.get('COHORTQ_NODE')} by {sys.executable}"

_script = Script(_HERE)


def serve_calls() -> None:
    """Run each lease's calls. A call begins only if a token is left, so the node can take the rest back at any time."""
    (channel, messages), sources, leftovers = _open_channel(Frames.read), Sources(), Leftovers()
    checked_for: set[str] = set()
    os.set_inheritable(TOKENS_FD, False)
    prints.keep_from_children()
    for directory, keeps_children, lease in messages:
        jobs = {job for job, *_ in lease}
        if checked_for and jobs != checked_for and sources.have_changed():
            signal.alarm(EXIT_S)
            return  # The node finds no token taken, and gives the lease to a new process.
        checked_for = jobs
        _take_token()
        for job, index, attempt, output, call in lease:
            for name, value in ("COHORTQ_JOB", job), ("COHORTQ_INDEX", str(index)), ("COHORTQ_ATTEMPT", str(attempt)):
                os.environ[name] = value
            prints.send_to(output)
            began_ns = time.time_ns()
            answer = _answer(_call_in, directory, call)
            sources.note_imports(began_ns)
            prints.wait_until_stored()
            has_leftovers = not keeps_children and leftovers.exist()
            # This comes before the answer, after which the tokens may be those of the next lease.
            goes_on = not has_leftovers and _take_token()
            channel.sendall(framed((answer, has_leftovers), encode))
            if not goes_on:
                break


def serve_actor() -> None:
    """Make the actor, and then run batches of calls to it. None tells the node that either of those has begun."""
    channel, messages = _open_channel(_read_or_exit)
    actor, definitions = None, Definitions()

    def construct(call: Call) -> tuple[None, str]:
        nonlocal actor, definitions
        kind, definitions = _script.load_anew(call[0])
        actor, name = _call(kind, call[1], definitions, shares_globals=True)
        return None, name

    def call_method(call: Call) -> tuple[Any, str]:
        method = getattr(actor, pickles.loads(call[0], "The method's name", _HERE))
        return _call(method, call[1], definitions, shares_globals=False)

    channel.sendall(framed(None, encode))
    channel.sendall(framed(_answer(construct, next(messages)), encode))
    for calls in messages:
        channel.sendall(framed(None, encode))
        for call in calls:
            channel.sendall(framed(_answer(call_method, call), encode))


def _open_channel(read: Callable[[Frames], list[Any]]) -> tuple[socket.socket, Iterator[Any]]:
    """The socket to the node, and the work that comes through it. The first message describes the client's script."""
    channel = socket.socket(fileno=CHANNEL_FD)
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)  # A fork that returns from a call must not answer it.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    messages = _messages(Frames(channel), read)
    stand_in_for(*next(messages))
    return channel, messages


def _messages(frames: Frames, read: Callable[[Frames], list[Any]]) -> Iterator[Any]:
    while messages := read(frames):
        yield from messages


def _read_or_exit(frames: Frames) -> list[Any]:
    """Wait for an actor's next calls. If the actor is stopped meanwhile, its process exits as a script does.

    So threads are joined, `atexit` handlers run and files are flushed. A handler that a call has set stays in force.
    """
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return frames.read()
    signal.signal(signal.SIGTERM, _exit)
    try:
        return frames.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit(signal_number: int, _: object) -> NoReturn:
    sys.exit(128 + signal_number)


def _take_token() -> bool:
    try:
        return bool(os.read(TOKENS_FD, 1))
    except BlockingIOError:
        return False


def _call_in(directory: str, call: Call) -> tuple[Any, str]:
    os.chdir(directory)  # The call before may have left it.
    function, definitions = _script.load_function(call[0])
    return _call(function, call[1], definitions, shares_globals=True)


def _call(function: Any, arguments: bytes, definitions: Definitions, *, shares_globals: bool) -> tuple[Any, str]:
    """Returns the function's result and its name."""
    name = pickles.name_of(function)
    args, kwargs = _script.load_arguments(arguments, name, definitions, shares_globals=shares_globals)
    result = function(*args, **kwargs)
    return _event_loop().run(result) if isinstance(result, CoroutineType) else result, name


@cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.Runner()


def _answer(run: Callable[..., tuple[Any, str]], *args: Any) -> CallOutcome:
    """Run a call, and wait until what it sent through any client of its own is delivered."""
    began = time.monotonic()
    try:
        result, name = run(*args)
        return None, pickles.dumps(result, f"The result of {name} {_HERE}"), time.monotonic() - began
    except BaseException as error:
        return type(error).__name__[:NAME_LENGTH], _failure(error), time.monotonic() - began
    finally:
        open_clients.flush_all()


def _failure(error: BaseException) -> bytes:
    frames, pickled = error.__traceback__, None
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    with suppress(pickles.Unpicklable):
        pickled = pickles.dumps_exception(error)
    place = f"On node {os.environ.get('COHORTQ_NODE')}, in job {os.environ.get('COHORTQ_JOB')}:\n"
    text = "".join(traceback.format_exception(type(error), error, frames))
    return encode_failure("".join(traceback.format_exception_only(error)).strip(), place + text.rstrip(), pickled)
