"""The names in Redis of results that work needs, and that are no tasks' of the same client.

An actor's node is asked to store such a result. If it has answered before it hears of that, or the future is another
client's, this client stores it.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from threading import Condition
from typing import Any, Protocol, TypeVar

from ..workers.access.calls.inputs import single_name
from .callbacks import ClientFuture
from .receipts import PendingReceipt

T = TypeVar("T")


class Source(Protocol):
    """Results that stay in Redis for as long as they have users."""

    key: str
    results_used_by: int


class AwaitedActor(Protocol):
    """An actor, as the work that needs one of its calls sees it."""

    key: str
    id: str | None
    answer: PendingReceipt
    fields: dict[str, Any]

    @property
    def session(self) -> object: ...

    def ask_to_keep(self, number: int) -> None: ...


class MethodFuture(ClientFuture[T]):
    """The future of a call to an actor."""

    actor: AwaitedActor
    method: str
    number: int


@dataclass(eq=False, slots=True)
class SingleResult:
    key: str
    results_used_by: int = 1  # Its future counts until it is done, as more work may name it until then.
    is_kept: bool = False  # The actor's node has stored it.


class NamingSession(Protocol):
    id: str

    def release_results(self, used: Iterable[Source]) -> None: ...


class SingleResults:
    """Those of one session's work, by unfinished future."""

    def __init__(self, session: NamingSession, lock: Condition) -> None:
        self._session, self._lock = session, lock
        self._by_future: dict[Future[Any], SingleResult] = {}
        self._numbers = count()

    def use(self, future: Future[Any], sources: dict[Source, None]) -> SingleResult:
        """Add a future's result to some work's sources. Hold the lock, since before the future was seen unfinished."""
        single = (known := self._by_future.get(future)) or SingleResult(self._name(future))
        if single not in sources:
            sources[single] = None
            single.results_used_by += 1
        if not known:
            self._by_future[future] = single
            Future.add_done_callback(future, self._note_done)
        return single

    def note_kept(self, future: Future[Any]) -> None:
        with self._lock:
            self._by_future[future].is_kept = True

    def _name(self, future: Future[Any]) -> str:
        if isinstance(future, MethodFuture) and future.actor.session is self._session:
            future.actor.ask_to_keep(future.number)
            return single_name(future.actor.key, self._session.id, future.number)
        return single_name("", self._session.id, next(self._numbers))

    def _note_done(self, future: Future[Any]) -> None:
        with self._lock:
            self._session.release_results([self._by_future.pop(future)])
