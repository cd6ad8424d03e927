"""Handles to actors."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import copy
from functools import partial
from itertools import count
from typing import Any

from ..events.errors import suggestion
from ..events.log import Event
from ..events.transport.connection import Command
from ..workers.access.calls import pickles
from ..workers.access.calls.from_users import encode_for_node
from ..workers.access.calls.inputs import KEEP_RESULT, dumps_with_futures, last_word
from ..workers.access.calls.wire import FROM_NOTEBOOK, Call, Fate
from ..workers.access.values.outlines import Held, Hold
from .inputs import Dependencies, Needs
from .outbox import ActorCall, again_later
from .outcomes import ActorDied, caused, raised, set_returned
from .prints import current_cell
from .session import Session
from .single_results import MethodFuture, Source
from .submissions import Submission, describe_end

_SMALL_CALL_BYTES = 1024  # A smaller call takes less of Redis's memory than its future takes of the client's.
_numbers = count(1)  # For calls to any actor. The number 0 stands for a constructor.


class ActorState(Submission):
    """What a client knows of an actor, and the futures of its unanswered calls to it."""

    session: Session
    construction: list[Call]
    holds: Sequence[Hold] = ()  # On the files of its construction, which a restart needs again.
    _failure: bytes | None = None  # What its constructor last raised.
    _error: BaseException

    def __init__(self, session: Session, fields: bytes = b"{}", group: Submission | None = None) -> None:
        super().__init__(session, fields, group)
        self._waiting: dict[int, Dependencies] = {}  # Of the calls with futures that the node hasn't answered.

    def sources(self) -> list[Source]:
        return super().sources() + [source for each in list(self._waiting.values()) for source in each.sources]

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        if (event := super().seal(writes)) is None:
            return None
        construction, self.construction = self.construction, []
        return {**event, **self.store(construction, writes), "actor": True}

    def call(self, method: str, pickled_name: bytes, /, *args: Any, **kwargs: Any) -> Future[Any]:
        arguments, inputs = dumps_with_futures(args, kwargs, method, self.session.values)
        future: MethodFuture[Any] = MethodFuture(self.session.callbacks)
        future._state = "RUNNING"  # An actor's calls can't be taken back.
        number, outbox = next(_numbers), self.session.outbox
        if (cell := current_cell()) is not None:
            future.cell, number = cell, number + FROM_NOTEBOOK
        future.actor, future.method, future.number = self, method, number
        call = encode_for_node((self.session.id, number, (pickled_name, arguments)))
        with outbox.lock:
            outbox.make_room(len(call))
            self.session.require_open()
            self.futures[number] = future
            if awaited := self.session.awaited_actors:
                awaited.watch(self)
            if type(arguments) is Held:
                self.session.values.keep_for(future, self.key, arguments.holds)
            if not self.has_ended:
                if not inputs:
                    self._send(future, number, call)
                    return future
                needs = Needs(inputs, (), self.session, in_client=False)
                if (error := needs.error()) is None:
                    self._send_with_inputs(future, number, (pickled_name, arguments), needs)
                    return future
            else:
                error = self._last_error()
        self._fail(number, error)
        return future

    def _send(self, future: Future[Any], number: int, call: bytes) -> None:
        outbox = self.session.outbox
        if len(call) > _SMALL_CALL_BYTES:
            outbox.note_stored(future, len(call))
            Future.add_done_callback(future, outbox.note_freed)
        outbox.call_actor(self.key, call, ActorCall(lambda: number in self.futures, partial(self._fail, number)))

    def _send_with_inputs(self, future: Future[Any], number: int, call: Call, needs: Needs) -> None:
        """Send a call at once. The actor's node waits for the inputs that aren't there yet."""

        def end_wait() -> None:
            if (error := needs.error()) is not None and self.futures.pop(number, None):
                future.set_exception(error)
            with self.session.outbox.lock:
                needs.note_decided()
                self._send_last_word(number, last_word(needs.as_sent() if error is None else []))
                keep_files()

        def keep_files() -> None:
            if holds := needs.holds():
                self.session.values.keep_for(future, self.key, holds)

        if awaited := [*needs.tasks, *needs.unseen]:
            self._waiting[number] = dependencies = Dependencies(self.key)
            dependencies.add(0, needs)
        self._send(future, number, encode_for_node((self.session.id, number, (call[0], needs.with_inputs(call[1])))))
        keep_files()
        if awaited:
            self.session.hold(awaited, end_wait)

    def ask_to_keep(self, number: int) -> None:
        """Ask the node to store a call's result as an input. If that is lost, the result just isn't `kept`."""
        entry = encode_for_node((self.session.id, number, KEEP_RESULT))
        self.session.outbox.call_actor(self.key, entry, ActorCall(lambda: False, lambda _: None))

    def _send_last_word(self, number: int, word: Call) -> None:
        """If Redis refuses or loses it, it is sent again, as this client's later calls wait behind that one."""

        def send_again(_: Exception) -> None:
            again_later(partial(self._send_last_word, number, word))

        with self.session.outbox.lock:
            if number in self._waiting:
                entry = encode_for_node((self.session.id, number, word))
                self.session.outbox.call_actor(self.key, entry, ActorCall(lambda: number in self._waiting, send_again))

    def _stop_waiting(self, number: int) -> None:
        with self.session.outbox.lock:
            if dependencies := self._waiting.pop(number, None):
                self.session.release_results(dependencies.sources)

    def on_result(self, number: int, fate: Fate, body: bytes) -> None:
        if self._waiting:
            self._stop_waiting(number)
        if number == 0:
            self._failure = body
        elif fate == "raised" or fate == "lost":
            self._fail(number, raised(body) if fate == "raised" else ActorDied(body.decode()))
        elif future := self.futures.pop(number, None):
            if fate == "kept":
                self.session.single_results.note_kept(future)
            set_returned(future, body, self.session.values)

    def on_event(self, event: Event) -> None:
        if event["type"] == "task.requeued":
            self._failure = None
        super().on_event(event)

    def on_end(self, outcome: str, reason: str | None) -> None:
        cause = raised(self._failure) if self._failure else self.failure_of_needs()
        self.end(
            caused(ActorDied(f"{self.label('actor')} {describe_end(outcome, reason)} {cause or ''}".strip()), cause)
        )

    def end(self, error: BaseException) -> None:
        self._error, self.holds = error, ()
        super().end(error)
        if self.session.has_left and (self.detached or not self.is_ours):
            self._waiting = {}  # The actor goes on, and may still need the results.
        for number in [*self.futures, *self._waiting]:
            self._fail(number, self._last_error())

    def _fail(self, number: int, error: BaseException) -> None:
        self._stop_waiting(number)
        if future := self.futures.pop(number, None):
            future.set_exception(error)

    def _last_error(self) -> BaseException:
        """A copy of the error that ended the actor. One shared exception's traceback would grow with each raise."""
        return caused(copy(self._error), self._error.__cause__)


