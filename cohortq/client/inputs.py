"""The futures that work waits for: those among its arguments, and those in its option `after`.

The cluster waits for a call of the same client, as that is a task. For anything else, such as a call to an actor, a
workload is *held* in the client, and is sent once that is done. A call to an actor is never held: its node waits.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, TypeVar

from ..events import limits
from ..workers.access.calls.inputs import FROM_CLIENT, Input, with_inputs
from ..workers.access.calls.storage import TINY_RESULT_BYTES
from ..workers.access.calls.wire import Call
from ..workers.access.values.outlines import Held, Hold, holds_of
from ..workers.access.values.references import LARGE_BYTES
from .callbacks import ClientFuture
from .receipts import PendingReceipt
from .values import ClientStore

T = TypeVar("T")

MOST_TASKS_AWAITED = limits.DEPENDENCIES // 2  # By one submission. It leaves room for the jobs in `after`.


class AwaitedBatch(Protocol):
    """A batch of calls, as the work that needs some of them sees it."""

    key: str
    serial: int  # It rises with each batch that is begun.
    id: str | None
    answer: PendingReceipt
    is_array: bool
    is_held: bool
    results_used_by: int

    @property
    def session(self) -> object: ...


class WaitingSession(Protocol):
    """The session of the work that waits."""

    values: ClientStore


class TaskFuture(ClientFuture[T]):
    """The future of a call that is a task of a workload."""

    batch: AwaitedBatch
    index: int
    is_input = False  # Other work may have named its result.
    is_resubmitted = False  # Its task failed as an input was lost, and its successor will settle it.
    is_dropped = False  # It was cancelled before it was sent, so the cluster doesn't know it.


class Needs:
    """The futures that one call, constructor or group waits for, by where it waits. Hold the outbox's lock."""

    def __init__(
        self,
        inputs: list[ClientFuture[Any]],
        after: Sequence[ClientFuture[Any]],
        session: WaitingSession,
        *,
        in_client: bool,
    ) -> None:
        """With `in_client`, it is held for all of them, and takes their results along."""
        self._values = session.values
        self.inputs, self.after = [each.latest() for each in inputs], [each.latest() for each in after]
        self._futures = [*self.inputs, *self.after]
        self.tasks: dict[TaskFuture[Any], None] = {}  # Those that the cluster waits for.
        self.held_for: dict[ClientFuture[Any], None] = {}  # Those that only the client can wait for.
        for future in self._futures:
            if isinstance(future, TaskFuture) and future.batch.session is session and not future.batch.is_held:
                future.is_input = True  # This comes first, as its result may be arriving.
                if not (in_client or future.done()) and len(self.tasks) < MOST_TASKS_AWAITED:
                    self.tasks[future] = None
                    continue
            if not future.done():
                self.held_for[future] = None
        self.size_bytes = sum(len(future.pickled_result or b"") for future in inputs)  # Of what it takes along.

    def error(self) -> BaseException | None:
        return error_among(self._futures)

    def holds(self) -> list[Hold]:
        """Those on the large results among its inputs so far."""
        return holds_of(*(future.pickled_result for future in self.inputs))

    def note_decided(self) -> None:
        """Note that all have their results. The client has to pass on those that aren't under the names it gave."""
        self.tasks, self.held_for = {task: None for task in self.tasks if not task.is_resubmitted}, {}

    def with_inputs(self, arguments: bytes) -> bytes:
        return with_inputs(arguments, self.as_sent()) if self.inputs else arguments

    def as_sent(self) -> list[Input]:
        """Its inputs, as they travel with its arguments."""
        if sum(len(future.pickled_result or b"") for future in self.inputs) > 2 * LARGE_BYTES:
            for future in self.inputs:  # Together they are too large for Redis.
                if len(result := future.pickled_result or b"") > TINY_RESULT_BYTES and type(result) is not Held:
                    future.pickled_result = self._values.set_aside(result)
        return [*map(self._input, self.inputs)]

    def _input(self, future: ClientFuture[Any]) -> Input:
        if isinstance(future, TaskFuture) and future in self.tasks:
            return future.batch.key, future.index
        return FROM_CLIENT if future in self.held_for else future.pickled_result or pickle.dumps(None)


