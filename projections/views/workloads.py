"""How events change a workload's record. Each is noted before it is folded, while its grant is still there."""

from bisect import bisect_left
from hashlib import blake2b
from typing import Any, Literal, assert_never

import orjson

from ...events import log
from ...events.values.arrays import Span, count_tasks
from ..fold.workloads import tasks_ended_by
from ..state.cluster import Cluster
from ..state.task_sets import TaskSet
from ..state.waits import REASON_OF, awaited_texts, begin_text, own_waits, silence_of
from ..state.workloads import Grant, Workload
from .changes import note_change
from .records import RunRecord, Wait, WorkloadRecord
from .used import note_used

RUNS_KEPT = 100

_LEFT_OUT: tuple[Literal["time", "pass", "crc", "each"], ...] = ("time", "pass", "crc", "each")


def new_record(event: log.WorkloadSubmitted) -> WorkloadRecord:
    submission = event.copy()
    for name in _LEFT_OUT:
        submission.pop(name, None)
    record: WorkloadRecord = {
        "id": event["workload"],
        "name": event.get("name"),
        "user": event.get("user"),
        "queue": event["queue"],
        "kind": event["kind"],
        "priority": event.get("priority", 0),
        "state": "pending",
        "exit_code": None,
        "reason": None,
        "attempts": 0,
        "nodes": [],
        "ran_on": [],
        "submitted_at": event["time"],
        "started_at": None,
        "ended_at": None,
        "ended_seq": None,
        "submission": submission,
        "open_runs": {},
        "ended_runs": [],
        "used": {},
        "ran_s": 0,
    }
    if "array" in event:
        states = dict.fromkeys(("pending", "running", "succeeded", "failed", "cancelled"), 0)
        record["tasks"], record["failed_indexes"] = {"total": count_tasks(event["array"]), **states}, []
    return record


def recovered_record(workload: Workload) -> WorkloadRecord:
    """Make a record from the state alone, for a workload submitted before the snapshot. It lacks runs that ended."""
    event: Any = {  # mypy can't check the merging of one TypedDict into a wider one.
        "type": "workload.submitted",
        "workload": workload.id,
        "time": workload.since,
        **workload.shape.requirements,
    }
    given = {"name": workload.name, "user": workload.user, "labels": workload.labels, "throttle": workload.throttle}
    event.update({name: value for name, value in given.items() if value})
    event.update(program=orjson.loads(workload.program), retries=workload.retries, restarts=workload.restarts)
    if workload.array:
        event["array"] = workload.array.spans
    elif (spans := workload.unfinished_tasks().spans()) != [[0, 1, 1]] and spans:  # From a snapshot of format 1.
        event["array"] = spans
    record = new_record(event)
    for outcome, tasks in workload.array.unsuccessful.items() if workload.array else ():
        record["tasks"][outcome] = tasks.size
        record["failed_indexes" if outcome == "failed" else "cancelled_indexes"] = tasks.spans()
    for grant in (workload.grants or {}).values():
        ranks = grant.bundles_in("committed") if grant.shape.two_phase else [None]
        started = [0] if grant.shape.kind == "group" else grant.indexes_by_workload("started").get(workload.id, [])
        for rank in ranks if grant.ranks is None else sorted(grant.ranks):
            _open_runs(record, workload, grant, started, rank, grant.admitted_at)
    return record


def _add_span(spans: list[Span], span: Span) -> None:
    """Insert a span in order, and join it with a neighbour that it touches."""
    at = bisect_left(spans, span)
    spans.insert(at, span)
    for left in (at, at - 1):
        if 0 <= left < len(spans) - 1:
            (start, stop, step), (next_start, next_stop, next_step) = spans[left : left + 2]
            if stop == next_start and step == next_step == 1:
                spans[left : left + 2] = [[start, next_stop, 1]]


def _run_key(index: int, rank: int | None) -> str:
    return f"{index}/{rank or 0}"


def _open_runs(
    record: WorkloadRecord, workload: Workload, grant: Grant, indexes: list[int], rank: int | None, now: float
) -> None:
    placement = grant.placements[rank or 0] if grant.placements else None
    node = placement.node.name if placement else None
    indexes = [index for index in indexes if grant.tasks.get((workload.id, index)) != "void"]
    for index in indexes:
        attempt = workload.attempts_of(index).attempts + 1
        run: RunRecord = {"index": index, "attempt": attempt, "grant": grant.id, "node": node, "started_at": now}
        if rank is not None:
            run["rank"] = rank
        if placement and placement.devices:
            run["devices"] = placement.devices
        record["open_runs"][_run_key(index, rank)] = run
        if attempt > record["attempts"]:
            record["attempts"], record["nodes"] = attempt, []
    if indexes and record["started_at"] is None:
        record["started_at"] = now
    if indexes and node:
        _add_name(record["ran_on"], node)
        if "tasks" in record:
            record["nodes"] = record["ran_on"]
        else:
            _add_name(record["nodes"], node)


