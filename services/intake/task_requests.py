"""Checking the requests that may be about some tasks of a workload: to cancel, requeue or signal them."""

from typing import TypeVar

import orjson

from ...events import log, requests
from ...events.errors import Refused
from ...events.orders import Receipt
from ...events.signals import parse_signal_name
from ...events.workload_specs import KIND_NOUNS
from ...projections.state.workloads import Workload
from ..lifecycle.running import running_tasks
from ..passes.current import Pass
from .permissions import check_forced

_Request = requests.Cancel | requests.Requeue | requests.SendSignal
_Fact = TypeVar("_Fact", log.WorkloadCancelled, log.WorkloadRequeued, log.WorkloadSignalled)


def cancellation_fact(pass_: Pass, request: requests.Cancel, receipt: Receipt) -> log.Fact | None:
    """The job may just have ended, which no producer can rule out, so that is no error."""
    workload, indexes = _subject(pass_, request, receipt, "cancel it")
    if workload is None:
        receipt["notices"] = [f"Job {request.workload} had already ended: {_outcome(pass_, request)}."]
        return None
    if request.only_unstarted and indexes is None:
        raise Refused("only_unstarted chooses among tasks. Name them with `indexes`.")
    if indexes is not None:
        among = workload.never_started_among if request.only_unstarted else workload.unfinished_among
        if not (indexes := sorted(among(indexes))):
            return None
    fact: log.WorkloadCancelled = {"type": "workload.cancelled", "workload": workload.id}
    return _completed(fact, request, indexes)


def requeue_fact(pass_: Pass, request: requests.Requeue, receipt: Receipt) -> log.Fact | None:
    workload, indexes = _subject(pass_, request, receipt, "requeue it")
    if workload is None:
        raise Refused(f"Job {request.workload} has already ended: {_outcome(pass_, request)}. Use `cohortq rerun`.")
    if workload.shape.kind == "group":
        raise Refused(f"{workload.label} is a group, which runs nothing itself. Requeue the work in it.")
    pass_.intake_work += len(workload.program) // 256
    if "caller" in orjson.loads(workload.program):
        raise Refused(f"{workload.label} has a terminal or stdin, and runs only once, as its input isn't stored.")
    if not running_tasks(workload, indexes, "granted", "started"):
        receipt["notices"] = [f"Job {request.workload} isn't running, so it goes on waiting for its next start."]
        return None
    fact: log.WorkloadRequeued = {"type": "workload.requeued", "workload": workload.id}
    return _completed(fact, request, indexes)


def signal_fact(pass_: Pass, request: requests.SendSignal, receipt: Receipt) -> log.Fact:
    name = parse_signal_name(request.signal)
    workload, indexes = _subject(pass_, request, receipt, "signal it")
    if workload is None:
        raise Refused(f"Job {request.workload} has already ended: {_outcome(pass_, request)}.")
    if workload.shape.kind != "command":
        raise Refused(
            f"Only a command can be sent a signal, and {workload.label} is {KIND_NOUNS[workload.shape.kind]}."
        )
    if not running_tasks(workload, indexes, "started"):
        raise Refused(f"Job {request.workload} isn't running, so it has no process to signal.")
    fact: log.WorkloadSignalled = {"type": "workload.signalled", "workload": workload.id, "signal": name}
    if request.all_processes:
        fact["all_processes"] = True
    return _completed(fact, request, indexes)


def _subject(pass_: Pass, request: _Request, receipt: Receipt, action: str) -> tuple[Workload | None, list[int] | None]:
    """The workload of a request, and the tasks that it names, if any. With no workload, the job or task has ended."""
    workload_id, index = pass_.cluster.known_task(request.workload, request.user)
    receipt["workload"] = workload_id
    if index is not None:
        receipt["index"] = index
        if request.indexes is not None:
            raise Refused(f"indexes: {request.workload} names a task already.")
    indexes = request.indexes if index is None else [index]
    if (workload := pass_.cluster.workloads.get(workload_id)) is None:
        return None, indexes
    check_forced(workload, request, action)
    # What it costs to look through the job's tasks, which the size of a request doesn't show.
    pass_.intake_work += workload.granted + len(workload.unstarted) // 8 if indexes else len(workload.grants or ()) // 8
    return (workload if index is None or workload.unfinished_among([index]) else None), indexes


def _outcome(pass_: Pass, request: _Request) -> log.Outcome:
    """That of the job or task which a request names, and which has ended."""
    workload_id, index = pass_.cluster.known_task(request.workload, request.user)
    array = pass_.cluster.array_of(workload_id)
    return array.outcome_of(index) if array and index is not None else pass_.cluster.ended[workload_id].outcome


def _completed(fact: _Fact, request: _Request, indexes: list[int] | None) -> _Fact:
    if request.user:
        fact["user"] = request.user
    if indexes is not None:
        fact["indexes"] = sorted(set(indexes))
    return fact
