"""What a client knows of each workload that it submitted or holds a handle to."""

from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from ..events import limits
from ..events.errors import Refused
from ..events.log import Event
from ..events.orders import Receipt
from ..events.transport.connection import Command
from ..projections.views.records import FINISHED
from ..workers.access.calls.storage import KEPT_S, context_key, payload_key
from ..workers.access.calls.wire import Call, Fate, pack
from .contexts import PackedContext
from .receipts import PendingReceipt

if TYPE_CHECKING:
    from .session import Session


class WorkloadStatus(NamedTuple):
    """How another client's workload fares, by the views."""

    workload: str
    state: str
    reason: str | None
    is_whole: bool = False  # All of its bundles are placed.


class Submission:
    """Its `on_` methods are called by the session's threads."""

    has_keys = True
    is_ours = True
    context: PackedContext | None = None

    def __init__(self, session: "Session", fields: bytes = b"{}", group: "Submission | None" = None) -> None:
        self.session = session
        self.fields: dict[str, Any] = orjson.loads(fields)
        self.group = group
        self.key = session.new_key()  # Also the name of its payload.
        self.id: str | None = None
        self.answer = PendingReceipt()
        self.futures: dict[int, Any] = {}  # Whichever thread takes a future out of this settles it.
        self.has_ended = False

    @property
    def detached(self) -> bool:
        return bool(self.fields.get("detached"))

    def name_function(self, name: str) -> None:
        if name and name.isprintable():
            self.fields["function"] = name[: limits.NAME_LENGTH]

    def await_id(self) -> str:
        first = self.answer.accepted()
        return self.id or first["workload"]

    def seal(self, writes: dict[str, Command]) -> dict[str, Any] | None:
        in_group = {"group": self.group.id} if self.group else {}
        return {"type": "workload.submitted", **self.session.signature, **self.fields, **in_group}

    def store(self, calls: list[Call], writes: dict[str, Command]) -> dict[str, str]:
        """Add what a node needs to the writes, and return the fields that name it."""
        assert self.context
        keys, context, expiry = self.session.link.keys, self.context, () if self.detached else ("EX", KEPT_S)
        context_name = self.key if self.detached else context.name
        for key, body in (payload_key(keys, self.key), pack(calls)), (context_key(keys, context_name), context.body):
            writes[key] = "SET", key, body, *expiry
        return {"payload": self.key, "context": context_name}

    def on_receipt(self, receipt: Receipt) -> None:
        if "error" in receipt:
            self.end(Refused(receipt["error"]))
        elif not self.has_ended:
            self.session.note_accepted(self, receipt)
        self.answer.give(receipt)

    def on_event(self, event: Event) -> None:
        if event["type"] == "workload.ended":
            self.on_end(event["outcome"], event.get("reason"))

    def on_standing(self, standing: WorkloadStatus) -> None:
        if standing.state in FINISHED:
            self.on_end(standing.state, standing.reason)

    def on_end(self, outcome: str, reason: str | None) -> None:
        raise NotImplementedError

    def on_result(self, number: int, fate: Fate, body: bytes) -> None:
        """Only calls and actors have results."""

    def end(self, error: BaseException) -> None:
        """Fail whatever still waits for it."""
        self.has_ended = True
        self.session.forget(self)

    def label(self, kind: str) -> str:
        return f"The {kind} {self.fields.get('name') or self.id or 'that was just submitted'}"


def told(outcome: str, reason: str | None) -> str:
    """How a workload ended, to follow its label."""
    what = "was cancelled" if outcome == "cancelled" else "has ended"
    return f"{what}: {reason.rstrip('.')}." if reason and reason != outcome else f"{what}."
