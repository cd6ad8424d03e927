"""The process that runs a client's code, under that client's interpreter. It talks only to its node worker."""

import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from threading import get_ident
from types import CoroutineType
from typing import Any, NoReturn

from ...events.limits import NAME_LENGTH
from ..access.calls import open_clients, pickles
from ..access.calls.definitions import Definitions
from ..access.calls.from_users import encode_failure, encode_for_node
from ..access.calls.inputs import filled_in
from ..access.calls.wire import CHANNEL_FD, TOKENS_FD, Call, CallOutcome, Frames, framed
from ..access.values.references import LARGE_BYTES, NotStored
from . import actors, prints
from .leftovers import Leftovers
from .script import Script, stand_in_for
from .sources import Sources
from .values import NodeStore

EXIT_S = 2  # An outdated process has this long to exit, as the lease waits for that.

_HERE = f"on node {os.environ.get('COHORTQ_NODE')} by {sys.executable}"

_script = Script(_HERE)
_store = pickles.node_store = NodeStore()


def serve_calls() -> None:
    """Run each lease's calls. A call begins only if a token is left, so the node can take the rest back at any time.

    In a chained lease, calls may have the results of earlier ones as inputs, and none begins after a failure.
    """
    (channel, messages), sources, leftovers = _open_channel(Frames.read), Sources(), Leftovers()
    checked_for: set[str] = set()
    os.set_inheritable(TOKENS_FD, False)
    prints.set_up()
    for directory, keeps_children, lease, inputs, chained_payloads in messages:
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
            if inputs:
                call = call[0], filled_in(call[1], inputs.get)
            answer = _answer(_call_in, directory, call)
            if chained_payloads:
                inputs[chained_payloads[job], index] = answer[1]
            sources.note_imports(began_ns)
            prints.wait_until_stored()
            has_leftovers = not keeps_children and leftovers.exist()
            # This comes before the answer, after which the tokens may be those of the next lease.
            goes_on = not (has_leftovers or (chained_payloads and answer[0])) and _take_token()
            channel.sendall(framed((answer, has_leftovers), encode_for_node))
            if not goes_on:
                break


def serve_actor() -> None:
    """Make the actor, and then run the batches of calls that the node sends."""
    channel, messages = _open_channel(_read_or_exit)
    prints.set_up()
    node, (construction, most) = actors.NodeLine(channel), next(messages)
    actor, kind, definitions = None, None, Definitions()

    def load_class(call: Call) -> actors.PreparedCall:
        nonlocal kind, definitions
        kind, definitions = _script.load_anew(call[0])
        return construct

    def construct() -> tuple[None, str]:
        nonlocal actor
        actor, name = _call(kind, construction[1], definitions, shares_globals=True)
        return None, name

    def prepare(call: Call) -> actors.PreparedCall:
        method = getattr(actor, _method_name(call[0]))
        return _with_arguments(method, call[1], definitions, shares_globals=False)

    def serve_on_loop(construct: Callable[[], CallOutcome]) -> None:
        from .async_actors import AsyncActor

        AsyncActor(node, prepare, _outcome, most).serve(_event_loop(get_ident()), construct)

    run_constructor = partial(_answer, actors.prepared(load_class, construction))
    if actors.has_async_methods(kind):
        return serve_on_loop(run_constructor)
    outcome = run_constructor()
    if actors.has_async_methods(type(actor)):  # A function made it, so its class wasn't known before.
        return serve_on_loop(lambda: outcome)
    node.constructed(outcome, most or 1)
    answer = partial(_answer, _to_its_end)
    if most and most > 1:
        return actors.serve_in_threads(node, chain.from_iterable(messages), prepare, answer, most)
    return actors.serve_one_at_a_time(node, messages, prepare, answer)


@lru_cache(256)
def _method_name(pickled: bytes) -> Any:
    return pickles.loads(pickled, "The method's name", _HERE)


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
    return _to_its_end(_with_arguments(function, arguments, definitions, shares_globals=shares_globals))


def _with_arguments(
    function: Any, arguments: bytes, definitions: Definitions, *, shares_globals: bool
) -> actors.PreparedCall:
    name = pickles.name_of(function)
    args, kwargs = _script.load_arguments(arguments, name, definitions, shares_globals=shares_globals)
    return lambda: (function(*args, **kwargs), name)


def _to_its_end(run: actors.PreparedCall) -> tuple[Any, str]:
    """Run a call, and then the coroutine that it returns, if it does."""
    result, name = run()
    return _event_loop(get_ident()).run(result) if isinstance(result, CoroutineType) else result, name


@cache
def _event_loop(thread: int) -> Any:
    import asyncio

    return asyncio.Runner()


def _answer(run: Callable[..., tuple[Any, str]], *args: Any) -> CallOutcome:
    """Run a call, and wait until what it sent through any client of its own is delivered."""
    outcome = _outcome(run, *args)
    open_clients.flush_all()
    return outcome


def _outcome(run: Callable[..., tuple[Any, str]], *args: Any) -> CallOutcome:
    began = time.monotonic()
    try:
        result, name = run(*args)
        return None, pickles.dumps(result, f"The result of {name} {_HERE}", _store), time.monotonic() - began
    except BaseException as error:
        return type(error).__name__[:NAME_LENGTH], _failure(error), time.monotonic() - began


def _failure(error: BaseException) -> bytes:
    frames, pickled = error.__traceback__, None
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    with suppress(pickles.Unpicklable):
        pickled = pickles.dumps_exception(error)
    place = f"On node {os.environ.get('COHORTQ_NODE')}, in job {os.environ.get('COHORTQ_JOB')}:\n"
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(error)).strip()
    if len(failure := encode_failure(summary, place + text.rstrip(), pickled)) <= LARGE_BYTES:
        return failure
    try:
        return pickles.dumps(failure, "The exception", _store)
    except NotStored as cause:
        return encode_failure(f"{summary[:1000]} {cause}", place + text[:10_000], None)
