"""Calls, which travel in batches: one workload, with a task for each."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from ..events.log import Event
from ..events.transport.connection import Command
from ..workers.access.calls.wire import Call, Fate
from .contexts import PackedContext
from .outcomes import TaskFailed, raised, set_returned
from .submissions import Submission, told

if TYPE_CHECKING:
    from .session import Session

T = TypeVar("T")

# Each node that runs a part of a batch fetches all of it.
BATCH_CALLS = 4096
BATCH_BYTES = 256 << 10


class CallFuture(Future[T]):
    """It stays pending until it is done, even while its task runs, so that it can always be cancelled."""

    def __init__(self, batch: "CallBatch", index: int, executor: object) -> None:
        super().__init__()
        self._batch, self.index, self.executor = batch, index, executor

    @property
    def job(self) -> str:
        """The id of the workload that it is a task of, as `cohortq logs` and `cohortq why` take it."""
        return self._batch.await_id()

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        if self._batch.futures.pop(self.index, None):
            self.set_running_or_notify_cancel()
            self._batch.session.cancel(self._batch, self.index)
        return True


class CallBatch(Submission):
    def __init__(self, session: "Session", fields: bytes, group: Submission | None, context: PackedContext) -> None:
        super().__init__(session, fields, group)
        self.context = context
        self.alike = fields, group, context.name  # What all of its calls have in common.
        self._calls: list[Call] = []
        self._functions: dict[bytes, bytes] = {}
        self._size_bytes = 0
        self._failures: dict[int, bytes] = {}  # What a call raised, until we hear that it won't be tried again.

    def add(self, function: bytes, arguments: bytes, executor: object) -> CallFuture[Any] | None:
        """Returns None if it is full."""
        size_bytes = len(arguments) + (function not in self._functions and len(function))
        index = len(self._calls)
        if index >= BATCH_CALLS or (index and self._size_bytes + size_bytes > BATCH_BYTES + len(function)):
            return None
        self._size_bytes += size_bytes
        self._calls.append((self._functions.setdefault(function, function), arguments))
        future: CallFuture[Any] = CallFuture(self, index, executor)
        self.futures[index] = future
        return future

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        self._close()
        calls, self._calls, self._functions = self._calls, [], {}
        if not (wanted := list(self.futures)):
            self.on_receipt({"error": "The call was cancelled before it was sent."})
            return None
        array = f"0-{len(calls) - 1}" if len(wanted) == len(calls) else ",".join(map(str, wanted))
        tasks = {"array": array} if len(calls) > 1 else {}
        return {**(super().seal(writes) or {}), **self.store(calls, writes), **tasks}

    def on_result(self, number: int, fate: Fate, body: bytes) -> None:
        if fate != "returned":
            self._failures[number] = body
        elif future := self._take(number):
            set_returned(future, body)

    def on_event(self, event: Event) -> None:
        if event["type"] == "task.requeued":
            for index in event["indexes"]:
                self._failures.pop(index, None)
        elif event["type"] == "task.ended":
            self._settle(event["indexes"], event["outcome"], event["reason"])
        else:
            super().on_event(event)

    def on_end(self, outcome: str, reason: str | None) -> None:
        self._settle(list(self.futures), outcome, reason)
        self.end(TaskFailed(f"{self.label('job')} {told(outcome, reason)}"))

    def _settle(self, indexes: list[int], outcome: str, reason: str | None) -> None:
        for index in indexes:
            failure = self._failures.pop(index, None)
            if outcome == "cancelled" and not failure:
                if future := self.futures.pop(index, None):
                    future.cancel()
                    future.set_running_or_notify_cancel()
            elif future := self._take(index):
                why = "It succeeded, but Redis lost its result." if outcome == "succeeded" else reason
                future.set_exception(raised(failure) if failure else TaskFailed(f"Job {self.id} failed: {why}"))

    def _close(self) -> None:
        with self.session.outbox.lock:
            if self.session.open_batches.get(self.alike) is self:
                del self.session.open_batches[self.alike]

    def end(self, error: BaseException) -> None:
        self._close()
        super().end(error)
        for index in list(self.futures):
            if future := self._take(index):
                future.set_exception(error)

    def _take(self, index: int) -> CallFuture[Any] | None:
        """The future, unless it was settled or cancelled. It can't be cancelled any more."""
        future: CallFuture[Any] | None = self.futures.pop(index, None)
        return future if future and future.set_running_or_notify_cancel() else None
