"""The process that runs a client's code, under that client's interpreter. It talks only to its node worker."""

import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import CoroutineType
from typing import Any

from ..access.calls import pickles
from ..access.calls.wire import CHANNEL_FD, TOKENS_FD, Call, CallOutcome, Failure, Frames, framed, pack
from . import prints
from .sources import Sources

_HERE = f"on node {os.environ.get('COHORTQ_NODE')} by {sys.executable}"


def serve_calls() -> None:
    """Run each lease's calls. One begins only by taking a token, so the node can recall the rest at any moment."""
    channel, sources = _open_channel(), Sources()
    checked_for: set[str] = set()
    os.set_inheritable(TOKENS_FD, False)
    for directory, temp_stem, lease in _messages(channel):
        jobs = {job for job, *_ in lease}
        if not checked_for:
            prints.write_to(temp_stem)
        elif jobs != checked_for and sources.have_changed():
            os._exit(0)  # The node finds no token taken, and gives the lease to a new process.
        checked_for = jobs
        _take_token()
        for job, index, attempt, output, call in lease:
            os.environ.update(COHORTQ_JOB=job, COHORTQ_INDEX=str(index), COHORTQ_ATTEMPT=str(attempt))
            began_ns = time.time_ns()
            answer = _answer(_call_in, directory, call)
            sources.note_imports(began_ns)
            prints.hand_over(temp_stem, output)
            goes_on = _take_token()  # Before the answer, after which the tokens may be those of the next lease.
            channel.sendall(framed(answer))
            if not goes_on:
                break


def serve_actor() -> None:
    """Make the actor, and then run batches of calls to it. None tells the node that either has begun."""
    channel = _open_channel()
    messages, actor = _messages(channel), None

    def construct(call: Call) -> tuple[None, str]:
        nonlocal actor
        actor, name = _call(call)
        return None, name

    channel.sendall(framed(None))
    channel.sendall(framed(_answer(construct, next(messages))))
    for calls in messages:
        channel.sendall(framed(None))
        for call in calls:
            channel.sendall(framed(_answer(_call, call, actor)))


def _open_channel() -> socket.socket:
    channel = socket.socket(fileno=CHANNEL_FD)
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)  # A fork that returns from a call must not answer it.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return channel


def _messages(channel: socket.socket) -> Iterator[Any]:
    frames = Frames(channel)
    while messages := frames.read():
        yield from messages


def _take_token() -> bool:
    try:
        return bool(os.read(TOKENS_FD, 1))
    except BlockingIOError:
        return False


def _call_in(directory: str, call: Call) -> tuple[Any, str]:
    os.chdir(directory)  # The call before may have left it.
    return _call(call)


def _call(call: Call, actor: object = None) -> tuple[Any, str]:
    """The result of a function, or of an actor's method, and its name."""
    function = pickles.loads(call[0], "The function", _HERE)
    if actor is not None:
        function = getattr(actor, function)
    name = pickles.name_of(function)
    args, kwargs = pickles.loads(call[1], f"An argument of {name}", _HERE)
    result = function(*args, **kwargs)
    return _event_loop().run(result) if isinstance(result, CoroutineType) else result, name


@cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.Runner()


def _answer(run: Callable[..., tuple[Any, str]], *args: Any) -> CallOutcome:
    began = time.monotonic()
    try:
        result, name = run(*args)
        return None, pickles.dumps(result, f"The result of {name} {_HERE}"), time.monotonic() - began
    except BaseException as error:
        return type(error).__name__, pack(tuple(_failure(error))), time.monotonic() - began


def _failure(error: BaseException) -> Failure:
    frames, pickled = error.__traceback__, None
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    with suppress(pickles.Unpicklable):
        pickled = pickles.dumps_exception(error)
    place = f"On node {os.environ.get('COHORTQ_NODE')}, in job {os.environ.get('COHORTQ_JOB')}:\n"
    text = "".join(traceback.format_exception(type(error), error, frames))
    return Failure("".join(traceback.format_exception_only(error)).strip(), place + text.rstrip(), pickled)
