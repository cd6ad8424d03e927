"""The inbox: each event is validated, checked against the cluster, and logged as a fact or as a rejection."""

from collections.abc import Collection, Mapping, Sequence
from math import inf
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from ...events import limits, requests
from ...events.errors import Refused, suggestion
from ...events.log import EVENT_TYPES, EventRejected
from ...events.orders import CLIENT_SENDER, NODE_SENDER, Receipt
from ...events.users import ROOT
from ...events.values.durations import format_duration
from ...events.values.fields import first_problem
from ...projections.state.cluster import Cluster
from ..lifecycle.reactions import record_fact
from ..passes.current import Pass
from .node_reports import REPORT_TYPES, facts_of_report, validated_report
from .requests import facts_of_request
from .warnings import warn_of_submission

M = TypeVar("M", bound=BaseModel)

WORK_OF_MESSAGE = 300_000  # As `Meter` counts it.
_MORE_WORK_OF_CLIENT = 4 * WORK_OF_MESSAGE


class Message(NamedTuple):
    """One entry of the inbox."""

    sender: str
    events: Sequence[object]  # As parsed from JSON.
    fault: str | None = None  # Why it is rejected whole, if it is.
    account: str | None = None  # The user through whose inbox it came. None is the admin account's.

    @property
    def is_from_node(self) -> bool:
        return self.account is None and self.sender.startswith(NODE_SENDER)


def receive(pass_: Pass, message: Message, bounded: bool) -> list[Receipt]:
    """Log each event of a message as a fact or as a rejection, and say which. A bad event harms no other.

    If `bounded`, the rest of a message that has caused too much work is refused, for its sender to send again.
    """
    if message.fault is not None:
        return [_reject(pass_, message, message.fault)] * max(1, len(message.events))
    receipts: list[Receipt] = []
    meter, is_from_node = pass_.cluster.meter, message.is_from_node
    give_up_at = meter.work + pass_.intake_work + WORK_OF_MESSAGE if bounded else inf
    for event in message.events:
        if (excess := meter.work + pass_.intake_work - give_up_at) > 0 and _is_refused_unread(event, message, excess):
            unread = len(message.events) - len(receipts)
            reason = f"Its message has caused all the work that one may, so its last {unread:,} events weren't read."
            refusal = _reject(pass_, message, f"{reason} Send them again.")
            return receipts + [refusal | {"unread": True}] * unread
        receipts.append(_receive(pass_, event, message, is_from_node))
    return receipts


def _is_refused_unread(event: object, message: Message, excess_work: float) -> bool:
    """Past a message's budget, those events are whose cost depends on the cluster, which their weight can't show.

    Nodes and Python clients don't send an event twice, and keep their messages short instead. Any user can pose as a
    client, though, so a user's client only gets a larger budget.
    """
    kind = event.get("type") if isinstance(event, dict) else None
    if kind in ("workload.submitted", "client.left") or message.is_from_node:
        return False
    if message.sender.startswith(CLIENT_SENDER):
        return message.account is not None and excess_work > _MORE_WORK_OF_CLIENT
    return True


def _reject(pass_: Pass, message: Message, reason: str, event: object = None) -> Receipt:
    """Log a rejection. It has the event's name and key, by which a producer that gets no receipt can find it."""
    reason = _loggable(reason, limits.REASON_LENGTH)
    fields = event if isinstance(event, dict) else {}
    marks = [f"{field} {fields[field][:200]!r}" for field in ("name", "key") if isinstance(fields.get(field), str)]
    fact: EventRejected = {"type": "event.rejected", "reason": f"{reason} ({', '.join(marks)})" if marks else reason}
    if sender := _sender_of_rejected(pass_.cluster, message, fields.get("user")):
        fact["sender"] = sender
    if message.account:  # A user's flood of bad events must not push the others' history out of the log.
        left = limits.REJECTIONS_OF_USER - pass_.cluster.recent_rejections(message.account, pass_.now).events
        if left <= 0:
            return {"error": reason}
        if left == 1:
            fact["reason"] += f" For up to {format_duration(limits.REJECTION_PERIOD_S)}, no more of theirs are logged."
    record_fact(pass_, fact)
    return {"error": reason}


def _sender_of_rejected(cluster: Cluster, message: Message, claimed: object) -> str | None:
    if message.account or message.is_from_node:
        return message.account
    if claimed and isinstance(claimed, str):
        return _loggable(claimed, limits.NAME_LENGTH)
    return ROOT if cluster.shared else None


def _loggable(text: str, length: int) -> str:
    return text[:length].encode(errors="replace").decode()


def _receive(pass_: Pass, event: object, message: Message, is_from_node: bool) -> Receipt:
    if limits.is_too_deep(event):
        return _reject(
            pass_, message, f"An event may nest lists and objects {limits.NESTING} deep, and this one nests deeper."
        )
    receipt: Receipt = {}
    try:
        if is_from_node:
            report = validated_report(_type_of(event, REPORT_TYPES), event)
            facts = facts_of_report(pass_.cluster, report, message.sender)
        else:
            request = _validated(event, requests.REQUESTS)
            facts = facts_of_request(pass_, request, message.account, receipt)
    except Refused as refusal:
        return _reject(pass_, message, str(refusal), event)
    for fact in facts:
        record_fact(pass_, fact)
        if fact["type"] == "workload.submitted":
            warn_of_submission(pass_, fact, receipt)
    return receipt


def _type_of(event: object, models: Collection[str]) -> str:
    if not isinstance(event, dict):
        raise Refused('An event is a JSON object, such as {"type": "workload.submitted", "command": ["true"]}.')
    kind = event.get("type")
    if not isinstance(kind, str):
        raise Refused(f"type: an event needs one of {', '.join(models)}.")
    if kind not in models:
        if kind in EVENT_TYPES:
            raise Refused(f"type: only the scheduler and the nodes can say {kind}.")
        raise Refused(f"type: there is no event {kind[:80]!r}.{suggestion(kind[:80], models)}")
    return kind


def _validated(event: object, models: Mapping[str, type[M]]) -> M:
    model = models[_type_of(event, models)]
    try:
        return model.model_validate(event)
    except ValidationError as error:
        raise first_problem(error, [field.alias or name for name, field in model.model_fields.items()]) from None