class Actor:
    """A handle to an actor. Calling a method returns a future. It can be pickled, for other clients and for calls.

    It has no public attributes, as they would hide the actor's methods. To end the actor, use `Client.kill`.
    """

    def __init__(self, state: ActorState, kind: type | None = None) -> None:
        self._state, self._kind = state, kind

    def __getattr__(self, name: str) -> Callable[..., Future[Any]]:
        if name.startswith("_"):
            raise AttributeError(f"An actor's handle offers only public methods, and not {name!r}.")
        if self._kind and not hasattr(self._kind, name) and not hasattr(self._kind, "__getattr__"):
            raise AttributeError(f"{self._kind.__name__} has no method {name!r}.{suggestion(name, dir(self._kind))}")
        method = self.__dict__[name] = partial(self._state.call, name, pickles.dumps(name, "A method's name"))
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        session = self._state.session
        return _unpickled, (session.address, self._state.await_id(), self._state.key, session.link.keys.owner)

    def __repr__(self) -> str:
        return f"<cohortq.Actor {self._state.fields.get('name') or self._state.id or '(being submitted)'}>"


def _unpickled(address: tuple[str, str], workload_id: str, payload: str, owner: str | None = None) -> Actor:
    """Stored pickles refer to this function by its name."""
    return Actor(Session.reaching(address).for_actors_of(owner).attach(ActorState, workload_id, payload))
