"""Backfill's reservations, and the estimates that they rest on, in words."""

from ...events.moments import format_time
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.run_times import Basis
from ...projections.state.workloads import Grant, Workload
from ..admission.backfill import Reservation, ReservedStart
from .findings import Obstacle, behind, label_of, rival_label, rival_of

_BASES: dict[Basis, str] = {
    "history": "an estimate from its user's last runs",
    "limit": "its time limit",
    "default": "a guess, as it has no time limit and no past runs to go by",
}


def reservation_obstacle(cluster: Cluster, reservation: Reservation, workload: Workload) -> Obstacle:
    """The reservation that a workload would delay, and why it isn't trusted to end in time."""
    assert reservation.start  # One that has no start holds nobody back.
    start, holder = reservation.start, rival_label(rival_of(reservation.workload))
    if reservation.queue is not workload.shape.queue:
        holder += f" in the queue {reservation.queue.name}"
    estimate = cluster.estimate(workload)
    if cluster.now + estimate.seconds > start.time:
        why_not = f"This job is expected to run for {format_duration(estimate.seconds)}: {_BASES[estimate.basis]}."
    else:
        why_not = "An earlier job of its user passed that one on an estimate and ran late, so only a time limit counts."
    text = f"It could delay {holder}, which {reserved_start_text(cluster, start)} {why_not}"
    if (left_s := start.time - cluster.now) >= 1:
        text += f" With a --time below {format_duration(left_s)}, it would pass."
    return {**behind([reservation.workload], text), "reserved_start": start.time}


def reserved_start_text(cluster: Cluster, start: ReservedStart) -> str:
    """What follows a job's name in a sentence on its reservation."""
    text = f"is reserved a start in {format_duration(start.time - cluster.now)}, at {format_time(start.time)}."
    if not start.in_the_way:
        return text
    last = max(start.in_the_way, key=lambda grant: grant.expected_end(cluster.now))
    which = ", the last of the jobs in its way," if len(start.in_the_way) > 1 else ""
    label = label_of(cluster, last.present_workload)
    return f"{text} By then {label}{which} is expected to have ended: {_basis_of_end(last, cluster.now)}."


def _basis_of_end(grant: Grant, now: float) -> str:
    if grant.expected_end(now) == grant.ends_at:
        return "that is its time limit"
    expected = format_duration(grant.estimate.seconds)
    if grant.started_at + grant.estimate.seconds <= now:
        return f"it has outlived an estimate of {expected}, and so is expected to run as long again"
    return f"its run time of {expected} is {_BASES[grant.estimate.basis]}"
