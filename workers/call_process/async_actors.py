"""Running the calls to an actor that has `async def` methods. Each is a task of one event loop, which never pauses."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import CoroutineType

from ..access.calls import open_clients
from ..access.calls.wire import ActorMessage, Call, CallOutcome, Frames
from . import prints
from .actors import (
    Answer,
    NodeLine,
    Prepare,
    PreparedCall,
    client_of,
    exit_on_sigterm_unless,
    has_large_values,
    reraise,
)

DEFAULT_CALLS_AT_ONCE = 1000


class AsyncActor:
    def __init__(self, node: NodeLine, prepare: Prepare, outcome_of: Answer, most: int | None) -> None:
        self._node, self._prepare, self._outcome_of = node, prepare, outcome_of
        self._most = most or DEFAULT_CALLS_AT_ONCE
        self._frames = Frames(node.channel)
        self._waiting: deque[ActorMessage] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._callers = prints.OverlappingCallers()
        self._hung_up = asyncio.Event()
        self._loaders = ThreadPoolExecutor(self._most, "arguments")  # The actor's calls may fill the loop's own.
        self._last_loaded: dict[str, asyncio.Event] = {}  # By client, that of its last call that has yet to begin.

    def serve(self, runner: asyncio.Runner, construct: Callable[[], CallOutcome]) -> None:
        """Construct the actor inside the loop, and then run its calls until the node hangs up."""
        with runner:
            self._loop = runner.get_loop()
            try:
                runner.run(self._serve(construct))
            finally:
                self._hung_up.set()  # Closing the loop cancels the calls, and that is no answer to them.

    async def _serve(self, construct: Callable[[], CallOutcome]) -> None:
        self._node.constructed(construct(), self._most)
        exit_on_sigterm_unless(lambda: bool(self._running))
        self._loop.add_reader(self._node.channel, self._read)
        await self._hung_up.wait()

    def _read(self) -> None:
        if not (batches := self._frames.read()):
            self._loop.remove_reader(self._node.channel)
            self._hung_up.set()
        for batch in batches:
            self._waiting += batch
        self._begin_calls()

    def _begin_calls(self) -> None:
        while self._waiting and len(self._running) < self._most and not self._hung_up.is_set():
            task = self._loop.create_task(self._run(*self._waiting.popleft()))
            self._running.add(task)
            task.add_done_callback(self._note_done)

    def _note_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self._begin_calls()

    async def _run(self, caller: str, call: Call) -> None:
        position = self._node.begin()
        self._callers.begin(caller)
        outcome = self._outcome_of(await _finished(self._prepared(caller, call)))
        if open_clients.flushes and not self._hung_up.is_set():
            await asyncio.to_thread(open_clients.flush_all)
        if not self._hung_up.is_set():
            with self._callers.lock:
                self._node.answer(position, outcome)

    async def _prepared(self, caller: str, call: Call) -> PreparedCall:
        """Large values may have to be fetched, so a thread loads them. Only that client's later calls wait for it."""
        is_large, client = has_large_values(call), client_of(caller)
        if not (earlier := self._last_loaded.get(client)) and not is_large:
            return self._prepare(call)
        self._last_loaded[client] = loaded = asyncio.Event()
        try:
            if earlier:
                await earlier.wait()
            if is_large:
                return await self._loop.run_in_executor(self._loaders, self._prepare, call)
            return self._prepare(call)
        finally:
            loaded.set()
            if self._last_loaded.get(client) is loaded:
                del self._last_loaded[client]


async def _finished(preparing: Awaitable[PreparedCall]) -> PreparedCall:
    """Run a call to its end, and return a function that gives its result or raises its error."""
    try:
        result, name = (await preparing)()
        if isinstance(result, CoroutineType):
            result = await result
    except BaseException as error:
        return partial(reraise, error)
    return lambda: (result, name)