def _add_name(names: list[str], name: str) -> None:
    at = bisect_left(names, name)
    if names[at : at + 1] != [name]:
        names.insert(at, name)


def _close_runs(record: WorkloadRecord, keys: list[str], now: float) -> list[RunRecord]:
    open_runs, ended_runs = record["open_runs"], record["ended_runs"]
    closed = [open_runs.pop(key) for key in keys if key in open_runs]
    for run in closed:
        run["ended_at"] = now
    ended_runs += closed
    del ended_runs[: -max(RUNS_KEPT, len(record["submission"]["bundles"]))]
    return closed


def _task_started(record: WorkloadRecord, cluster: Cluster, event: log.TaskStarted) -> None:
    workload, grant = cluster.workloads[record["id"]], cluster.grants[event["grant"]]
    _open_runs(record, workload, grant, event["indexes"], event.get("rank"), event["time"])


def _task_finished(record: WorkloadRecord, cluster: Cluster, event: log.TaskFinished) -> None:
    rank, now = event.get("rank"), event["time"]
    keys = {_run_key(index, rank): index for index in event["indexes"]}
    unreported = [index for key, index in keys.items() if key not in record["open_runs"]]
    if unreported and event.get("ending") not in ("stopped", "node_fault"):
        # It failed before it started, as when its program is missing. That counts as a run too.
        _open_runs(record, cluster.workloads[record["id"]], cluster.grants[event["grant"]], unreported, rank, now)
    for run in _close_runs(record, list(keys), now):
        run["exit_code"] = event["exit_code"]
        if "ending" in event:
            run["ending"] = event["ending"]
    note_used(record, event)


def _bundles_committed(record: WorkloadRecord, cluster: Cluster, event: log.BundlesCommitted) -> None:
    if record["kind"] == "group":
        workload, grant = cluster.workloads[record["id"]], cluster.grants[event["grant"]]
        for number in event["bundles"]:
            _open_runs(record, workload, grant, [0], number, event["time"])
        record["nodes"] = sorted({placement.node.name for placement in grant.placements if placement})


def _bundles_returned(record: WorkloadRecord, event: log.BundlesReturned) -> None:
    if record["kind"] == "group":
        _close_runs(record, [_run_key(0, number) for number in event["bundles"]], event["time"])
        record["nodes"] = sorted({node for run in record["open_runs"].values() if (node := run["node"])})


def _grant_ended(record: WorkloadRecord, event: log.GrantEnded) -> None:
    keys = [key for key, run in record["open_runs"].items() if run["grant"] == event["grant"]]
    _close_runs(record, keys, event["time"])


def _grant_reinstated(record: WorkloadRecord, event: log.GrantReinstated) -> None:
    """Open again the run that was taken for lost."""
    index, node = event["index"], event["spots"][0]["node"]
    attempt = max(record["attempts"], 1)
    run: RunRecord = {
        "index": index,
        "attempt": attempt,
        "grant": event["grant"],
        "node": node,
        "started_at": event["admitted_at"],
    }
    for lost in [each for each in record["ended_runs"] if (each["grant"], each["index"]) == (event["grant"], index)]:
        record["ended_runs"].remove(lost)
        run["attempt"], run["started_at"] = lost["attempt"], lost["started_at"]
    if devices := event["spots"][0].get("devices"):
        run["devices"] = devices
    record["open_runs"][_run_key(index, None)], record["reason"] = run, None


def _task_ended(record: WorkloadRecord, event: log.TaskEnded) -> None:
    if "tasks" in record:
        _note_unsuccessful(record, tasks_ended_by(event), event)
        if len(record["submission"]["bundles"]) == 1:
            keys = [_run_key(index, None) for index in event["indexes"]]
        else:
            indexes = set(event["indexes"])
            keys = [key for key, run in record["open_runs"].items() if run["index"] in indexes]
        _close_runs(record, keys, event["time"])


def _note_unsuccessful(record: WorkloadRecord, tasks: TaskSet, event: log.TaskEnded | log.WorkloadEnded) -> None:
    record["tasks"][event["outcome"]] += tasks.size
    spans = record["failed_indexes"] if event["outcome"] == "failed" else record.setdefault("cancelled_indexes", [])
    for span in tasks.spans():
        _add_span(spans, span)
    endings = record.setdefault("task_endings", [])
    endings.append({"indexes": tasks.spans(), "exit_code": event["exit_code"], "reason": event.get("reason")})
    del endings[:-RUNS_KEPT]


