"""Calls, which travel in batches: one workload, with a task for each call.

Only the cluster knows whether a call that was sent has begun. So `cancel` asks the scheduler to *withdraw* it, which
that does only while no node has the call. A node that has it reports either that it started, or that it gave the call
back with the rest of its lease, and then we ask again.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from itertools import count
from typing import Any, TypeVar

from ..events.log import Event
from ..events.transport.connection import Command
from ..events.workload_specs import DEFAULT_RESTARTS
from ..workers.access.calls.storage import TINY_RESULT_BYTES
from ..workers.access.calls.wire import Call, Fate
from ..workers.access.values.outlines import Held
from ..workers.access.values.references import ValueLost
from .callbacks import ClientFuture
from .contexts import PackedContext
from .inputs import MOST_TASKS_AWAITED, Needs, TaskFuture
from .lineage import Recipe, available, awaited_result
from .outcomes import TaskFailed, raised, set_returned
from .session import Session
from .submissions import Submission, describe_end

T = TypeVar("T")

# Each node that runs a part of a batch fetches all of it.
BATCH_CALLS = 4096
BATCH_BYTES = 256 << 10

CANCEL_TIMEOUT_S = 5.0  # How long to wait to hear whether calls were withdrawn.

_ENDED_CALL = b"", b""

_serials = count()

Alike = tuple[bytes, Submission | None, str, frozenset[int] | None]


class CallFuture(TaskFuture[T]):
    """The future of one call. It is running from when its first attempt is known to have begun."""

    batch: "CallBatch"
    cancel_waits = True  # False where nobody reads the answer of `cancel`, as in `map`.
    _left_pending: threading.Event | None = None  # Made only when something waits for it.

    def __init__(self, batch: "CallBatch", index: int, executor: object) -> None:
        super().__init__(batch.session.callbacks)
        self.batch, self.index, self.executor = batch, index, executor

    @property
    def job(self) -> str:
        """The id of the workload that it is a task of, as `cohortq logs` and `cohortq why` take it."""
        return self.batch.await_id()

    def cancel(self) -> bool:
        """Cancel the call unless it has begun. True means that it never ran and never will.

        If the cluster doesn't answer this returns False, and the call is still cancelled later if it hasn't begun.
        """
        if self.successor and not self.done():
            return self.successor.cancel() and self.cancelled()
        if self._is_pending():
            with self._callbacks_in_this_thread():
                self._withdraw()
        return self.cancelled()

    def _withdraw(self) -> None:
        session = self.batch.session
        if self.batch.cancel_unsent(self.index):
            return
        self.batch.withdraw([self.index])
        # After one timeout, a loop over many futures must not wait that long for each.
        if self.cancel_waits and not session.cancels_unanswered and not self.wait_while_pending(CANCEL_TIMEOUT_S):
            session.cancels_unanswered = True

    def wait_while_pending(self, timeout_s: float) -> bool:
        """Returns whether it is running or done."""
        with self._condition:
            if not self._is_pending():
                return True
            if not (left_pending := self._left_pending):
                left_pending = self._left_pending = threading.Event()
                Future.add_done_callback(self, lambda _: left_pending.set())
        return left_pending.wait(timeout_s)

    def _is_pending(self) -> bool:
        return self._state == "PENDING"

    def note_started(self) -> None:
        with self._condition:
            if self._is_pending():
                self.set_running_or_notify_cancel()
                if self._left_pending:
                    self._left_pending.set()

    def take_outcome_of(self, successor: Any) -> None:
        self.pickled_result, self.recipe = successor.pickled_result, successor.recipe
        if successor.cancelled():
            self.note_cancelled(None)
        elif (error := Future.exception(successor)) is not None:
            self.set_exception(error)
        else:
            self.set_result(Future.result(successor))  # It leaves a large result where it is.

    def note_cancelled(self, reason: str | None) -> None:
        """A future that is running can't become cancelled, so it gets `CancelledError` as its exception."""
        if Future.cancel(self):
            self.set_running_or_notify_cancel()
        else:
            self.set_exception(CancelledError(reason))


def alike(fields: bytes, group: Submission | None, context: PackedContext, needs: Needs | None) -> Alike:
    """What the calls of one batch have in common. Its workload waits for unseen futures as a whole."""
    return fields, group, context.name, frozenset(map(id, needs.unseen)) if needs and needs.unseen else None


