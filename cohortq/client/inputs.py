"""The futures that work waits for: those among its arguments, and those in its option `after`.

The scheduler waits by itself for a call of the same client, as that is a task. Any other future, such as that of a call
to an actor, is *unseen* by it: the workload names those in `after_futures`, and its client says when they are decided.
Only work that must take its inputs along is *held* in the client. A call to an actor is no workload: its node waits.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, TypeVar

from ..events import limits
from ..workers.access.calls.inputs import Input, with_inputs
from ..workers.access.calls.storage import TINY_RESULT_BYTES
from ..workers.access.calls.wire import Call
from ..workers.access.values.outlines import Held, Hold, holds_of
from ..workers.access.values.references import LARGE_BYTES
from .callbacks import ClientFuture
from .receipts import PendingReceipt
from .single_results import MethodFuture, SingleResult, SingleResults, Source
from .values import ClientStore

T = TypeVar("T")

MOST_TASKS_AWAITED = limits.DEPENDENCIES // 2  # By one submission. It leaves room for the jobs in `after`.


class AwaitedBatch(Source, Protocol):
    """A batch of calls, as the work that needs some of them sees it."""

    serial: int  # It rises with each batch that is begun.
    id: str | None
    answer: PendingReceipt
    is_array: bool
    is_held: bool

    @property
    def session(self) -> object: ...


class WaitingSession(Protocol):
    """The session of the work that waits."""

    values: ClientStore
    single_results: SingleResults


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
        self.session = session
        self.inputs, self.after = [each.latest() for each in inputs], [each.latest() for each in after]
        self._futures = [*self.inputs, *self.after]
        self.tasks: dict[TaskFuture[Any], None] = {}  # Those that the scheduler waits for.
        self.unseen: dict[ClientFuture[Any], None] = {}  # The other unfinished ones.
        self.singles: dict[ClientFuture[Any], SingleResult] = {}  # Where the unseen inputs will be.
        for future in self._futures:
            if isinstance(future, TaskFuture) and future.batch.session is session and not future.batch.is_held:
                future.is_input = True  # This comes first, as its result may be arriving.
                if not (in_client or future.done()) and len(self.tasks) < MOST_TASKS_AWAITED:
                    self.tasks[future] = None
                    continue
            if not future.done():
                self.unseen[future] = None
        self.is_held = in_client and bool(self.unseen)
        self.size_bytes = sum(len(future.pickled_result or b"") for future in inputs)  # Of what it takes along.

    def error(self) -> BaseException | None:
        return error_among(self._futures)

    def holds(self) -> list[Hold]:
        """Those on the large results among its inputs so far."""
        return holds_of(*(future.pickled_result for future in self.inputs))

    def note_decided(self) -> None:
        """Note that all have their results. The client has to pass on those that aren't under the names it gave."""
        self.tasks = {task: None for task in self.tasks if not task.is_resubmitted}
        self.singles = {future: single for future, single in self.singles.items() if single.is_kept}

    def unkept(self) -> dict[str, bytes]:
        """By name, the results of its unseen inputs that no node has stored. All must be there."""
        self._shrink_results()
        return {each.key: _result_of(future) for future, each in self.singles.items() if not each.is_kept}

    def with_inputs(self, arguments: bytes) -> bytes:
        return with_inputs(arguments, self.as_sent()) if self.inputs else arguments

    def as_sent(self) -> list[Input]:
        """Its inputs, as they travel with its arguments."""
        self._shrink_results()
        return [*map(self._input, self.inputs)]

    def _shrink_results(self) -> None:
        if sum(len(future.pickled_result or b"") for future in self.inputs) > 2 * LARGE_BYTES:
            for future in self.inputs:  # Together they are too large for Redis.
                if len(result := future.pickled_result or b"") > TINY_RESULT_BYTES and type(result) is not Held:
                    future.pickled_result = self.session.values.set_aside(result)

    def _input(self, future: ClientFuture[Any]) -> Input:
        if isinstance(future, TaskFuture) and future in self.tasks:
            return future.batch.key, future.index
        return (self.singles[future].key, 0) if future in self.singles else _result_of(future)

    def unseen_in_words(self) -> str:
        """For `why`, to follow "It runs after"."""
        first = next(iter(self.unseen))
        if isinstance(first, MethodFuture):
            method = f"{first.method}()" if first.method.isidentifier() else "a method"
            text = f"{method} of the actor {first.actor.fields.get('name') or first.actor.id or 'of another client'}"
        elif isinstance(first, TaskFuture) and first.batch.session is not self.session:
            text = "a call of another client" + (f" (job {_task_name(first)})" if first.batch.id else "")
        else:
            text = "a future of its client"
        more = f", with {len(self.unseen) - 1:,} more" if len(self.unseen) > 1 else ""
        return text[: limits.NAME_LENGTH - len(more)] + more


def _result_of(future: ClientFuture[Any]) -> bytes:
    return future.pickled_result or pickle.dumps(None)


def _task_name(task: TaskFuture[Any], *, is_own: bool = False) -> str:
    job = "" if is_own else str(task.batch.id)
    return f"{job}[{task.index}]" if task.batch.is_array else job


class Dependencies:
    """What the tasks of one submission wait for. They all have the same unseen futures."""

    def __init__(self, key: str) -> None:
        self.by_index: dict[int, Needs] = {}
        self.sources: dict[Source, None] = {}  # The results that they need, but for their own.
        self.count = 0  # Of the tasks that the scheduler is to wait for.
        self._answers: dict[PendingReceipt, None] = {}  # They bring the ids of the work that it names.
        self._key = key

    def add(self, index: int, needs: Needs) -> None:
        self.by_index[index] = needs
        self.count += len(needs.tasks)
        for task in needs.tasks:
            if task.batch not in self.sources and task.batch.key != self._key:
                self.sources[task.batch] = None
                task.batch.results_used_by += 1
                self._answers[task.batch.answer] = None
        if needs.unseen and not needs.is_held:
            self._add_unseen(needs)

    def _add_unseen(self, needs: Needs) -> None:
        for future in needs.inputs:
            if future in needs.unseen:
                needs.singles[future] = needs.session.single_results.use(future, self.sources)
        if isinstance(first := next(iter(needs.unseen)), MethodFuture) and first.actor.session is needs.session:
            self._answers[first.actor.answer] = None

    def awaited_answer(self) -> PendingReceipt | None:
        return next((answer for answer in self._answers if not answer.has_come), None)

    def with_inputs(self, calls: list[Call]) -> list[Call]:
        return [
            (function, self.by_index[index].with_inputs(arguments) if index in self.by_index else arguments)
            for index, (function, arguments) in enumerate(calls)
        ]

    def fields(self, indexes: list[int], jobs: str | list[str] | None) -> dict[str, object]:
        """The fields of the submission that has these tasks, and these jobs in `after`."""
        awaited = [self.by_index[index].tasks if index in self.by_index else {} for index in indexes]
        fields: dict[str, object] = {}
        if all(tasks == awaited[0] for tasks in awaited):
            fields["after"] = [*([jobs] if isinstance(jobs, str) else jobs or ()), *map(self._name, awaited[0])]
        else:
            named = zip(indexes, awaited, strict=True)
            fields["after_by_index"] = {str(index): [*map(self._name, tasks)] for index, tasks in named if tasks}
        if (first := self.by_index.get(indexes[0])) and first.unseen and not first.is_held:
            fields["after_futures"] = first.unseen_in_words()
        return fields

    def _name(self, task: TaskFuture[Any]) -> str:
        return _task_name(task, is_own=task.batch.key == self._key)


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
