"""`Client`, the executor that runs Python calls on a cluster."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

import orjson

from ..events.errors import Refused
from ..events.log import WorkloadSubmitted
from ..events.workload_specs import Kind, Spread
from ..projections.views.records import FINISHED
from ..workers.access.calls import pickles
from ..workers.access.calls.inputs import dumps_with_futures
from ..workers.access.locate import open_cluster
from ..workers.access.values.outlines import Held, Hold, holds_of
from ..workers.access.views import Views
from .actors import Actor, ActorState
from .callbacks import ClientFuture
from .calls import CANCEL_TIMEOUT_S, CallBatch, CallFuture, alike
from .caps import CallCap
from .functions import Pickled, pickled
from .groups import Group, GroupState
from .inputs import Needs
from .options import Options, Resources, futures_in_after, submission_fields
from .requests import PlainRequest
from .session import Session
from .submissions import Submission

T = TypeVar("T")

_INLINE_PUT_BYTES = 1024  # A smaller value costs less to send with each call than a file does.


class _MapExecutor(futures.Executor):
    """Gives the standard `map` a function that is pickled only once, and futures that it can cancel without waiting."""

    def __init__(self, submit_call: Callable[[Sequence[object], Mapping[str, object]], CallFuture[Any]]) -> None:
        self._submit_call = submit_call

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> CallFuture[T]:
        future = self._submit_call(args, kwargs)
        future.cancel_waits = False
        return future


class Client(futures.Executor):
    """Runs calls, actors and groups on the cluster at `url`, or at COHORTQ_URL, or else on this machine's.

    Threads can share it. Shutting down, and the end of the script, wait for its calls. Its actors and groups then end,
    unless they are detached.

    At most `max_workers` calls run at once. As for the standard executors, that may be the first argument.
    With `show_prints`, what calls and actors print is shown here.
    """

    def __init__(
        self, url: str | int | None = None, *, max_workers: int | None = None, show_prints: bool = True
    ) -> None:
        if not isinstance(url, str | None):
            if max_workers is not None:
                raise TypeError(f"Client got max_workers twice: {url!r} and {max_workers!r}.")
            url, max_workers = None, url
        self._cap = None if max_workers is None else CallCap(max_workers)
        self._options: dict[str, Any] = {}
        self._fields = submission_fields({})
        self._group: Submission | None = None
        self._after: list[ClientFuture[Any]] = []
        self._is_view = self._is_shut_down = False
        self._session = Session(open_cluster(url, start=True))
        if not show_prints:
            self._session.hide_prints()

    @property
    def _max_workers(self) -> int:
        """Dask keeps this many calls in flight. Without it, only as many as this machine has cores."""
        return self._cap.most if self._cap else 10_000

    def options(self, **options: Unpack[Options]) -> Self:
        """This client, with other options for its work. Shutting that down leaves this one open."""
        view = copy(self)
        view._options, view._is_view = self._options | options, True
        view._group, view._after = None, futures_in_after(view._options)
        if "max_workers" in options:
            view._cap = None if options["max_workers"] is None else CallCap(options["max_workers"])
        if isinstance(group := view._options.get("group"), Group):
            ours = group._state.session is self._session
            view._group = group._state if ours else None
            view._fields = submission_fields(view._options | {"group": "its id" if ours else group.id})
        else:
            view._fields = submission_fields(view._options)
        return view

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> CallFuture[T]:
        """Run `fn(*args, **kwargs)`, with all of them as they are now. A future among them stands for its result."""
        return self._submit_call(pickled(fn, self._session.values), args, kwargs)

    def _submit_call(self, fn: Pickled, args: Sequence[object], kwargs: Mapping[str, object]) -> CallFuture[Any]:
        session, (name, function) = self._open_session(), fn
        (arguments, inputs), context = (
            dumps_with_futures(args, kwargs, name, session.values),
            session.contexts.current(),
        )
        with session.outbox.lock:
            session.outbox.make_room(len(arguments))
            session.require_open()
            needs = self._needs(inputs, self._after, self._options, self._cap) if inputs or self._after else None
            fields = self._fields
            if needs or type(function) is Held or type(arguments) is Held:
                fields = self._near([*holds_of(function, arguments), *(needs.holds() if needs else ())])
            kind, cap = alike(fields, self._group, context, needs), self._cap
            if cap and self._options.get("detached"):  # It can't wait in a client that may leave.
                cap = None
            batch: CallBatch | None = None if cap else session.open_batches.get(kind)
            if batch and (future := batch.add(function, arguments, self, needs)):
                return future
            batch = CallBatch(session, kind, context)
            batch.name_function(name)
            future = batch.add(function, arguments, self, needs)
            assert future
            if cap:
                session.submit(batch, partial(cap.add, future))
            else:
                if not batch.is_held:
                    session.open_batches[kind] = batch
                session.submit(batch)
        if batch.detached:
            batch.await_id()  # It has its inputs by then.
            session.detach(batch, holds_of(function, arguments, *(each.pickled_result for each in inputs)))
        return future

    def _near(self, holds: list[Hold]) -> bytes:
        """A call's fields, with a preference for the node that has its large values, unless it is told where to run."""
        node = self._session.values.node_with_most_of(holds) if holds else None
        if not node or self._options.get("node") or self._options.get("group"):
            return self._fields
        affinity = {"node": node, "spill_on_busy": True, "spill_on_failure": True}
        return orjson.dumps(orjson.loads(self._fields) | {"affinity": affinity})

    def _needs(
        self,
        inputs: list[ClientFuture[Any]],
        after: list[ClientFuture[Any]],
        options: Mapping[str, Any],
        cap: CallCap | None,
    ) -> Needs:
        """Detached work must not need what its client keeps, so it takes its inputs along.

        So does a call under a cap, as one that waited for them in the cluster would take up a place meanwhile.
        """
        return Needs(inputs, after, self._session, in_client=bool(options.get("detached") or cap))

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **how: Any) -> Iterator[T]:
        """As `Executor.map`. Calls are batched for you, so `chunksize` has no effect."""
        return _MapExecutor(partial(self._submit_call, pickled(fn, self._session.values))).map(fn, *iterables, **how)

    def put(self, value: object) -> pickles.Value:
        """Store an object as it is now, and return a handle. Any call that is passed the handle gets the object."""
        what = f"The value, a {type(value).__name__},"
        return pickles.Value(pickles.dumps(value, what, self._open_session().values, inline_bytes=_INLINE_PUT_BYTES))

    def actor(self, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> Actor:
        """Make `cls(*args, **kwargs)` in a process of its own. It asks for no resources unless the options do."""
        session, (name, body) = self._open_session(), pickled(cls, self._session.values)
        state = ActorState(session, self._fields, self._group)
        arguments, inputs = dumps_with_futures(args, kwargs, name, session.values)
        state.construction = [(body, arguments)]
        state.context = session.contexts.current()
        state.holds = holds_of(*state.construction[0])
        state.name_function(name)
        self._submit(state, inputs, self._options)
        if state.detached:
            session.detach(state, [*state.holds, *holds_of(*(each.pickled_result for each in inputs))])
        return Actor(state, cls if isinstance(cls, type) else None)

    def group(self, bundles: Sequence[Resources], strategy: Spread = "PACK", **options: Unpack[Options]) -> Group:
        """Reserve bundles of resources, all or none. See `Group.ready`."""
        merged = self._options | options | {"resources": None}
        if merged.get("group"):
            raise Refused("A group can't be inside another group.")
        fields = submission_fields(merged, bundles=bundles, strategy=strategy, reserve=True)
        state = GroupState(self._open_session(), fields)
        self._submit(state, [], merged)
        return Group(state)

    def _submit(self, submission: Submission, inputs: list[ClientFuture[Any]], options: Mapping[str, Any]) -> None:
        """Send an actor or a group. If it has a name, wait to hear that the name wasn't taken."""
        with self._session.outbox.lock:
            if (after := futures_in_after(options)) or inputs:
                submission.wait_for(self._needs(inputs, after, options, cap=None))
            self._session.submit(submission)
        if "name" in submission.fields:
            submission.await_id()

    def get_actor(self, name: str) -> Actor:
        """A handle to the actor with this name or id, whichever client made it."""
        submitted = self._find("actor", name)
        session = self._session.for_actors_of(submitted.get("owner"))
        return Actor(session.attach(ActorState, submitted["workload"], submitted["program"]["payload"]))

    def get_group(self, name: str) -> Group:
        """A handle to the group with this name or id, whichever client made it."""
        return Group(self._session.attach(GroupState, self._find("group", name)["workload"]))

    def _find(self, kind: Kind, name: str) -> WorkloadSubmitted:
        record = Views(self._open_session().link).workload(name)
        if record["kind"] != kind:
            raise Refused(f"{name!r} is no {kind}: its kind is {record['kind']}.")
        if record["state"] in FINISHED:
            raise Refused(f"The {kind} {name!r} has ended.")
        return record["submission"]

    def kill(self, work: Actor | CallFuture[Any]) -> None:
        """End a call even if it is running, or an actor, with no restart.

        The call's `result()` raises `CancelledError`, and the actor's unanswered calls fail with `ActorDied`.
        """
        if isinstance(work, CallFuture):
            if not work.cancel() and not work.done():
                latest: Any = work.latest()
                latest.batch.kill([latest.index])
                futures.wait([work])
        elif not isinstance(work, Actor):
            raise TypeError(
                f"kill takes an actor or a future of `submit`, not a {type(work).__name__}. "
                "To end a call to an actor, kill the actor. To end a group, call its `remove`."
            )
        elif not (state := work._state).has_ended:
            self._open_session().remove(self._session.attach(ActorState, state.await_id(), state.key)).result()

    @overload
    def publish(self, events: Mapping[str, Any], /) -> str | None: ...
    @overload
    def publish(self, events: Iterable[Mapping[str, Any]], /) -> list[str | None]: ...

    def publish(self, events: Any, /) -> str | list[str | None] | None:
        """Append an event or several, wait until they are accepted, and return the id of each workload submitted."""
        session, listed = self._open_session(), [events] if isinstance(events, Mapping) else events
        try:
            requests = [
                PlainRequest(orjson.loads(orjson.dumps({"user": session.signature["user"], **e}))) for e in listed
            ]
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
        """Take no more work, and leave once the calls are done. `cancel_futures` cancels those that haven't begun."""
        if cancel_futures and _is_interruption(sys.exception()):
            self._end_calls()  # Ctrl-C would have reached the workers of a local pool.
            return
        self._stop_accepting()
        calls, actor_calls = self._unfinished_calls(), []
        if cancel_futures:
            for batch, indexes in _by_batch(_cancel_held(calls)).items():
                batch.withdraw(indexes)
        elif not self._is_view:
            actors = [each for each in self._session.submissions() if isinstance(each, ActorState)]
            actor_calls = [call for actor in actors for call in list(actor.futures.values())]
        leave = partial(self._leave_after, calls, actor_calls, withdrawn=cancel_futures)
        if wait:
            leave()
        else:
            threading.Thread(target=leave, name="cohortq-shutdown", daemon=True).start()

    def _stop_accepting(self) -> None:
        self._is_shut_down = True
        with self._session.outbox.lock:
            self._session.accepting &= self._is_view

    def _unfinished_calls(self) -> list[CallFuture[Any]]:
        """Those that shutting down concerns: a view's own, or all of the client's. Detached calls go on."""
        batches = [each for each in self._session.submissions() if isinstance(each, CallBatch) and not each.detached]
        calls = [call for batch in batches for call in list(batch.futures.values())]
        return [call for call in calls if call.executor is self] if self._is_view else calls

    def _leave_after(
        self, calls: list[CallFuture[Any]], actor_calls: list[futures.Future[Any]], *, withdrawn: bool
    ) -> None:
        try:
            futures.wait([*(_running_after_withdrawal(calls) if withdrawn else calls), *actor_calls])
            self._session.callbacks.drain()
            if not self._is_view:
                self._session.fetch_unread()
        finally:
            if not self._is_view:
                self._session.close()
        self._session.callbacks.drain()  # Those of the futures that leaving has failed.

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Wait for the calls, as the standard executors do. On Ctrl-C, end them instead."""
        if _is_interruption(error):
            self._end_calls()
        else:
            self.shutdown()

    def _end_calls(self) -> None:
        self._stop_accepting()
        if self._is_view:
            for batch, indexes in _by_batch(_cancel_held(self._unfinished_calls())).items():
                batch.kill(indexes)
        else:
            self._session.close()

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


def _is_interruption(error: BaseException | None) -> bool:
    """Whether it is Ctrl-C, or was raised while handling that, or is a cancellation such as asyncio makes of it."""
    if isinstance(error, Exception | SystemExit):
        return isinstance(error.__context__, KeyboardInterrupt)
    return error is not None


def _cancel_held(calls: list[CallFuture[Any]]) -> list[CallFuture[Any]]:
    """Cancel the calls that wait in the client, and return the others."""
    return [call for call in calls if not (call.batch.is_held and call.batch.cancel_unsent(call.index))]


def _by_batch(calls: list[CallFuture[Any]]) -> dict[CallBatch, list[int]]:
    indexes: dict[CallBatch, list[int]] = {}
    for call in calls:
        indexes.setdefault(call.batch, []).append(call.index)
    return indexes


def _running_after_withdrawal(calls: list[CallFuture[Any]]) -> list[CallFuture[Any]]:
    """Wait until each call is cancelled or has begun. Those of which the cluster says nothing are given up."""
    timeout_s = CANCEL_TIMEOUT_S
    for call in calls:
        if not call.wait_while_pending(timeout_s):
            timeout_s = 0
            call.batch.cancel_unsent(call.index)
    return [call for call in calls if call.running()]