class Dependencies:
    """What the tasks of one submission wait for."""

    def __init__(self, key: str) -> None:
        self.by_index: dict[int, Needs] = {}
        self.sources: dict[AwaitedBatch, None] = {}  # The other batches that they need.
        self.count = 0  # Of those that the cluster is to wait for.
        self._key = key

    def add(self, index: int, needs: Needs) -> None:
        self.by_index[index] = needs
        self.count += len(needs.tasks)
        for task in needs.tasks:
            if task.batch not in self.sources and task.batch.key != self._key:
                self.sources[task.batch] = None
                task.batch.results_used_by += 1

    def unanswered_source(self) -> AwaitedBatch | None:
        return next((source for source in self.sources if not source.answer.has_come), None)

    def with_inputs(self, calls: list[Call]) -> list[Call]:
        for needs in self.by_index.values():
            needs.held_for = {}  # It is being sent, so they are done.
        return [
            (function, self.by_index[index].with_inputs(arguments) if index in self.by_index else arguments)
            for index, (function, arguments) in enumerate(calls)
        ]

    def fields(self, indexes: list[int], jobs: str | list[str] | None) -> dict[str, object]:
        """The fields of the submission that has these tasks, and these jobs in `after`."""
        awaited = [self.by_index[index].tasks if index in self.by_index else {} for index in indexes]
        if all(tasks == awaited[0] for tasks in awaited):
            return {"after": [*([jobs] if isinstance(jobs, str) else jobs or ()), *map(self._name, awaited[0])]}
        named = zip(indexes, awaited, strict=True)
        return {"after_by_index": {str(index): [*map(self._name, tasks)] for index, tasks in named if tasks}}

    def _name(self, task: TaskFuture[Any]) -> str:
        job = "" if task.batch.key == self._key else str(task.batch.id)
        return f"{job}[{task.index}]" if task.batch.is_array else job


class _Releases(threading.local):
    """The held work that this thread is about to let go. A loop works it off, as a long chain would fill the stack."""

    def __init__(self) -> None:
        self.due: deque[Callable[[], None]] = deque()

    def run(self, release: Callable[[], None]) -> None:
        self.due.append(release)
        if len(self.due) == 1:
            while self.due:
                try:
                    self.due[0]()
                finally:
                    self.due.popleft()


_releases = _Releases()


def when_decided(awaited: Sequence[ClientFuture[Any]], release: Callable[[], None]) -> None:
    """Call `release` once all of these futures have their result, or one has failed. It must not block."""
    left, lock = len(awaited), threading.Lock()
    unreleased = [release]  # Futures keep their callbacks, and `release` keeps them: a cycle would keep their files.

    def note_done(future: Any) -> None:
        nonlocal left
        with lock:
            if not left:
                return
            left = left - 1 if error_among([future]) is None else 0
            if left:
                return
        _releases.run(unreleased.pop())

    if not awaited:
        _releases.run(release)
    for future in awaited:
        Future.add_done_callback(future, note_done)  # A user's callback may itself be waiting for the held work.


def error_among(awaited: Iterable[ClientFuture[Any]]) -> BaseException | None:
    """The error of the first of these futures that has failed, which is `CancelledError` if it was cancelled.

    A result that only the client can't unpickle is no failure.
    """
    for future in awaited:
        if future.pickled_result is not None:
            continue
        if future.cancelled() or (isinstance(future, TaskFuture) and future.is_dropped):
            return CancelledError("A call that it needs was cancelled.")
        if future.done() and (error := future.exception()) is not None:
            return error
    return None
