"""`Client`, the executor that runs Python calls on a cluster."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from copy import copy
from typing import Any, Self, TypeVar, Unpack, overload

import orjson

from ..events.errors import Refused
from ..events.log import Kind, Spread
from ..projections.views.records import FINISHED
from ..workers.access.calls import pickles
from ..workers.access.locate import open_cluster
from ..workers.access.views import Views
from .actors import Actor, ActorState
from .calls import CallBatch, CallFuture
from .functions import pickled
from .groups import Group, GroupState
from .options import Options, Resources, submission_fields
from .requests import Plain
from .session import Session
from .submissions import Submission

T = TypeVar("T")


class Client(futures.Executor):
    """Runs calls, actors and groups on the cluster at `url`, or at COHORTQ_URL, or else on the local one.

    Threads can share it. Its work ends when it is shut down or its process ends, unless that work is detached.
    """

    _max_workers = 10_000  # Dask keeps this many calls in flight. Without it, only as many as this machine has cores.

    def __init__(self, url: str | None = None) -> None:
        self._options: dict[str, Any] = {}
        self._fields = submission_fields({})
        self._group: Submission | None = None
        self._is_view = self._is_shut_down = False
        self._session = Session(open_cluster(url, start=True), url)

    def options(self, **options: Unpack[Options]) -> Self:
        """This client, with other options for its work. Shutting that down leaves this one open."""
        view = copy(self)
        view._options, view._is_view = self._options | options, True
        view._group = None
        if isinstance(group := view._options.get("group"), Group):
            ours = group._state.session is self._session
            view._group = group._state if ours else None
            view._fields = submission_fields(view._options | {"group": "its id" if ours else group.id})
        else:
            view._fields = submission_fields(view._options)
        return view

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> CallFuture[T]:
        """Run `fn(*args, **kwargs)`, with all of them as they are now. Cancelling the future ends its task."""
        session, (name, function) = self._open_session(), pickled(fn)
        arguments, context = pickles.dumps_arguments(args, kwargs, name), session.contexts.current()
        pickles.check_size(len(function) + len(arguments), f"{name} and its arguments")
        with session.outbox.lock:
            session.outbox.make_room(len(arguments))
            session.require_open()
            batch: CallBatch | None = session.open_batches.get((self._fields, self._group, context.name))
            if batch and (future := batch.add(function, arguments, self)):
                return future
            batch = CallBatch(session, self._fields, self._group, context)
            batch.name_function(name)
            session.open_batches[batch.alike] = batch
            future = batch.add(function, arguments, self)
            session.submit(batch)
        if batch.detached:
            batch.await_id()
        assert future
        return future

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **how: Any) -> Iterator[T]:
        """As `Executor.map`. Calls are batched for you, so `chunksize` has no effect."""
        once: Any = pickled(fn)
        return super().map(once, *iterables, **how)

    def actor(self, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> Actor:
        """Make `cls(*args, **kwargs)` in a process of its own. It asks for no resources unless the options do."""
        session, (name, body) = self._open_session(), pickled(cls)
        state = ActorState(session, self._fields, self._group)
        state.construction = [(body, pickles.dumps_arguments(args, kwargs, name))]
        state.context = session.contexts.current()
        pickles.check_size(sum(map(len, state.construction[0])), f"{name} and its arguments")
        state.name_function(name)
        self._submit(state)
        return Actor(state, cls if isinstance(cls, type) else None)

    def group(self, bundles: Sequence[Resources], strategy: Spread = "PACK", **options: Unpack[Options]) -> Group:
        """Reserve bundles of resources, all or none. See `Group.ready`."""
        merged = self._options | options | {"resources": None}
        if merged.get("group"):
            raise Refused("A group can't be inside another group.")
        fields = submission_fields(merged, bundles=bundles, strategy=strategy, reserve=True)
        state = GroupState(self._open_session(), fields)
        self._submit(state)
        return Group(state)

    def _submit(self, submission: Submission) -> None:
        """A name may be taken, which the caller must know before it goes on."""
        self._session.submit(submission)
        if "name" in submission.fields:
            submission.await_id()

    def get_actor(self, name: str) -> Actor:
        """A handle to the actor with this name or id, whichever client made it."""
        return Actor(self._session.attach(ActorState, *self._find("actor", name)))

    def get_group(self, name: str) -> Group:
        """A handle to the group with this name or id, whichever client made it."""
        return Group(self._session.attach(GroupState, *self._find("group", name)))

    def _find(self, kind: Kind, name: str) -> tuple[str, str | None]:
        record = Views(self._open_session().link).workload(name)
        if record["kind"] != kind:
            raise Refused(f"{name!r} is no {kind}: its kind is {record['kind']}.")
        if record["state"] in FINISHED:
            raise Refused(f"The {kind} {name!r} has ended.")
        return record["id"], record["submission"].get("program", {}).get("payload")

    def kill(self, actor: Actor) -> None:
        """End an actor, with no restart. Its unanswered calls fail."""
        state = actor._state
        if not state.has_ended:
            self._open_session().remove(self._session.attach(ActorState, state.await_id(), state.key)).result()

    @overload
    def publish(self, events: Mapping[str, Any], /) -> str | None: ...
    @overload
    def publish(self, events: Iterable[Mapping[str, Any]], /) -> list[str | None]: ...

    def publish(self, events: Any, /) -> str | list[str | None] | None:
        """Append an event or several, wait until they are accepted, and return the id of each workload submitted."""
        session, listed = self._open_session(), [events] if isinstance(events, Mapping) else events
        try:
            requests = [Plain(orjson.loads(orjson.dumps({"user": session.signature["user"], **e}))) for e in listed]
        except TypeError as error:
            raise Refused(f"An event must be a dict of what JSON can hold: {error}.") from None
        with session.outbox.lock:
            session.require_open()
            for request in requests:
                session.outbox.post(request)
        ids: list[str | None] = [request.answer.accepted().get("workload") for request in requests]
        return ids[0] if isinstance(events, Mapping) else ids

    def events(self, follow: bool = False, *, after: int = 0) -> Iterator[dict[str, Any]]:
        """The log, from the event after this `seq`. With `follow`, it goes on until the client shuts down."""
        from ..workers.access.history import LiveHistory
        from ..workers.access.history.follower import follow_log

        link = self._open_session().link
        batches: Any = (
            follow_log(link, after, lambda: self._session.accepting) if follow else LiveHistory(link).batches(after)
        )
        for _, events in batches:
            yield from events

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and leave once the calls are done. `cancel_futures` also ends those that are running."""
        self._is_shut_down = True
        with self._session.outbox.lock:
            self._session.accepting &= self._is_view
        calls, actor_calls = [], []
        for submission in self._session.submissions():
            unsettled = list(submission.futures.values())
            if not isinstance(submission, CallBatch):
                actor_calls += unsettled
            elif not submission.detached:
                calls += [call for call in unsettled if call.executor is self or not self._is_view]
        if cancel_futures:
            for call in calls:
                call.cancel()
        elif not self._is_view:
            calls += actor_calls
        if wait:
            self._leave_after(calls)
        else:
            threading.Thread(target=self._leave_after, args=[calls], name="cohortq-shutdown", daemon=True).start()

    def _leave_after(self, calls: list[futures.Future[Any]]) -> None:
        try:
            futures.wait(calls)
        finally:
            if not self._is_view:
                self._session.close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Ctrl-C and `sys.exit` don't wait for calls."""
        self.shutdown(cancel_futures=kind is not None and not issubclass(kind, Exception))

    def _open_session(self) -> Session:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return self._session

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Client belongs to its process. A call that needs one makes its own")

    def __copy__(self) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view
