"""Turning what nodes send into the results and exceptions of futures."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..events.errors import CohortqError
from ..workers.access.calls import pickles
from ..workers.access.calls.from_users import read_failure
from ..workers.access.values.outlines import Held
from ..workers.access.values.references import ValueLost
from .callbacks import ClientFuture
from .large_results import LargeResult
from .values import ClientStore


class TaskFailed(CohortqError, RuntimeError):
    """Work ended with no exception of its own that can be raised here: it was lost, timed out or couldn't start."""


class ActorDied(TaskFailed):
    """The actor is gone, or its process ended during the call."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised on a node."""


def set_returned(
    future: ClientFuture[Any],
    pickled: bytes,
    store: ClientStore,
    compute_again: Callable[[ValueLost], bytes] | None = None,
) -> None:
    """Settle a future with what its call returned, or with the error of unpickling that."""
    future.pickled_result = pickled
    if type(pickled) is Held:
        future.set_result(LargeResult(store, pickled, compute_again))
        return
    try:
        result = pickles.loads(pickled, "The result", "by the client")
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def raised(packed: bytes) -> BaseException:
    """The exception in an encoded `Failure`, or a `TaskFailed` that describes it if it can't be unpickled."""
    if type(packed) is Held:
        try:
            packed = pickles.loads(packed, "The exception", "by the client")
        except CohortqError as cause:
            return TaskFailed(f"The call raised an exception that can't be fetched. {cause}")
    summary, traceback, pickled = read_failure(packed)
    error: BaseException = TaskFailed(summary)
    with suppress(BaseException):
        if pickled and isinstance(original := pickle.loads(pickled), BaseException):
            error = original
    return caused(error, RemoteTraceback(traceback))


def caused(error: BaseException, cause: BaseException | None) -> BaseException:
    BaseException.__setattr__(error, "__cause__", cause)  # Plain assignment fails for a frozen dataclass.
    return error
