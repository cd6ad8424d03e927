"""What a client knows of each workload that it submitted or holds a handle to."""

from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, Protocol

import orjson

from ..events import limits
from ..events.errors import Refused
from ..events.log import Event
from ..events.orders import Receipt
from ..events.transport.connection import Command, Link
from ..events.transport.streams import REPLY_TIMEOUT_S
from ..projections.views.records import FINISHED
from ..workers.access.calls.from_users import encode_payload
from ..workers.access.calls.storage import KEPT_S, context_key, payload_key, storing_single
from ..workers.access.calls.wire import Call, Fate
from .contexts import PackedContext
from .inputs import Dependencies, Needs
from .outbox import Outbox, Sendable, again_later
from .prints import current_cell
from .receipts import PendingReceipt
from .single_results import Source


class WorkloadStatus(NamedTuple):
    """The state of another client's workload, as read from the views."""

    workload: str
    state: str
    reason: str | None
    is_whole: bool = False  # All of its bundles are placed.


class Submitter(Protocol):
    """What a submission needs of the session that it belongs to."""

    link: Link
    outbox: Outbox
    signature: dict[str, str]  # The fields that say who submits.

    def new_key(self) -> str: ...

    def post(self, request: Sendable) -> None: ...

    def note_accepted(self, submission: "Submission", receipt: Receipt) -> None: ...

    def forget(self, submission: "Submission") -> None: ...


