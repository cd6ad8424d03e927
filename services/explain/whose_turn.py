"""Whose job goes first in a queue whose users take turns, and why."""

from typing import TypedDict

from ...events.moments import format_time
from ...events.values.amounts import MILLI, is_size
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.turn_order import RecentUsage
from ...projections.state.workloads import Queue, Workload
from ..admission.backfill import UNTIMED_PASSING_S, Reservation, Reservations
from .findings import Rival, rival_label, rival_of
from .reservations import reserved_start_text


class UsageOfUser(TypedDict):
    """A user's recent usage of a queue, in the resource of which that is the largest share."""

    user: str | None
    resource: str | None
    hours: float  # The amount times the hours, with what was used a week ago counted half. Sizes count in GiB.
    share: float  # From 0 to 1, which is all of the queue's for many weeks.


class Turn(Rival):
    """The job that is first in line."""

    text: str
    usage: list[UsageOfUser]  # If the first is another user's: that user's, and then that of the job's own.


def whose_turn(cluster: Cluster, workload: Workload) -> Turn | None:
    """None unless the workload is in the line of a Backfill queue."""
    shape, queue = workload.shape, workload.shape.queue
    if not (queue and queue.takes_turns and not queue.inactive and workload.turn):
        return None
    if shape.queue_position not in queue.line.members or not (first_shape := cluster.first_in_line(queue)):
        return None
    first, usage = first_shape.waiting.first(), []
    if first is workload:
        reserved = _what_is_reserved(Reservations(cluster, cluster.now).of(shape)) if queue.reserver is shape else ""
        return {**rival_of(first), "text": f"It goes first in the queue {queue.name}.{reserved}", "usage": []}
    cause = _why(cluster, queue, first, workload)
    text = f"In the queue {queue.name}, {rival_label(rival_of(first))} goes first, as {cause}."
    if first.user != workload.user:
        usage = [
            usage_of_user(each.user, cluster.usage_of(queue, each.user, cluster.now)) for each in (first, workload)
        ]
        with_shares = len({each["resource"] for each in usage} - {None}) > 1
        text += f" Lately, {' and '.join(_usage_text(each, with_shares) for each in usage)}."
    return {**rival_of(first), "text": text, "usage": usage}


def _what_is_reserved(reservation: Reservation) -> str:
    if not (reservation.start and reservation.start.in_the_way):
        return ""
    if reservation.is_open_to_all:
        return (
            " But jobs with no time limit are in its way, so any job that fits may pass it until "
            f"{format_time(reservation.since + UNTIMED_PASSING_S)}. From then on, room is reserved for it."
        )
    return f" It {reserved_start_text(reservation.cluster, reservation.start)}"


def _why(cluster: Cluster, queue: Queue, first: Workload, behind: Workload) -> str:
    """The first rule of `TurnOrder` by which the two differ."""
    if first.shape.priority != behind.shape.priority:
        return f"its priority is {first.shape.priority} and this job's is {behind.shape.priority}"
    if first.shape.user != behind.shape.user:
        order = cluster.turn_order(queue)
        (_, is_on_time, *its), (_, _, *ours) = order.key(first.shape), order.key(behind.shape)
        if not is_on_time:
            waited = format_duration(cluster.now - first.shape.waits_since)
            return f"it has waited {waited}, and {_named(first.user)} has nothing running there"
        if its[0] != ours[0]:
            return f"users take turns, and {_named(first.user)} has used less"
        if its[:-1] != ours[:-1]:
            return f"users take turns, and {_named(first.user)} holds less now"
    return "it was submitted earlier"


def _named(user: str | None) -> str:
    return user or "work that names no user"


def usage_of_user(user: str | None, recent: RecentUsage) -> UsageOfUser:
    unit = 1 << 30 if recent.resource and is_size(recent.resource) else MILLI
    return {"user": user, "resource": recent.resource, "hours": recent.amount_hours / unit, "share": recent.share}


def _usage_text(usage: UsageOfUser, with_share: bool) -> str:
    resource, hours = usage["resource"], usage["hours"]
    if resource is None:
        return f"{_named(usage['user'])} has used nothing"
    amount, unit = (hours, "hours") if hours >= 0.1 else (hours * 3600, "seconds")
    number = f"{amount:,.0f}" if amount >= 100 else f"{round(amount, 2):g}"
    used = f"GiB-{unit} of {resource}" if is_size(resource) else f"{resource}-{unit}"
    share = f" ({usage['share']:.2%} of what the queue has)" if with_share else ""
    return f"{_named(usage['user'])} has used {number} {used}{share}"
