"""Records as text for stdout, for the live views and for `replay`."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from operator import itemgetter

from ...events.log import dependencies_of
from ...events.moments import format_time
from ...events.quota_specs import DEFAULT_FLAVOR
from ...events.values.amounts import GPU, MILLI, format_amount, format_amounts, is_size
from ...events.values.durations import format_duration
from ...projections.views.records import (
    FINISHED,
    ChangeRecord,
    NodeRecord,
    QueueRecord,
    RunRecord,
    WorkloadRecord,
    runs_of,
)
from ...projections.views.text import (
    clauses,
    dependency_text,
    indexes_text,
    labels_text,
    unhandled_warning,
    window_text,
)
from ...projections.views.used import used_lines
from ...services.forecast.estimates import StartEstimate
from .tables import fields, table

_NAMES_SHOWN = 3
_RUNS_SHOWN = 20
_COMMAND_SHOWN = 60


def jobs_table(
    records: Iterable[WorkloadRecord], now: float, estimates: Mapping[str, StartEstimate] | None = None
) -> str:
    rows = (
        (
            *(each["id"], _label(each), each["user"], each["queue"], each["state"], _elapsed(each, now)),
            *(_time_left(each, now), _gpus(each), each["priority"]),
            *(_start(estimates[each["id"]]) if estimates else ()),
            _detail(each),
        )
        for each in records
    )
    start = ("PLACE", "EXPECTED START") if estimates else ()
    optional = ("LEFT", "GPUS", "PRIORITY")
    return table(("ID", "NAME", "USER", "QUEUE", "STATE", "TIME", *optional, *start, "DETAIL"), rows, optional)


def _start(estimate: StartEstimate) -> tuple[int | None, str | None]:
    start, is_waiting = estimate["expected_start"], estimate["estimate"] is not None
    return estimate["place_in_line"], format_time(start) if start is not None else "unknown" if is_waiting else None


def _time_left(record: WorkloadRecord, now: float) -> str | None:
    """Until its first running task reaches the time limit. Of a job that waits, that is the whole limit."""
    if record["state"] in FINISHED or not (time_s := record["submission"].get("time_s")):
        return None
    return format_duration(max(0, round(min(_ends_by_limit(record, time_s), default=now + time_s) - now)))


def _ends_by_limit(record: WorkloadRecord, time_s: float) -> list[float]:
    """When each running task reaches the job's limit, or the one to which it was renewed."""
    return [run["started_at"] + run.get("time_s", time_s) for run in record["open_runs"].values()]


def _gpus(record: WorkloadRecord) -> str | None:
    """What each of its tasks asks for, on all nodes together."""
    asked = sum(bundle.get(GPU, 0) for bundle in record["submission"]["bundles"])
    return format_amount(GPU, asked) if asked else None


def _command(record: WorkloadRecord) -> str | None:
    return shlex.join(record["submission"].get("program", {}).get("command", ())) or None


def _function(record: WorkloadRecord) -> str | None:
    return record["submission"].get("program", {}).get("function")


def _label(record: WorkloadRecord) -> str:
    if record["kind"] == "rq" and _function(record):  # Its name is its id in RQ, which says little.
        return f"{record['name']} ({_function(record)})"
    if record["name"]:
        return record["name"]
    command = _command(record) or _function(record) or f"({record['kind']})"
    return command if len(command) <= _COMMAND_SHOWN else command[: _COMMAND_SHOWN - 1] + "…"


def _elapsed(record: WorkloadRecord, now: float) -> str:
    """How long it has run, or if it never started, waited."""
    since = record["submitted_at"] if record["started_at"] is None else record["started_at"]
    return format_duration(max(0, (now if record["ended_at"] is None else record["ended_at"]) - since))


def _detail(record: WorkloadRecord) -> str:
    parts = [_tasks(record)] if record["attempts"] else []
    if record["state"] == "pending":
        parts.append(_wait(record))
    elif record["state"] == "running":
        parts.append(f"on {first_names(record['nodes'])}" if record["nodes"] else None)
        if (wait := record.get("waits")) and not wait["reason"]:
            parts.append(wait["text"])
    elif record["state"] != "succeeded":
        parts.append(record["reason"] or (f"exit code {record['exit_code']}" if record["exit_code"] else None))
    return clauses(parts)