class Submission:
    """A batch of calls, an actor or a group. The session's threads pass it news through the `on_` methods."""

    has_keys = True  # It stores a payload in Redis.
    is_ours = True  # False for a workload that this client only has a handle to.
    context: PackedContext | None = None
    dependencies: Dependencies | None = None  # The futures that its tasks wait for.
    is_held = False  # It waits in the client, for its turn or for the inputs that it takes along.
    _futures_failed: bool | None = None  # None until its unseen futures are decided.
    results_used_by = 1  # Its results stay in Redis for itself, and for each unfinished submission that needs one.

    def __init__(self, session: Submitter, fields: bytes = b"{}", group: "Submission | None" = None) -> None:
        self.session = session
        self.fields: dict[str, Any] = orjson.loads(fields)
        self.group = group
        self.key = session.new_key()  # Also the name of its payload.
        self.id: str | None = None
        self.answer = PendingReceipt()
        self.futures: dict[int, Any] = {}  # Whichever thread takes a future out of this settles it.
        self.has_ended = False
        self.cell = current_cell()  # Where a notebook shows what it prints.

    @property
    def detached(self) -> bool:
        return bool(self.fields.get("detached"))

    def cell_of(self, number: int) -> Context | None:
        """Where a notebook shows what one of its calls prints."""
        own: Context | None = getattr(self.futures.get(number), "cell", None)
        return self.cell if own is None else own

    def name_function(self, name: str) -> None:
        if name and name.isprintable():
            self.fields["function"] = name[: limits.NAME_LENGTH]

    def wait_for(self, needs: Needs, index: int = 0) -> None:
        """Have one of its tasks wait for futures. Hold the outbox's lock, since before `needs` was made."""
        self.dependencies = self.dependencies or Dependencies(self.key)
        self.dependencies.add(index, needs)
        self.is_held = needs.is_held

    def note_futures(self, *, failed: bool) -> None:
        """Note that all of its unseen futures have their results, or that one has failed."""
        self._futures_failed = failed
        self._tell_of_futures()

    def _tell_of_futures(self) -> None:
        """It takes both their outcome and an id, which come in either order. A failover can bring another id."""
        if self.id and self._futures_failed is not None and not self.has_ended:
            self.session.post(_FuturesDecided(self, self._futures_failed))

    def sources(self) -> list[Source]:
        """The results of other work that it needs in Redis."""
        return list(self.dependencies.sources) if self.dependencies else []

    def failure_of_needs(self, index: int = 0) -> BaseException | None:
        """The error of a future that one of its tasks waits for, if one has failed."""
        needs = self.dependencies and self.dependencies.by_index.get(index)
        return needs.error() if needs else None

    def await_id(self) -> str:
        """The workload's id, once the scheduler has accepted it. Raises if that refused it."""
        while self.is_held and not self.answer.wait(REPLY_TIMEOUT_S):  # The scheduler hasn't been asked yet.
            pass
        first = self.answer.accepted()
        return self.id or first["workload"]

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        """Seal an actor or a group."""
        if self._is_put_off():
            return None
        if self.failure_of_needs() is not None:
            self.on_end("failed", reason := "A call that it was to run after didn't succeed.")
            self.answer.give({"error": reason})
            return None
        return self._event([0])

    def _is_put_off(self) -> bool:
        """Whether it names work that has no id yet. It is then posted again, once that has."""
        if answer := self.dependencies and self.dependencies.awaited_answer():
            answer.then(lambda _: self.session.post(self))
        return bool(answer)

    def _event(self, indexes: list[int]) -> dict[str, Any]:
        in_group = {"group": self.group.id} if self.group else {}
        waits = self.dependencies.fields(indexes, self.fields.get("after")) if self.dependencies else {}
        return {"type": "workload.submitted", **self.session.signature, **self.fields, **in_group, **waits}

    def store(self, calls: list[Call], writes: dict[str, Command]) -> dict[str, Any]:
        """Add what a node needs to the writes, and return the fields that name it."""
        assert self.context
        keys, context, expiry = self.session.link.keys, self.context, () if self.detached else ("EX", KEPT_S)
        context_name = self.key if self.detached else context.name
        payload = encode_payload(self.dependencies.with_inputs(calls) if self.dependencies else calls)
        self.session.outbox.note_stored(self, len(payload))
        for key, body in (payload_key(keys, self.key), payload), (context_key(keys, context_name), context.body):
            writes[key] = "SET", key, body, *expiry
        return {
            "payload": self.key,
            "context": context_name,
            **({"caller": list(context.caller)} if context.caller else {}),
        }

    def on_receipt(self, receipt: Receipt) -> None:
        if "error" in receipt:
            self.end(Refused(receipt["error"]))
        elif not self.has_ended:
            self.session.note_accepted(self, receipt)
            self._tell_of_futures()
        self.answer.give(receipt)

    def on_event(self, event: Event) -> None:
        if event["type"] == "workload.ended":
            self.on_end(event["outcome"], event.get("reason"))

    def on_status(self, status: WorkloadStatus) -> None:
        if status.state in FINISHED:
            self.on_end(status.state, status.reason)

    def on_end(self, outcome: str, reason: str | None) -> None:
        raise NotImplementedError

    def on_result(self, number: int, fate: Fate, body: bytes) -> None:
        """Take the outcome of one of its calls. A group has none."""

    def end(self, error: BaseException) -> None:
        """Note that it is over. Subclasses fail whatever still waits for it with the error."""
        self.has_ended = True
        self.session.forget(self)
        if self.dependencies:
            self.dependencies.by_index = {}  # Its inputs may be large results, which are kept while it refers to them.

    def label(self, kind: str) -> str:
        return f"The {kind} {self.fields.get('name') or self.id or 'that was just submitted'}"


class _FuturesDecided:
    """The request that ends a workload's wait for its unseen futures. It is sent until it is taken, and may repeat."""

    def __init__(self, waiter: Submission, failed: bool) -> None:
        self._waiter, self._failed = waiter, failed

    @property
    def has_ended(self) -> bool:
        return self._waiter.has_ended

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        session, dependencies = self._waiter.session, self._waiter.dependencies
        if self.has_ended or not dependencies:
            return None
        for needs in () if self._failed else list(dependencies.by_index.values()):
            for name, result in needs.unkept().items():
                writes[name], writes[f"expiry of {name}"] = storing_single(session.link.keys, name, bytes(result))
        update = {"type": "workload.updated", "workload": self._waiter.id, "user": session.signature["user"]}
        return update | {"futures": "failed" if self._failed else "succeeded"}

    def on_receipt(self, receipt: Receipt) -> None:
        if "error" in receipt and not self.has_ended:
            again_later(partial(self._waiter.session.post, self))


def describe_end(outcome: str, reason: str | None) -> str:
    """How a workload ended, to follow its label."""
    what = "was cancelled" if outcome == "cancelled" else "has ended"
    if reason and reason.startswith(f"It {what}"):
        return reason.removeprefix("It ")
    return f"{what}: {reason.rstrip('.')}." if reason and reason != outcome else f"{what}."
