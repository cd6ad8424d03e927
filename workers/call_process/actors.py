"""Running the calls to an actor, one at a time or in threads. `async_actors` runs them on an event loop.

Calls are numbered from 1 as they arrive, and begin in that order. Before one begins, a byte goes into a pipe to the
node, which so knows exactly which calls a crash has interrupted. An answer names its call's position in that order.
Calls that run one at a time get their bytes a batch at once, as each answer tells the node that the next has begun.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

from ..access.calls.from_users import encode_for_node
from ..access.calls.wire import BEGUN_FD, ActorMessage, Call, CallOutcome, framed
from ..access.values.references import OUTLINE_MARK
from . import prints

PreparedCall = Callable[[], tuple[Any, str]]  # It returns a call's result, and the name of what was called.
Prepare = Callable[[Call], PreparedCall]  # It finds the method, and loads its arguments.
Answer = Callable[[PreparedCall], CallOutcome]


class NodeLine:
    """What an actor's process tells its node. Its first message, None, says that it has started."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self._begun = 0
        os.set_inheritable(BEGUN_FD, False)
        channel.sendall(framed(None, encode_for_node))

    def constructed(self, outcome: CallOutcome, calls_at_once: int) -> None:
        """The constructor has no position, so its answer has in that place how many calls can run at once."""
        self.answer(calls_at_once, outcome)

    def begin(self, calls: int = 1) -> int:
        """Say that the next calls begin, and return the position of the first."""
        os.write(BEGUN_FD, bytes(calls))
        self._begun += calls
        return self._begun - calls + 1

    def answer(self, position: int, outcome: CallOutcome) -> None:
        prints.wait_until_stored()
        self.channel.sendall(framed((outcome, position), encode_for_node))


def has_async_methods(kind: object) -> bool:
    """Whether it is a class with an `async def` method, even a decorated one, or is a `partial` of such a class."""
    while isinstance(kind, partial):
        kind = kind.func
    members = (member for base in getattr(kind, "__mro__", ()) for member in vars(base).items())
    return any(_is_async(value) for name, value in members if not name.startswith("__"))


def _is_async(member: object) -> bool:
    import inspect

    layers = []
    while isinstance(member, FunctionType | staticmethod | classmethod) and member not in layers:
        layers.append(member)
        member = getattr(member, "__wrapped__", None)
    return any(map(inspect.iscoroutinefunction, layers))


def serve_one_at_a_time(
    node: NodeLine, batches: Iterable[list[ActorMessage]], prepare: Prepare, answer: Answer
) -> None:
    label = ""
    for batch in batches:
        for position, (caller, call) in enumerate(batch, node.begin(len(batch))):
            if caller != label:
                prints.send_to(label := caller)
            node.answer(position, answer(prepared(prepare, call)))


def serve_in_threads(
    node: NodeLine, calls: Iterable[ActorMessage], prepare: Prepare, answer: Answer, most: int
) -> None:
    from concurrent.futures import ThreadPoolExecutor

    places, running, callers = threading.Semaphore(most), set[int](), prints.OverlappingCallers()

    def run_one(position: int, caller: str, run: PreparedCall) -> None:
        try:
            callers.begin(caller)
            outcome = answer(run)
            with callers.lock:
                running.remove(position)
                node.answer(position, outcome)
        finally:
            places.release()

    exit_on_sigterm_unless(lambda: bool(running))
    loading = _LoadingInThreads(prepare)
    with ThreadPoolExecutor(most, "actor") as threads:
        for caller, call in calls:
            places.acquire()
            running.add(position := node.begin())
            threads.submit(run_one, position, caller, loading.prepared(caller, call))


class _LoadingInThreads:
    """Large values may have to be fetched, so a call loads them in its own thread. Its client's later calls wait."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._last_loaded: dict[str, threading.Event] = {}  # By client, that of its last call that has yet to begin.

    def prepared(self, caller: str, call: Call) -> PreparedCall:
        if self._last_loaded:
            self._last_loaded = {client: loaded for client, loaded in self._last_loaded.items() if not loaded.is_set()}
        if not (earlier := self._last_loaded.get(client := client_of(caller))) and not has_large_values(call):
            return prepared(self._prepare, call)
        self._last_loaded[client] = loaded = threading.Event()
        return partial(self._load_and_run, call, earlier, loaded)

    def _load_and_run(self, call: Call, earlier: threading.Event | None, loaded: threading.Event) -> tuple[Any, str]:
        if earlier:
            earlier.wait()
        run = prepared(self._prepare, call)
        loaded.set()
        return run()


def client_of(caller: str) -> str:
    return caller.partition(" ")[2]


def has_large_values(call: Call) -> bool:
    return OUTLINE_MARK in call[1]


def prepared(prepare: Prepare, call: Call) -> PreparedCall:
    """Prepare a call. If that fails, running the call raises the error."""
    try:
        return prepare(call)
    except BaseException as error:
        return partial(reraise, error)


def reraise(error: BaseException) -> NoReturn:
    raise error


def exit_on_sigterm_unless(is_busy: Callable[[], bool]) -> None:
    """Have an actor that is stopped between calls exit as a script does. A handler of its own stays in force."""

    def stop(number: int, _: object) -> None:
        if not is_busy():
            sys.exit(128 + number)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, stop)