def _files(record: WorkloadRecord) -> dict[str, str | None]:
    files = record["submission"].get("program", {}).get("files")
    return {"output": files["output"], "error": files["error"]} if files else {}


def _wait(record: WorkloadRecord) -> str | None:
    wait = record.get("waits")
    return ": ".join(filter(None, (wait["reason"], wait["text"]))) if wait else None


def first_names(names: Sequence[str]) -> str:
    others = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + others


def _tasks(record: WorkloadRecord) -> str | None:
    if not (tasks := record.get("tasks")):
        return None
    others = "".join(f", {tasks[state]:,} {state}" for state in ("failed", "cancelled", "running") if tasks[state])
    return f"{tasks['succeeded']:,} of {tasks['total']:,} succeeded{others}"


def job_details(record: WorkloadRecord, now: float) -> str:
    submission = record["submission"]
    bundles = submission["bundles"]
    alike = len(bundles) > 1 and bundles.count(bundles[0]) == len(bundles)
    asks = f"{len(bundles)} times {format_amounts(bundles[0])}" if alike else "; ".join(map(format_amounts, bundles))
    details = fields(
        {
            "id": record["id"],
            "name": record["name"],
            "index": record.get("index"),
            "kind": None if record["kind"] == "command" else record["kind"],
            "state": record["state"],
            "waits": _wait(record),
            "last stop" if record["state"] == "running" else "reason": record["reason"] or unhandled_warning(record),
            "exit code": record["exit_code"],
            "tasks": _tasks(record),
            "failed": indexes_text(record.get("failed_indexes", [])) or None,
            "command": _command(record),
            "function": _function(record),
            "directory": submission.get("program", {}).get("chdir"),
            **_files(record),
            "labels": labels_text(submission.get("labels", {})) or None,
            "user": record["user"],
            "queue": record["queue"],
            "priority": record["priority"],
            "resources": asks,
            **dict(used_lines(record)),
            "time limit": _time_limit(record),
            "signal": _warning(record),
            "lost after": format_duration(submission["lost_after_s"]) if "lost_after_s" in submission else None,
            "after": ", ".join(map(dependency_text, dependencies_of(submission))) or None,
            "begin": _moment(submission.get("begin_at")),
            "nodes": ", ".join(record["nodes"]) or None,
            "attempts": record["attempts"],
            "submitted": _moment(record["submitted_at"]),
            "changes": "; ".join(map(_change, record.get("changes", ()))) or None,
            "started": _moment(record["started_at"]),
            "ended": _moment(record["ended_at"]),
        }.items()
    )
    if len(runs := runs_of(record)) < 2:
        return details
    latest = sorted(runs[-_RUNS_SHOWN:], key=lambda run: (run["index"], run["attempt"], run.get("rank", 0)))
    rows = (_run_row(run, now) for run in latest)
    heading = f"The latest {_RUNS_SHOWN} runs:\n" * (len(runs) >= _RUNS_SHOWN)
    return f"{details}\n\n{heading}" + table(
        ("INDEX", "ATTEMPT", "RANK", "NODE", "GPUS", "STARTED", "TIME", "EXIT"), rows
    )


def _change(change: ChangeRecord) -> str:
    by = f" by {change['sender']}" if change["sender"] else ""
    return f"{change['what']}{by} at {_moment(change['time'])}"


def _time_limit(record: WorkloadRecord) -> str | None:
    """A job's limit, and while it runs, when the first of its tasks reaches that."""
    if not (time_s := record["submission"].get("time_s")):
        return None
    ends = _ends_by_limit(record, time_s)
    return format_duration(time_s, exact=True) + (f", which it reaches at {_moment(min(ends))}" if ends else "")


