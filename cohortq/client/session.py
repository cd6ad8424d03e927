"""One client's connection to a cluster, from when it is made until the client leaves."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import Any, ClassVar, TypeVar

from ..events.errors import CohortqError, Refused, Unreachable
from ..events.orders import Receipt
from ..events.transport.connection import Link, connect
from ..events.transport.urls import redacted
from ..workers.access.accounts import is_admin, with_own_keys
from ..workers.access.calls import open_clients
from ..workers.access.calls.storage import context_key, keys_of, results_key
from ..workers.access.locate import check_cluster, is_in_job, open_cluster
from ..workers.access.presence import Presence
from ..workers.access.values.outlines import Hold
from .awaited_actors import AwaitedActors
from .callbacks import CallbackThread, ClientFuture
from .contexts import Contexts
from .inputs import error_among, when_decided
from .mailbox import Mailbox
from .outbox import Outbox, Sendable, logger
from .outcomes import TaskFailed
from .requests import PlainRequest
from .single_results import SingleResults, Source
from .submissions import Submission
from .values import ClientStore

S = TypeVar("S", bound=Submission)

LEAVE_TIMEOUT_S = 3.0  # If it hasn't heard by then that a client left, the scheduler ends its work as a killed one's.


class Session:
    """What a client and its `options` views share: the threads that send and receive, and the unfinished work."""

    _open: ClassVar[dict["Session", None]] = {}

    def __init__(self, link: Link) -> None:
        check_cluster(link, logger.warning)
        self.link = link = with_own_keys(link)
        self.address = redacted(link.url), link.keys.cluster
        self._known_as = {self.address}  # Also the addresses in the handles that it was opened for.
        self.outbox = Outbox(link)
        self.id = self.outbox.sender.id
        self.signature = {"user": link.user, "client": self.id}
        self._presence = ExitStack()
        self._presence.enter_context(Presence(link, self.id))
        self.contexts = Contexts(self.id)
        self.awaited_actors = AwaitedActors(self.outbox, self.signature) if is_in_job() else None
        self.accepting = True
        self.cancels_unanswered = False  # A `cancel` timed out, and nothing has been heard of it since.
        self.callbacks = CallbackThread()
        self.group_decided = threading.Condition()  # All groups share it, as one for each slows garbage collection.
        self.values = ClientStore(link)
        self.single_results = SingleResults(self, self.outbox.lock)
        self.mailbox = Mailbox(link, self.id, self.outbox, self.values)
        self.open_batches: dict[Hashable, Any] = {}  # Those that can still take calls. Hold the outbox's lock.
        self._guests: dict[str, Session] = {}  # See `for_actors_of`.
        self._is_guest = False
        self._held = 0  # How much work waits in `hold`.
        self._counter = count()
        self._warnings: deque[str] = deque(maxlen=100)  # The latest, so that each is logged only once.
        self._pid = os.getpid()
        self._closing = threading.RLock()
        self.has_left = False
        self._open[self] = None
        open_clients.flushes.append(self.flush)
        atexit.register(self._leave_at_exit)

    @classmethod
    def reaching(cls, address: tuple[str, str]) -> "Session":
        """The session for an unpickled handle: this process's latest with that cluster, or else a new one."""
        for session in reversed(list(cls._open)):
            is_usable = session.accepting and session._pid == os.getpid() and not session._is_guest
            if is_usable and address in session._known_as:
                return session
        session = cls._open_for(*address)
        session._known_as.add(address)
        return session

    @classmethod
    def _open_for(cls, url: str, cluster: str) -> "Session":
        if "***" not in url:
            try:
                return cls(connect(url, cluster))
            except Unreachable:
                if not is_in_job():  # A job has a way of its own, where its submitter's doesn't work on this node.
                    raise
        try:
            return cls(open_cluster())
        except Unreachable:
            raise Refused(f"A handle carries no password. Open a Client for {url} before you unpickle one.") from None

    def for_actors_of(self, owner: str | None) -> "Session":
        """The session through which to call a user's actors.

        An actor takes its calls, and leaves its answers, only among its owner's keys. So an admin who calls another's
        does so through a second session, which uses those keys.
        """
        if owner is None or owner == self.link.keys.owner:
            return self
        if owner not in self._guests:
            if not is_admin(self.link, self.link.keys.account):
                raise Refused(f"That actor belongs to {owner}. Only its owner or an admin may call it.")
            self._guests[owner] = guest = Session(self.link.another().of(owner))
            guest._is_guest, guest.mailbox.shows_prints = True, self.mailbox.shows_prints
        return self._guests[owner]

    def hide_prints(self) -> None:
        """Have nothing shown of what calls print. Call it before any is submitted."""
        self.contexts.shows_prints = self.mailbox.shows_prints = False

    def new_key(self) -> str:
        return f"{self.id}-{next(self._counter)}"

    def require_open(self) -> None:
        if not self.accepting:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._pid != os.getpid():
            raise RuntimeError("A Client can't be used after a fork. Make a new one in this process.")

    def submit(
        self,
        submission: Submission,
        in_turn: Callable[[Callable[[], None]], None] | None = None,
        *,
        is_rerun: bool = False,
    ) -> None:
        """Send a submission. If it is to run in a group that has no id yet, it is sent once the group has.

        With `in_turn`, it is held until that calls the function which it is given. A call that `is_rerun` is
        taken while the client is shutting down too.
        """
        with self.outbox.lock:
            if not (is_rerun and self in self._open):
                self.require_open()
            self.mailbox.by_key[submission.key] = submission
            unseen = [*submission.dependencies.by_index[0].unseen] if submission.dependencies else []
            if not (submission.is_held or in_turn):
                self._post_after_group(submission)
                if unseen:
                    when_decided(unseen, lambda: submission.note_futures(failed=error_among(unseen) is not None))
                return
            submission.is_held = True
        send = partial(self._post_after_group, submission)
        self.hold(unseen, partial(in_turn, send) if in_turn else send)

    def hold(self, awaited: Sequence[ClientFuture[Any]], send: Callable[[], None]) -> None:
        """Call `send` once all of these futures have their result, or one has failed."""

        def release() -> None:
            send()
            with self.outbox.lock:
                self._held -= 1
                self.outbox.lock.notify_all()

        with self.outbox.lock:
            self._held += 1
        when_decided(awaited, release)

    def _post_after_group(self, submission: Submission) -> None:
        if self not in self._open:  # The client is leaving, which ends the calls that it was held for.
            return
        submission.is_held = False
        if (group := submission.group) is None or group.id:
            self.post(submission)
            return

        def follow_group(receipt: Receipt) -> None:
            if error := receipt.get("error"):
                submission.on_receipt({"error": f"Its group was refused: {error}"})
            else:
                self.post(submission)

        group.answer.then(follow_group)

    def detach(self, submission: Submission, holds: list[Hold]) -> None:
        """Wait until detached work is accepted, and no longer needs this machine. If that fails, it is cancelled."""
        workload = submission.await_id()
        try:
            self.values.deposit(workload, submission.key, holds)
        except BaseException:
            self.remove(submission)
            raise

    def post(self, request: Sendable) -> None:
        with self.outbox.lock:
            self.outbox.post(request)

    def cancel_tasks(self, batch: Submission, indexes: list[int], *, only_unstarted: bool) -> None:
        """Ask for tasks to be cancelled, once their batch has an id. Requests that are sent together share an event."""

        def send(_: object) -> None:
            with self.outbox.lock:
                if batch.id and not batch.has_ended:
                    if not (request := self.outbox.unsent(key := (batch, only_unstarted))):
                        event = {**self._cancellation(batch), "indexes": [], "only_unstarted": only_unstarted}
                        self.outbox.post(request := PlainRequest(event), key)
                    request.event["indexes"] += indexes

        batch.answer.then(send)

    def remove(self, submission: Submission) -> Future[None]:
        """Cancel an actor or a group. The future is done when the scheduler has answered."""
        removed: Future[None] = ClientFuture(self.callbacks)
        removed.set_running_or_notify_cancel()

        def answered(receipt: Receipt) -> None:
            if error := receipt.get("error"):
                removed.set_exception(Refused(error))
            else:
                removed.set_result(None)

        def send(_: object) -> None:
            if submission.has_ended:
                removed.set_result(None)
            else:
                self.post(request := PlainRequest(self._cancellation(submission)))
                request.answer.then(answered)

        submission.answer.then(send)
        return removed

    def _cancellation(self, submission: Submission) -> dict[str, Any]:
        return {"type": "workload.cancelled", "workload": submission.id, "user": self.signature["user"], "force": True}

    def attach(self, kind: Callable[["Session"], S], workload_id: str, payload: str | None = None) -> S:
        """Our record of a workload, which another client may have submitted."""
        with self.outbox.lock:
            self.require_open()
            known: Any = self.mailbox.by_id.get(workload_id)
            if known is None:
                known = kind(self)
                known.key, known.is_ours = payload or known.key, False
                self.mailbox.by_key[known.key] = known
                known.on_receipt({"workload": workload_id})
                self.mailbox.follow(workload_id, payload)
            submission: S = known
            return submission

    def note_accepted(self, submission: Submission, receipt: Receipt) -> None:
        """Record its id, and log any warnings. After a failover it can be accepted again, under another id."""
        self._drop_id(submission)
        submission.id = receipt["workload"]
        self.mailbox.by_id[submission.id] = submission
        for notice in receipt.get("notices", ()):
            if (gist := notice.removeprefix(f"Job {submission.id} ")) not in self._warnings:
                self._warnings.append(gist)
                logger.warning("%s", notice)

    def _drop_id(self, submission: Submission) -> None:
        if self.mailbox.by_id.get(submission.id or "") is submission:  # After a failover, an id can be given again.
            self.mailbox.by_id.pop(submission.id or "", None)

    def forget(self, submission: Submission) -> None:
        """Drop a submission that has ended, and have its keys in Redis deleted unless the workload lives on."""
        self._drop_id(submission)
        self.outbox.note_freed(submission)
        in_use = not submission.is_ours or (submission.detached and self.has_left)
        if self.mailbox.by_key.pop(submission.key, None) and not in_use:
            if submission.has_keys:
                self.mailbox.unneeded.extend(keys_of(self.link.keys, submission.key))
                self.release_results([submission])
            if submission.dependencies:
                self.release_results(submission.dependencies.sources)

    def release_results(self, used: Iterable[Source]) -> None:
        """Have their results deleted, unless other work still needs them."""
        with self.outbox.lock:
            for each in used:
                each.results_used_by -= 1
                if not each.results_used_by:
                    self.mailbox.unneeded.append(results_key(self.link.keys, each.key))

    def submissions(self) -> list[Submission]:
        return [each for session in (self, *self._guests.values()) for each in list(session.mailbox.by_key.values())]

    def fetch_unread(self) -> None:
        for session in self, *self._guests.values():
            session.values.fetch_unread()

    def flush(self) -> None:
        """Wait until all that was sent is in Redis, and a scheduler, if there is one, has answered each submission."""
        with self.outbox.lock:
            self.outbox.lock.wait_for(lambda: not self._held)
        self.outbox.flush()
        for submission in self.submissions():
            if not (submission.has_ended or submission.is_held) and submission.answer.wait(LEAVE_TIMEOUT_S) is None:
                break
        self.outbox.flush()  # Some requests are sent only once a submission has its id.

    @classmethod
    def finish_all(cls) -> None:
        for session in list(cls._open):
            session._finish_work()

    def _finish_work(self) -> None:
        """As the interpreter exits, wait for the calls that leaving would end. After Ctrl-C, don't."""
        if self._pid != os.getpid() or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            return
        ours = [each for each in self.submissions() if each.is_ours and not each.detached]
        try:
            wait([future for submission in ours for future in list(submission.futures.values())])
            self.callbacks.drain()
            self.outbox.flush(LEAVE_TIMEOUT_S)
        except KeyboardInterrupt:
            for session in list(self._open):
                session.close()
            raise

    def _leave_at_exit(self) -> None:
        self.accepting = False
        self._finish_work()  # Other threads, and `atexit` handlers, may have added some.
        self.close()

    def _deposit_unanswered(self) -> None:
        """Leave the large arguments of our unanswered calls to actors that go on with the projector."""
        for payload, holds in list(self.values.in_use.values()):
            if (callee := self.mailbox.by_key.get(payload)) and (callee.detached or not callee.is_ours):
                try:
                    self.values.deposit(callee.id or "", payload, holds, is_for_calls=True)
                except CohortqError as error:
                    logger.warning("Unanswered calls to actors may fail. %s", error)
                    return

    def close(self) -> None:
        """Leave now, which ends all of our work but the detached."""
        if self._pid != os.getpid():
            return
        with self._closing:
            if self not in self._open:
                return
            del self._open[self]
            for guest in self._guests.values():
                guest.close()
            open_clients.flushes.remove(self.flush)
            atexit.unregister(self._leave_at_exit)
            with self.outbox.lock:
                self.accepting = False
                if self.awaited_actors:
                    self.awaited_actors.close()
                self.outbox.post(farewell := PlainRequest({"type": "client.left", "client": self.id}))
            farewell.answer.wait(LEAVE_TIMEOUT_S)
            self._deposit_unanswered()
            self.has_left = True
            self.outbox.close()
            for submission in self.submissions():
                submission.end(TaskFailed("The client was shut down."))
            self.callbacks.close()
            self.values.close()
            keys = self.link.keys
            self.mailbox.unneeded += [context_key(keys, name) for name in self.contexts.names]
            self.mailbox.unneeded += [keys.sent(self.id), self.outbox.appends_key, self.outbox.writes_key]
            self.mailbox.close()
            self._presence.close()
            self.link.redis.close()


# The standard executors wait by this same hook. It runs before the `atexit` handlers, which delete temporary folders,
# and also in the processes of `multiprocessing`, which run none of those.
with suppress(RuntimeError):  # The interpreter is exiting already.
    threading._register_atexit(Session.finish_all)  # type: ignore[attr-defined]
