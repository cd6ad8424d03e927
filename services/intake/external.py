"""Checking what a producer says of the external work that it runs: that an attempt has finished, or still goes on.

A report can come late, when its task has been preempted or timed out, and admitted again. Its grant tells which
attempt it is about.
"""

from ...events import limits, log, requests
from ...events.errors import Refused
from ...events.ids import GrantId
from ...events.values.arrays import count_tasks
from ...projections.state.workloads import Grant, Workload
from ..passes.current import Pass


def finish_fact(pass_: Pass, workload: Workload, request: requests.FinishExternal) -> log.TaskFinished:
    if workload.shape.kind != "external":
        raise Refused(f"{workload.label} is not external, so only its node can say that it finished.")
    if request.grant is None:
        pass_.intake_work += len(workload.grants or ()) // 8
        grant = _only_grant_so_far(workload, request.index)
    else:
        grant = _running_grant(workload, request.grant)
    [(_, index)] = grant.tasks  # External work gets no leases.
    if request.index not in (None, index):
        raise Refused(f"index: grant {grant.id} is for task {index} of {workload.label}, not for task {request.index}.")
    fact: log.TaskFinished = {
        "type": "task.finished",
        "grant": grant.id,
        "workload": workload.id,
        "indexes": [index],
        "exit_code": request.exit_code,
    }
    if request.reason:
        fact["reason"] = request.reason[: limits.REASON_LENGTH]
    return fact


def renewal_fact(now: float, workload: Workload, request: requests.RenewGrant) -> log.GrantRenewed:
    if workload.shape.kind != "external":
        raise Refused(f"{workload.label} is not external, so it can't be renewed. `cohortq update` changes its limit.")
    grant = _running_grant(workload, request.grant)
    if (time_s := request.time or workload.shape.requirements.get("time_s")) is None:
        raise Refused(f"time: {workload.label} has no time limit to renew. Submit it with one, or give `time` here.")
    limit_s = round(now - grant.started_at + time_s, 6)
    return {"type": "grant.renewed", "grant": grant.id, "workload": workload.id, "time_s": limit_s}


def _running_grant(workload: Workload, number: int) -> Grant:
    if (grant := (workload.grants or {}).get(GrantId(number))) is None:
        raise Refused(
            f"grant: {workload.label} doesn't hold grant {number}. If it once did, that attempt is over, and its "
            "quota was taken back."
        )
    if "started" not in grant.tasks.values():
        raise Refused(f"grant: {number} waits for stopped work to exit. Begin when the log has its `task.started`.")
    return grant


def _only_grant_so_far(workload: Workload, index: int | None) -> Grant:
    """The grant that a report means if it names none. It is refused if it could also mean an earlier one."""
    running = (
        (grant, task)
        for grant in (workload.grants or {}).values()
        for (_, task), state in grant.tasks.items()
        if state == "started" and index in (None, task)
    )
    if (found := next(running, None)) is None:
        raise Refused(f"{workload.label} is not running: it waits to be admitted, or was preempted.")
    if index is None and (others := len(list(running))):
        raise Refused(f"index: {workload.label} has {others + 1} tasks running, so say which finished.")
    grant, task = found
    if workload.array and index is not None:
        has_had_another = workload.attempts_of(task).attempts > 0
    else:
        tasks = count_tasks(workload.array.spans) if workload.array else 1
        has_had_another = workload.enqueued != workload.submitted or workload.unfinished < tasks
    if has_had_another:
        raise Refused(
            f"grant: {workload.label} has been admitted more than once, so a report must name the `grant` of the "
            "`task.started` that began its attempt."
        )
    return grant
