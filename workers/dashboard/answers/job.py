"""The page of one job, or with `task`, of one task of an array."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, islice

from ....events.errors import Refused, unknown
from ....events.ids import WorkloadId
from ....events.moments import LATEST, When
from ....events.values.arrays import check_index
from ....projections.views.records import RunRecord, WorkloadRecord, runs_of
from ....projections.views.tasks import task_record
from ....projections.views.text import described
from ....projections.views.used import request_advice, used_lines
from ....projections.views.workloads import RUNS_KEPT
from ...access.history import History
from ...access.history.why import Why, why
from ...access.output import Attempt, OutputReader
from ...access.running_use import with_latest_use
from ..job_events import JobEvents
from ..job_replay import JobReplay
from ..query import Query

RUNS_SHOWN = 50
OUTPUT_BYTES = 64 << 10
_OUTPUT_PATIENCE_S = 2.0
_WHY_KEPT_S = 10  # A waiting job's answer has times in it, so it ages even while nothing is logged.


def show_job(query: Query) -> dict[str, object]:
    record, link = _task_or_job(query, _record(query)), query.source.link
    if link and query.moment.is_latest:
        record = with_latest_use(link, record)
    failed = chain.from_iterable(range(*span) for span in record.get("failed_indexes", ()))
    return described(record) | {
        "runs": [],
        "has_output": bool(link and record["kind"] != "group"),
        "first_failed": list(islice(failed, RUNS_SHOWN)),
        "use": dict(used_lines(record)),
        "advice": list(request_advice(record)),
    }


def explain_job(query: Query) -> Mapping[str, object]:
    record, moment, index = _record(query), query.moment, _index(query)
    job = record["id"] if index is None else f"{record['id']}[{index}]"
    if ended_seq := record["ended_seq"]:
        return _why(query.source.history, job, When(seq=ended_seq), record["submitted_at"])
    age = moment.seq, moment.time // _WHY_KEPT_S
    return _why(query.source.history, job, moment.when, (record["submitted_at"], age))


def list_runs(query: Query) -> dict[str, object]:
    """The runs that failed, then those that go on, and then the others, each with the latest first."""
    runs = sorted(_all_runs(query), key=lambda run: (not _has_failed(run), "ended_at" in run, -run["started_at"]))
    return {"runs": [{**run, "failed": _has_failed(run)} for run in runs[:RUNS_SHOWN]], "total": len(runs)}


def list_events(query: Query) -> Mapping[str, object]:
    record, when = _record(query), _until(query)
    events = _job_events(query.source.history, record["id"], _index(query), (record["submitted_at"], when))
    return events.until(When(seq=record["ended_seq"] or query.moment.seq))


def read_output(query: Query) -> dict[str, object]:
    """The end of what one run has written. `run` is its index, attempt and rank, joined by dashes."""
    if not (link := query.source.link):
        raise Refused("An export holds no output.")
    record = _record(query)
    for run in _all_runs(query):
        attempt = Attempt(record["id"], run["index"], run["attempt"], run.get("rank", 0))
        if run["node"] and query["run"] == "-".join(map(str, attempt[1:])):
            with OutputReader(link, _OUTPUT_PATIENCE_S, owner=record["submission"].get("owner")) as reader:
                out, err = reader.tail(run["node"], attempt, OUTPUT_BYTES)
            return {"stdout": out.decode(errors="replace"), "stderr": err.decode(errors="replace")}
    raise Refused(f"Job {record['id']} has no such run.")


# In these caches, `identity` only tells entries apart. It has the time of submission, as a failover can reuse an id.


@lru_cache(16)
def _why(history: History, job: str, when: When, identity: object) -> Why:
    return why(history, job, when)


@lru_cache(16)
def _job_events(history: History, workload_id: str, index: int | None, identity: object) -> JobEvents:
    return JobEvents(history, workload_id, index)


@lru_cache(4)
def _job_replay(history: History, workload_id: WorkloadId, identity: object) -> JobReplay:
    return JobReplay(history, workload_id)


def _until(query: Query) -> When:
    return LATEST if query.moment.is_latest else When(seq=query.moment.seq)


def _record(query: Query) -> WorkloadRecord:
    """The job's record in the views, or if that may lack something that the page shows, the one in the log."""
    job, moment = query["job"], query.moment
    with query.source.jobs(moment) as jobs:
        record = jobs.find(job)
    if record and (record["ended_seq"] or moment.is_latest):
        return record
    if replayed := _replayed(query, record["id"] if record else job):
        return replayed
    if record:
        return record
    raise unknown("job", job, ()) if moment.is_latest else Refused(f"Job {job} is not known at this moment.")


def _replayed(query: Query, job: str) -> WorkloadRecord | None:
    """The record of the job with this id, with all its runs, if the log has its submission by the moment."""
    history, until = query.source.history, _until(query)
    if not (job.isdecimal() and len(job) < 18 and history.origin_seq() < int(job) <= query.moment.seq):
        return None
    event = next(history.events(int(job) - 1))
    if event["type"] != "workload.submitted":
        return None
    return _job_replay(history, event["workload"], (event["time"], until)).until(When(seq=query.moment.seq))


def _with_all_runs(query: Query, record: WorkloadRecord) -> WorkloadRecord:
    return (len(record["ended_runs"]) >= RUNS_KEPT and _replayed(query, record["id"])) or record


def _all_runs(query: Query) -> list[RunRecord]:
    return runs_of(_task_or_job(query, _with_all_runs(query, _record(query))))


def _task_or_job(query: Query, record: WorkloadRecord) -> WorkloadRecord:
    if (index := _index(query)) is None:
        return record
    check_index(record["name"] or f"job {record['id']}", record["submission"].get("array"), index)
    return task_record(_with_all_runs(query, record), index)


def _index(query: Query) -> int | None:
    return None if (task := query.number("task")) is None else int(task)


def _has_failed(run: RunRecord) -> bool:
    return run.get("ending") != "stopped" and bool(run.get("exit_code") or "ending" in run)
