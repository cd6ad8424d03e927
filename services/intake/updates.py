"""Checking a change of a workload's hold, priority, time limit or wait for futures."""

from collections.abc import Iterator

import orjson

from ...events import limits, log, requests
from ...events.errors import Refused
from ...events.moments import format_time
from ...events.orders import Receipt
from ...events.values.durations import format_duration, parse_duration, split_sign
from ...events.workload_specs import Program
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Grant, Workload
from ..explain.findings import listed
from .permissions import ask_an_admin, check_forced
from .submission import known_priority


def update_fact(
    cluster: Cluster, now: float, workload: Workload, request: requests.Update, is_admin: bool, receipt: Receipt
) -> log.WorkloadUpdated:
    fact: log.WorkloadUpdated = {"type": "workload.updated", "workload": workload.id}
    if request.priority is None and request.held is None and request.time is None and not request.futures:
        raise Refused("An update needs `priority`, `held` or `time`.")
    if request.priority is not None:
        fact["priority"] = known_priority(cluster, request.priority)
    if request.time is not None:
        check_forced(workload, request, "change its time limit")
        fact["time_s"] = time_s = _new_limit_s(workload, request.time)
        _check_limit(now, workload, time_s)
        receipt["notices"] = [
            f"{workload.label} now has a time limit of {format_duration(time_s, exact=True)}.",
            *_window_in_the_way(workload, time_s),
            *_nodes_out_of_reach(workload),
        ]
    if request.futures:
        fact["futures"] = request.futures
    if request.held is not None:
        fact["held"] = request.held
        if _is_admins_hold(cluster, workload, request, is_admin):
            fact["held_by_admin"] = True
    if request.held and workload.granted:
        receipt.setdefault("notices", []).append(
            f"{workload.label} is running, and goes on. The hold keeps only new starts back."
        )
    return fact


def _is_admins_hold(cluster: Cluster, workload: Workload, request: requests.Update, is_admin: bool) -> bool:
    """Whether an admin holds the workload after this hold or release. Its owner can't lift or replace such a hold."""
    if is_admin:
        return bool(cluster.shared and request.held and request.user != workload.user and not request.owner_may_release)
    if workload.held_by_admin and not request.held:
        raise Refused(
            f"{workload.label} is held by an admin, and only an admin can release it. {ask_an_admin(cluster)}"
        )
    return workload.held_by_admin


def _new_limit_s(workload: Workload, written: str) -> float:
    sign, duration = split_sign(written)
    time_s, present_s = parse_duration(duration), workload.shape.requirements.get("time_s")
    if sign:
        if present_s is None:
            raise Refused(f"time: {workload.label} has no limit for {written} to change. Give one, such as 12h.")
        time_s = present_s + sign * time_s
    if time_s <= 0:
        raise Refused(f"time: {written} would leave {workload.label} no time. To end it, cancel it.")
    if time_s > limits.DURATION_S:
        raise Refused(f"time: {written} would pass the limit of 100 years.")
    return time_s


def _check_limit(now: float, workload: Workload, time_s: float) -> None:
    limit = format_duration(time_s, exact=True)
    ran_s = max((now - grant.started_at for grant in _running(workload)), default=0)
    if ran_s >= time_s:
        raise Refused(
            f"time: {workload.label} has run for {format_duration(ran_s)}, so a limit of {limit} would end it at once. "
            "Give a longer one, or cancel it."
        )
    program: Program = orjson.loads(workload.program)
    if (signal := program.get("signal")) and time_s <= signal["before_s"]:
        raise Refused(
            f"time: {workload.label} is sent {signal['name']} {format_duration(signal['before_s'])} before its limit, "
            f"so the limit must be longer than that, and {limit} is not."
        )


def _running(workload: Workload) -> Iterator[Grant]:
    """The grants in which the time of one of its tasks is being counted."""
    for grant in (workload.grants or {}).values():
        if not (grant.stopped or grant.awaiting_exit) and grant.present_workload == workload.id:
            yield grant


def _nodes_out_of_reach(workload: Workload) -> Iterator[str]:
    """Warn of silent nodes. Each enforces the limit that it was last told, so it may still end the job by that."""
    if names := sorted({node.name for grant in _running(workload) for node in grant.silent_nodes()}):
        yield f"The old limit holds on {listed(names)} while unreachable."


def _window_in_the_way(workload: Workload, time_s: float) -> Iterator[str]:
    """Name the first maintenance window that a running task would reach under this limit."""
    reached = [
        (node.windows[0].starts_at, node.name)
        for grant in _running(workload)
        for node in grant.nodes()
        if node.is_due_before(grant.started_at + time_s) and not node.in_maintenance
    ]
    if reached:
        starts_at, name = min(reached)
        fate = "is stopped, and starts again" if workload.restarts else "is left running, as it may never start twice"
        yield f"That runs into the maintenance of {name} at {format_time(starts_at)}. If it still runs then, it {fate}."