def _ended(record: WorkloadRecord, cluster: Cluster, event: log.WorkloadEnded) -> None:
    record["state"], record["exit_code"], record["reason"] = event["outcome"], event["exit_code"], event.get("reason")
    record["ended_at"], record["ended_seq"] = event["time"], event["seq"]
    record.pop("shape", None)
    record.pop("waits", None)
    if record["open_runs"]:
        _close_runs(record, list(record["open_runs"]), event["time"])
    if "tasks" in record:
        if (workload := cluster.workloads[record["id"]]).unfinished:
            _note_unsuccessful(record, workload.unfinished_tasks(), event)
        _count_tasks(record, 0)
        record.pop("unfinished_indexes", None)
        record.pop("blocked_indexes", None)


def note(record: WorkloadRecord, cluster: Cluster, event: log.Event) -> None:
    """Change a record as an event about its workload says. What follows from the state alone is left to `refresh`."""
    match event["type"]:
        case "task.started":
            _task_started(record, cluster, event)
        case "task.finished":
            _task_finished(record, cluster, event)
        case "workload.ended":
            _ended(record, cluster, event)
        case "task.requeued":
            record["reason"] = event["reason"]
        case "task.ended":
            _task_ended(record, event)
        case "bundle.committed":
            _bundles_committed(record, cluster, event)
        case "bundle.returned":
            _bundles_returned(record, event)
        case "grant.reinstated":
            _grant_reinstated(record, event)
        case "grant.ended":
            _grant_ended(record, event)
        case "workload.cancelled" | "workload.requeued" | "workload.signalled":
            note_change(record, event)
        case "workload.updated":
            note_change(record, event)
            record["priority"] = event.get("priority", record["priority"])
            if "time_s" in event:
                record["submission"]["time_s"] = event["time_s"]
                for run in record["open_runs"].values():
                    run.pop("time_s", None)
        case "grant.renewed":
            [(_, index)] = cluster.grants[event["grant"]].tasks
            if renewed := record["open_runs"].get(_run_key(index, None)):
                renewed["time_s"] = event["time_s"]


def _count_tasks(record: WorkloadRecord, unfinished: int) -> None:
    tasks = record["tasks"]
    tasks["running"] = len({run["index"] for run in record["open_runs"].values()})
    tasks["pending"] = unfinished - tasks["running"]
    tasks["succeeded"] = tasks["total"] - unfinished - tasks["failed"] - tasks["cancelled"]


def refresh(record: WorkloadRecord, cluster: Cluster) -> None:
    """Set the fields that follow from an unfinished workload's state. One call covers any number of events."""
    workload = cluster.workloads[record["id"]]
    between_tasks = "tasks" in record and workload.granted and record["attempts"]
    record["state"] = "running" if record["open_runs"] or between_tasks else "pending"
    if "tasks" in record:
        _count_tasks(record, workload.unfinished)
        record["unfinished_indexes"] = workload.unfinished_tasks().spans()
        record["blocked_indexes"] = workload.blocked.spans() if workload.blocked else []
    record.pop("shape", None)
    record.pop("waits", None)
    if workload.turn:
        record["shape"] = shape_id(workload.shape.key)
    elif cluster.nodes.silent and (silence := silence_of(workload)):
        record["waits"] = {"reason": None, "text": silence}
    elif record["state"] == "pending" or (workload.on_hold and workload.waiting_tasks):
        record["waits"] = _own_wait(workload, cluster)


def shape_id(key: bytes) -> str:
    return blake2b(key, digest_size=8).hexdigest()


def _own_wait(workload: Workload, cluster: Cluster) -> Wait:
    """What a workload that isn't in its shape's line waits for."""
    match wait := next(own_waits(workload), None):
        case None:
            return {"reason": None, "text": "About to start."}
        case "hold" if workload.held_by_admin:
            return {"reason": REASON_OF[wait], "text": "It is held until an admin releases it.", "by_admin": True}
        case "hold":
            text = "It is held until it is released."
        case "dependency":
            others = sum(map(len, (workload.unmet or {}).values())) + bool(workload.after_futures) - 1
            first = next(awaited_texts(cluster, workload))
            text = f"Waits for {first}{f' and {others:,} more' if others else ''}."
        case "begin":
            text = begin_text(workload)
        case "throttle":
            text = f"It runs at most {workload.throttle} tasks at once."
        case "lost_bundles":
            text = "Waits for room for the bundles that it lost."
        case "exit_of_others":
            text = "Starts once the stopped work in its place has exited."
        case _:
            assert_never(wait)
    return {"reason": REASON_OF[wait], "text": text}
