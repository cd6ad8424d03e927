"""Running the done-callbacks of a client's futures in a thread of their own.

The thread that settles futures also reads the cluster's answers. A callback that ran there and waited for an answer, as
`cancel` does, would wait for ever.
"""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any, TypeVar

from ..workers.access.calls.inputs import reduce_future
from ..workers.access.calls.pickles import reduce_to
from .large_results import LargeResult
from .lineage import Recipe

T = TypeVar("T")
Callback = Callable[[Future[T]], object]


class CallbackThread:
    """Runs functions in the order in which they are posted."""

    def __init__(self) -> None:
        self._posted: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="cohortq-callbacks", daemon=True)
        self._thread.start()

    def post(self, function: Callable[[], object]) -> None:
        self._posted.put(function)

    def drain(self) -> None:
        """Wait until all that was posted so far has run, unless the caller is itself one of those functions."""
        if threading.current_thread() is not self._thread:
            self.post((reached := threading.Event()).set)
            while self._thread.is_alive() and not reached.wait(0.1):
                pass

    def close(self) -> None:
        """The thread ends once it has run what was posted."""
        self._posted.put(None)

    def _serve(self) -> None:
        while function := self._posted.get():
            with suppress(SystemExit):  # It would end this thread, and with it all later callbacks.
                function()
            del function  # It refers to a future, whose result may be large.


class _LoopCallback:
    """A done-callback that runs in the event loop in which it was made."""

    def __init__(self, callback: Callback[Any]) -> None:
        import asyncio

        self.callback, self._loop = callback, asyncio.get_running_loop()

    def __call__(self, future: Future[Any]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.callback, future)


async def _until_done(future: Future[Any]) -> None:
    import asyncio

    if not future.done():
        done = asyncio.Event()
        Future.add_done_callback(future, _LoopCallback(lambda _: done.set()))  # Not behind the user's callbacks.
        await done.wait()


class ClientFuture(Future[T]):
    """A future whose callbacks run in its client's `CallbackThread`. As an argument, it stands for its result."""

    pickled_result: bytes | None = None  # What its call returned, as later calls get it.
    _callbacks: list[Callback[T]] | None = None
    _done_callbacks: list[Callback[T]]  # Those of `Future`, which run in the thread that settles it.
    _threads_claiming_callbacks = 0
    recipe: Recipe | None = None  # How to compute its result again, if that is large.
    successor: "ClientFuture[T] | None" = None  # The future of the same call's next run, after a value was lost.
    cell: Context | None = None  # Where a notebook shows what its call prints, if not where its job's output is.

    def __init__(self, callback_thread: CallbackThread) -> None:
        super().__init__()
        self._callback_thread = callback_thread

    def latest(self) -> "ClientFuture[T]":
        """The future of its call's latest run."""
        return self.successor.latest() if self.successor else self

    def __await__(self) -> Generator[Any, None, T]:
        """Wait in a coroutine. If that is cancelled, as by a timeout, the call goes on, and can be awaited again."""
        yield from _until_done(self).__await__()
        if type(self._result) is LargeResult:  # `result` would hold up the event loop while it fetched that.
            yield from _until_done(self._result.fetch()).__await__()
        return self.result()

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self._result) is LargeResult and self._result.has_outlived_client:
            return reduce_to(self.result())
        return reduce_future(self)

    def result(self, timeout: float | None = None) -> T:
        """As for any future. A large result is fetched only now, within the same timeout."""
        began_at = time.monotonic() if timeout else 0
        result = super().result(timeout)
        if type(self._result) is not LargeResult:
            return result
        loaded: Future[T] = self._result.load(timeout and timeout - (time.monotonic() - began_at))
        return loaded.result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """What `result` would raise. `wait` asks with many futures locked, and isn't kept waiting for a fetch."""
        error = super().exception(timeout)
        if type(self._result) is LargeResult and not self._condition._is_owned():  # type: ignore[attr-defined]
            return self._result.load(timeout).exception()
        return error

    def add_done_callback(self, fn: Callback[T]) -> None:
        if getattr(fn, "__module__", None) == "asyncio.tasks":  # `asyncio.wait` counts on being called in its loop.
            super().add_done_callback(_LoopCallback(fn))
            return
        with self._condition:
            if not self.done():
                if self._callbacks is None:
                    self._callbacks = []
                    super().add_done_callback(_post_callbacks)
                self._callbacks.append(fn)
                return
        super().add_done_callback(fn)

    def remove_done_callback(self, fn: Callback[T]) -> None:
        """Take back a callback of `asyncio.wait`, which does that when it returns."""
        with self._condition:
            self._done_callbacks = [
                each for each in self._done_callbacks if not (type(each) is _LoopCallback and each.callback is fn)
            ]

    @contextmanager
    def _callbacks_in_this_thread(self) -> Iterator[None]:
        """If the future is settled inside the block, its callbacks have run when the block is left."""
        with self._condition:
            self._threads_claiming_callbacks += 1
        try:
            yield
        finally:
            with self._condition:
                self._threads_claiming_callbacks -= 1
                callbacks = self._take_callbacks()
            self._run(callbacks)

    def _take_callbacks(self) -> list[Callback[T]] | None:
        with self._condition:
            if self._threads_claiming_callbacks or not self.done():
                return None
            callbacks, self._callbacks = self._callbacks, None
            return callbacks

    def _run(self, callbacks: list[Callback[T]] | None) -> None:
        for callback in callbacks or ():
            try:
                callback(self)
            except Exception:
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", self)


def _post_callbacks(future: Any) -> None:
    if callbacks := future._take_callbacks():
        future._callback_thread.post(lambda: future._run(callbacks))
