"""Handles to placement groups."""

from concurrent.futures import Future
from copy import copy
from typing import Any, Self

import redis

from ..events.errors import CohortqError
from ..events.log import Event
from ..workers.access.views import Views
from .outcomes import TaskFailed
from .session import Session
from .submissions import Submission, WorkloadStatus, describe_end


class GroupState(Submission):
    """What a client knows of a group: whether all of its bundles are placed."""

    session: Session
    has_keys = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._is_whole = False
        self.error: BaseException | None = None
        self._committed: set[int] = set()

    def on_event(self, event: Event) -> None:
        if event["type"] == "bundle.committed":
            self._committed.update(event["bundles"])
        elif event["type"] == "bundle.returned":
            self._committed.difference_update(event["bundles"])
        self._note(whole=len(self._committed) == len(self.fields["bundles"]))
        super().on_event(event)

    def on_status(self, status: WorkloadStatus) -> None:
        self._note(whole=status.is_whole)
        super().on_status(status)

    def _note(self, *, whole: bool) -> None:
        was_whole, self._is_whole = self._is_whole, whole
        if whole and not was_whole:
            self._wake_waiters()

    def fail(self, error: BaseException) -> None:
        """Note that it will never be ready again."""
        is_news, self.error = self.error is None, error
        if is_news:
            self._wake_waiters()

    def wait(self, timeout_s: float | None) -> bool:
        """Wait until all bundles are placed or it has an error, and say whether that happened in time."""
        with self.session.group_decided:
            return self.session.group_decided.wait_for(self._is_decided, timeout_s)

    def _is_decided(self) -> bool:
        return self._is_whole or self.error is not None

    def _wake_waiters(self) -> None:
        with self.session.group_decided:
            self.session.group_decided.notify_all()

    def on_end(self, outcome: str, reason: str | None) -> None:
        how = "was removed." if outcome == "cancelled" else describe_end(outcome, reason)
        self.end(TaskFailed(f"{self.label('group')} {how}"))

    def end(self, error: BaseException) -> None:
        self.fail(error)
        super().end(error)


class Group:
    """Bundles of resources, held for the work that names it in `options(group=…)`. `with` removes it afterwards."""

    def __init__(self, state: GroupState) -> None:
        self._state = state

    @property
    def id(self) -> str:
        return self._state.await_id()

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until every bundle is placed, or raise TimeoutError with the reason why one isn't."""
        if not self._state.wait(timeout):
            raise TimeoutError(f"{self._state.label('group')} isn't ready after {timeout:g} s. {self._why()}")
        if self._state.error:
            raise copy(self._state.error)
        return True

    def _why(self) -> str:
        self._state.answer.wait(1)
        if not self._state.id:
            return "No scheduler has accepted it. See `cohortq status`."
        try:
            waits = Views(self._state.session.link).workload(self._state.id).get("waits")
        except (CohortqError, redis.RedisError) as error:
            return f"The reason can't be read: {error}"
        return waits["text"] if waits else f"Its bundles are being placed. See `cohortq why {self._state.id}`."

    def remove(self) -> Future[None]:
        """Give its bundles back, and fail the work in them. It returns at once, with a future for when that is done."""
        if not self._state.error:
            self._state.fail(TaskFailed(f"{self._state.label('group')} was removed."))
        return self._state.session.remove(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._state.session.address, self.id)

    def __repr__(self) -> str:
        return f"<cohortq.Group {self._state.fields.get('name') or self._state.id or '(being submitted)'}>"


def _unpickled(address: tuple[str, str], workload_id: str) -> Group:
    """Stored pickles refer to this function by its name."""
    return Group(Session.reaching(address).attach(GroupState, workload_id))
