"""What follows when a deadline passes."""

from itertools import takewhile
from typing import assert_never

from ...events import log
from ...events.values.durations import format_duration
from ...projections.state.deadlines import DeadlinePurpose
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..passes.current import Decider, Pass
from .attempts import finish, finished_unseen
from .endings import end_workload
from .groups import give_up_bundles
from .maintenance import follow_windows, review_reservations
from .silence import await_or_lose


def on_deadline_reached(pass_: Pass, fact: log.DeadlineReached) -> None:
    """Act on each deadline that is due, the earliest first. Acting on one may end the subject of a later one."""
    cluster, until = pass_.cluster, fact.get("until", pass_.now)
    due = list(takewhile(lambda deadline: deadline[0][0] <= until, cluster.deadlines.in_order()))
    decider = pass_.log_fact(fact)
    for (_, _, purpose), subject in due:
        if purpose == "last_start":
            review_reservations(decider)
        elif isinstance(subject, Node):
            follow_windows(decider, subject)
        elif isinstance(subject, Grant) and subject.id in cluster.grants:
            _on_grant_deadline(decider, subject, purpose)


def _on_grant_deadline(decider: Decider, grant: Grant, purpose: DeadlinePurpose) -> None:
    assert purpose != "maintenance" and purpose != "last_start" and purpose != "begin"
    if grant.stopped and purpose != "patience":
        return
    match purpose:
        case "patience":
            await_or_lose(decider, grant)
        case "prepare":
            give_up_bundles(decider, grant, [], "A node didn't prepare its bundles in time.")
        case "min_run":
            assert grant.queue
            decider.pass_.triggers.admitted.setdefault(grant.queue, decider.cause)  # It can be a victim from now on.
        case "limit" if grant.shape.kind == "group":
            group = decider.cluster.workloads[grant.workload]
            end_workload(decider, group, "failed", None, "It passed its time limit.")
        case "limit":
            unseen = finished_unseen(grant, grant.workload, [index for _, index in grant.tasks])
            if grant.ends_at and grant.ends_at != grant.started_at + grant.shape.requirements.get("time_s", 0):
                ran = format_duration(grant.ends_at - grant.started_at)
                unseen["reason"] = f"Its grant was not renewed in time, after {ran}."
            finish(decider, {**unseen, "ending": "timeout"})
        case _:
            assert_never(purpose)