class CallBatch(Submission):
    """Calls with the same options and context. It takes more of them until the outbox seals it, to send it."""

    session: Session
    futures: dict[int, CallFuture[Any]]
    is_array = False

    def __init__(self, session: Session, kind: Alike, context: PackedContext) -> None:
        super().__init__(session, *kind[:2])
        self.context = context
        self.serial = next(_serials)
        self.alike = kind
        self._calls: list[Call] = []
        self._functions: dict[bytes, bytes] = {}
        self._size_bytes = 0
        self._failures: dict[int, bytes] = {}  # What a call raised, until we hear that it won't be tried again.
        self._withdrawn: set[int] = set()  # Calls that are to be cancelled if they haven't begun.
        self._is_sealed = False

    def add(self, function: bytes, arguments: bytes, executor: object, needs: Needs | None) -> CallFuture[Any] | None:
        """Add a call and return its future, or None if it must go in a new batch."""
        size_bytes = len(arguments) + (function not in self._functions and len(function))
        index = len(self._calls)
        if needs:
            size_bytes += needs.size_bytes
            if index and not self._may_wait_for(needs):
                return None
        if index >= BATCH_CALLS or (index and self._size_bytes + size_bytes > BATCH_BYTES + len(function)):
            return None
        self._size_bytes += size_bytes
        self._calls.append((self._functions.setdefault(function, function), arguments))
        future: CallFuture[Any] = CallFuture(self, index, executor)
        self.futures[index] = future
        if needs:
            self.wait_for(needs, index)
        return future

    def _may_wait_for(self, needs: Needs) -> bool:
        """A batch waits only for those that were begun before it, so no two wait for each other's id."""
        awaited = len(needs.tasks) + (self.dependencies.count if self.dependencies else 0)
        are_older = all(task.batch.serial <= self.serial for task in needs.tasks)
        return are_older and not needs.is_held and awaited <= MOST_TASKS_AWAITED

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        self._close()
        if self.dependencies:
            if self._is_put_off():
                return None
            for index in self.dependencies.by_index:
                self._inherit_failure(index)
        calls, self._functions = self._calls, {}
        if not (wanted := list(self.futures)):
            self.on_receipt({"error": "The call was cancelled before it was sent."})
            return None
        array = f"0-{len(calls) - 1}" if len(wanted) == len(calls) else ",".join(map(str, wanted))
        self.is_array = len(calls) > 1
        return {**self._event(wanted), **self.store(calls, writes), **({"array": array} if self.is_array else {})}

    def _inherit_failure(self, index: int) -> None:
        """If a future that a call needs has failed or was cancelled, settle the call's own in the same way."""
        if (error := self.failure_of_needs(index)) is not None and (future := self.futures.pop(index, None)):
            if isinstance(error, CancelledError):
                future.note_cancelled(str(error))
            else:
                future.set_exception(error)

    def cancel_unsent(self, index: int) -> bool:
        """Cancel a call with no word to the cluster. Returns False if the batch has been sent."""
        with self.session.outbox.lock:
            if self._is_sealed:
                return False
            if future := self.futures.pop(index, None):
                future.is_dropped = True
        if future:
            future.note_cancelled(None)
        return True

    def withdraw(self, indexes: Iterable[int]) -> None:
        """Have these calls cancelled unless they have begun. It doesn't wait."""
        self._withdrawn.update(indexes := list(indexes))
        self.session.cancel_tasks(self, indexes, only_unstarted=True)

    def kill(self, indexes: list[int]) -> None:
        """Have these calls ended, even if they are running. It doesn't wait."""
        self.session.cancel_tasks(self, indexes, only_unstarted=False)

    def on_result(self, number: int, fate: Fate, body: bytes) -> None:
        if fate != "returned":
            self._failures[number] = body
        elif future := self.futures.pop(number, None):
            compute_again = self._keep_recipe(future) if type(body) is Held else None
            self._let_go(number)
            set_returned(future, body, self.session.values, compute_again)
            if len(body) > TINY_RESULT_BYTES and not future.is_input:  # A later call would take it along.
                self.session.mailbox.unneeded_results.append((self.key, number))

    def on_event(self, event: Event) -> None:
        if self._withdrawn:
            self.session.cancels_unanswered = False
        if event["type"] == "task.started":
            self._note_started(event["indexes"])
        elif event["type"] == "task.requeued" and event["attempted"]:
            self._note_started(event["indexes"])  # A lost node may have begun them without saying so.
            for index in event["indexes"]:
                self._failures.pop(index, None)
        elif event["type"] == "task.requeued" or event["type"] == "lease.returned":
            if waiting_again := self._withdrawn.intersection(event["indexes"]):
                self.withdraw(waiting_again)
        elif event["type"] == "task.ended":
            self._settle(event["indexes"], event["outcome"], event["reason"])
        else:
            super().on_event(event)

    def _note_started(self, indexes: list[int]) -> None:
        for future in filter(None, map(self.futures.get, indexes)):
            future.note_started()

    def on_end(self, outcome: str, reason: str | None) -> None:
        self._settle(list(self.futures), outcome, reason)
        self.end(TaskFailed(f"{self.label('job')} {describe_end(outcome, reason)}"))

    def _settle(self, indexes: list[int], outcome: str, reason: str | None) -> None:
        for index in indexes:
            failure = self._failures.pop(index, None)
            if self.dependencies and outcome == "failed":
                self._resubmit_if_input_was_lost(index, failure)
                if not failure:
                    self._inherit_failure(index)
            self._let_go(index)
            if not (future := self.futures.pop(index, None)):
                continue
            if outcome == "cancelled" and not failure:
                future.note_cancelled(reason)
            else:
                why = "It succeeded, but Redis lost its result." if outcome == "succeeded" else reason
                future.set_exception(raised(failure) if failure else TaskFailed(f"Job {self.id} failed: {why}"))

    def _needs_of(self, index: int) -> Needs | None:
        return self.dependencies.by_index.get(index) if self.dependencies else None

    def _resubmitter(self, future: CallFuture[Any]) -> Callable[..., CallFuture[Any]]:
        """It keeps the call, and nothing else of this batch."""
        assert self.context
        new_batch, name = partial(CallBatch, self.session, self.alike, self.context), self.fields.get("function", "")
        return partial(_submit_again, new_batch, name, self._calls[future.index], future.executor)

    def _keep_recipe(self, future: CallFuture[Any]) -> Callable[[ValueLost], bytes]:
        """Give a large result its recipe, and return the function that computes it again."""
        if not future.recipe:
            inputs: list[Any] = needs.inputs if (needs := self._needs_of(future.index)) else []
            restarts = self.fields.get("restarts", DEFAULT_RESTARTS)
            future.recipe = Recipe(future, self._calls[future.index], inputs, self._resubmitter(future), restarts)
        return partial(_compute_again, future.recipe)

    def _resubmit_if_input_was_lost(self, index: int, failure: bytes | None) -> None:
        """A call whose input was lost never began, nor did those that waited for it. They go on in new tasks."""
        if not (needs := self._needs_of(index)) or not (future := self.futures.get(index)):
            return
        if failure:
            sources = {hold.file.source for hold in needs.holds()}
            if not (sources and isinstance(loss := raised(failure), ValueLost) and loss.source in sources):
                return
            self.session.values.note_lost(loss.source, needs.holds())
        elif any(task.is_resubmitted for task in needs.tasks) and needs.error() is None:
            loss = ValueLost("One of its inputs was lost with its node.", "")
        else:
            return
        try:
            inputs = [available(each, loss) for each in needs.inputs]
            with self.session.outbox.lock:
                successor = self._resubmitter(future)(inputs, future.recipe, needs.after)
                future.successor, future.is_resubmitted = successor, True
        except (ValueLost, RuntimeError):  # An input may not run again, or the client has left.
            if self.futures.pop(index, None):
                future.set_exception(loss)
        else:
            if self.futures.pop(index, None):
                Future.add_done_callback(successor, future.take_outcome_of)

    def _let_go(self, index: int) -> None:
        """Drop what a call that has ended needed, so that the files of its large values can be freed."""
        self._calls[index] = _ENDED_CALL
        if self.dependencies:
            self.dependencies.by_index.pop(index, None)

    def _close(self) -> None:
        with self.session.outbox.lock:
            self._is_sealed = True
            if self.session.open_batches.get(self.alike) is self:
                del self.session.open_batches[self.alike]

    def end(self, error: BaseException) -> None:
        self._close()
        super().end(error)
        self._calls = [_ENDED_CALL] * len(self._calls)
        for index in list(self.futures):
            if future := self.futures.pop(index, None):
                future.set_exception(error)


def _submit_again(
    new_batch: Callable[[], CallBatch],
    name: str,
    call: Call,
    executor: object,
    inputs: list[ClientFuture[Any] | bytes],
    recipe: Recipe | None,
    after: Sequence[ClientFuture[Any]] = (),
) -> CallFuture[Any]:
    """Run a call in a batch of its own. An input may be a pickled result."""
    (batch := new_batch()).name_function(name)
    futures = [_finished(batch.session, each) if isinstance(each, bytes) else each for each in inputs]
    with batch.session.outbox.lock:
        needs = Needs(futures, after, batch.session, in_client=False) if futures or after else None
        future = batch.add(*call, executor, needs)
        assert future
        future.recipe = recipe
        batch.session.submit(batch, is_rerun=True)
    return future


def _finished(session: Session, pickled_result: bytes) -> ClientFuture[Any]:
    future: ClientFuture[Any] = ClientFuture(session.callbacks)
    future.pickled_result = pickled_result
    future.set_result(None)
    return future


def _compute_again(recipe: Recipe, loss: ValueLost) -> bytes:
    try:
        run = recipe.run_again(loss)
    except RuntimeError:  # The client has left.
        raise loss from None
    return awaited_result(run)