def _warning(record: WorkloadRecord) -> str | None:
    if not (warning := record["submission"].get("program", {}).get("signal")):
        return None
    before = f"{format_duration(warning['before_s'])} before its time limit, and " * ("time_s" in record["submission"])
    return f"{warning['name']}, {before}when it is preempted or drained"


def _run_row(run: RunRecord, now: float) -> Sequence[object]:
    devices = ",".join(map(str, run.get("devices", ())))
    took = format_duration(max(0, run.get("ended_at", now) - run["started_at"]))
    end = run.get("ending", run.get("exit_code"))
    return run["index"], run["attempt"], run.get("rank"), run["node"], devices, _moment(run["started_at"]), took, end


def _moment(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds).isoformat(" ", "seconds")


def _amount(resource: str, units: float | None) -> str | None:
    return None if units is None else format_amount(resource, round(units if is_size(resource) else units * MILLI))


def nodes_table(nodes: Iterable[NodeRecord]) -> str:
    rows = (
        (
            node["name"],
            node["state"],
            node["running"],
            *(_free(node, resource) for resource in ("cpu", "memory", GPU)),
            clauses(_node_notes(node)),
        )
        for node in nodes
    )
    return table(("NAME", "STATE", "JOBS", "CPU FREE", "MEMORY FREE", "GPU FREE", "DETAIL"), rows)


def _free(node: NodeRecord, resource: str) -> str | None:
    if node["state"] == "dead" or not node["capacity"].get(resource):
        return None
    return f"{_amount(resource, node['free'][resource])} of {_amount(resource, node['capacity'][resource])}"


def _node_notes(node: NodeRecord) -> Iterator[str]:
    if "silent_since" in node:
        yield f"Silent since {_moment(node['silent_since'])}"
        awaited = sorted(node["awaited"].items(), key=itemgetter(1))
        if awaited:
            yield f"awaited: {first_names([f'job {job} until {_moment(until)}' for job, until in awaited])}"
    if node["reason"]:
        yield node["reason"]
    yield from map(window_text, node.get("maintenance", ()))
    if "only_for" in node:
        yield f"Only for {node['only_for']}, as its worker isn't root"
    if "missing_accounts" in node:
        yield f"Can't find the Unix account of {first_names(node['missing_accounts'])}"
    if "gpu_fault" in node:
        yield node["gpu_fault"]
    if occupied := [str(gpu["device"]) for gpu in node["gpus"] if gpu["occupied"]]:
        yield f"GPU {', '.join(occupied)} occupied by other processes"
    for resource in node["capacity"]:
        if resource not in ("cpu", "memory", GPU) and (free := _free(node, resource)):
            yield f"{free} {resource} free"
    yield from (f"{key}={value}" for key, value in node["labels"].items())
    yield from (f"taint {taint['key']}={taint['value']}:{taint['effect']}" for taint in node["taints"])


def queues_table(queues: Iterable[QueueRecord]) -> str:
    headers = ("NAME", "COHORT", "STRATEGY", "PENDING", "RUNNING", "RESOURCE", "QUOTA", "USED", "BORROWED", "LENT")
    return table(headers, (row for queue in queues for row in _queue_rows(queue)))


def _queue_rows(queue: QueueRecord) -> Iterator[Sequence[object]]:
    """A row for each of a queue's quotas. Only the first names the queue."""
    name = f"{queue['name']} ({queue['inactive']})" if queue["inactive"] else queue["name"]
    head: Sequence[object] = (name, queue["cohort"], queue["strategy"], queue["pending"], queue["running"])
    quotas = [use for use in queue["quotas"] if use["nominal"] or use["used"]]
    if not quotas:
        yield (*head, *[None] * 5)
    for use in quotas:
        resource = use["resource"]
        label = resource if use["flavor"] == DEFAULT_FLAVOR else f"{resource} ({use['flavor']})"
        amounts = (_amount(resource, units) for units in (use["used"], use["borrowed"], use["lent"]))
        yield (*head, label, _amount(resource, use["nominal"]) or "no limit", *amounts)
        head = (" ",) * len(head)
