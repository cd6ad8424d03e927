"""Records as Slurm shows jobs: each task of an array is a job, but those that wait may share a line."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from math import inf
from signal import SIGTERM
from typing import NamedTuple

from ..events.errors import Refused
from ..events.values.arrays import Span, parse_array, task_number
from ..projections.views.records import FINISHED, RunRecord, WorkloadRecord, runs_of
from ..projections.views.tasks import running_indexes, task_record, waiting_spans
from ..projections.views.text import indexes_text
from .command_line import comma_list

# Each of Slurm's states, and its abbreviation. No job here is ever in one of the second group, but tools ask for them.
STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "OUT_OF_MEMORY": "OOM",
} | {
    "SUSPENDED": "S",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "STOPPED": "ST",
    "RESIZING": "RS",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "RESV_DEL_HOLD": "RD",
}
ACTIVE_STATES = frozenset(("PENDING", "RUNNING"))
MIN_JOB_AGE_S = 300  # For how long squeue and scontrol still know a job that has ended.

_STATE_OF_RECORD = {"pending": "PENDING", "running": "RUNNING", "succeeded": "COMPLETED", "cancelled": "CANCELLED"}
_STATE_OF_ENDING = {"timeout": "TIMEOUT", "memory": "OUT_OF_MEMORY", "lost": "NODE_FAIL", "stopped": "PREEMPTED"}
_REASON_OF_STATE = {
    "FAILED": "NonZeroExitCode",
    "TIMEOUT": "TimeLimit",
    "OUT_OF_MEMORY": "OutOfMemory",
    "NODE_FAIL": "NodeDown",
}
_REASON_OF_WAIT = {
    "quota": "AssocGrpTRES",
    "nodes": "Resources",
    "group": "Resources",
    "order": "Priority",
    "dependency": "Dependency",
    "begin": "BeginTime",
    "held": "JobHeldUser",
}
_JOB_ID = re.compile(r"([0-9]{1,30})(?:_([0-9]{1,15}|\*|\[[-0-9,:%]+\]))?(?:\.(\w+))?")


class JobId(NamedTuple):
    """What `12`, `12_3`, `12_[3-5]` or `12.batch` names."""

    job: str
    spans: list[Span] | None = None  # None for all of its tasks.
    step: str | None = None


def parse_job_ids(written: str) -> list[JobId]:
    ids = []
    for each in re.findall(r"(?:\[[^]]*\]|[^,\s])+", written):
        if not (match := _JOB_ID.fullmatch(each)):
            raise Refused(f"Invalid job id: {each[:80]}")
        spans = None if match[2] in (None, "*") else parse_array(match[2].strip("[]"))[0]
        ids.append(JobId(str(int(match[1])), spans, match[3]))
    return ids


def parse_states(written: str) -> set[str]:
    by_name = {name: state for state, short in STATES.items() for name in (state, short)}
    names = comma_list(written.upper())
    if unknown := [name for name in names if name not in by_name and name != "ALL"]:
        raise Refused(f"Invalid job state specified: {unknown[0][:80]}. The states are {', '.join(STATES)}.")
    return set(STATES) if "ALL" in names else {by_name[name] for name in names}


class SlurmJob:
    """A job, a task of an array, or with `waiting`, those of an array's tasks that wait."""

    def __init__(self, record: WorkloadRecord, waiting: list[Span] | None = None) -> None:
        self.record, self.submission, self.waiting = record, record["submission"], waiting
        self.program = self.submission.get("program", {})
        self.labels = self.submission.get("labels", {})
        attempt = [run for run in runs_of(record) if run["attempt"] == record["attempts"]]
        self.runs = [] if record["state"] == "pending" else sorted(attempt, key=lambda run: run.get("rank", 0))
        self.state = _STATE_OF_RECORD.get(record["state"]) or self._failure()
        self.is_step = False  # Whether it stands for the job's `batch` step, to which sacct gives a line of its own.
        self.expected_start: float | None = None

    def _failure(self) -> str:
        """How it failed. Slurm cancels a job that can never start."""
        if not self.runs:
            return "CANCELLED" if self._is_stranded() else "FAILED"
        first = min(self.runs, key=lambda run: (run.get("ending") == "stopped", run.get("ending") != "lost"))
        return _STATE_OF_ENDING.get(first.get("ending", ""), "FAILED")

    def _is_stranded(self) -> bool:
        return self.record["state"] == "failed" and (self.record["reason"] or "").startswith("It was to run after")

    @property
    def indexes(self) -> str | None:
        if self.waiting is None:
            return str(self.record["index"]) if "index" in self.record else None
        return indexes_text(self.waiting) + (f"%{limit}" if (limit := self.submission.get("throttle")) else "")

    @property
    def id(self) -> str:
        if self.indexes is None:
            return self.record["id"]
        return f"{self.record['id']}_{f'[{self.indexes}]' if self.waiting else self.indexes}"

    @property
    def number(self) -> int:
        """Its id as a number, which each task of an array has one of its own."""
        return (
            task_number(self.record["id"], self.record["index"]) if "index" in self.record else int(self.record["id"])
        )

    @property
    def name(self) -> str:
        command = self.program.get("command") or [self.program.get("function") or self.record["kind"]]
        return self.labels.get("job-name") or self.record["name"] or command[0].rpartition("/")[2]

    @property
    def reason(self) -> str:
        if self.state == "FAILED" and any(run.get("ending") == "unstartable" for run in self.runs):
            return "JobLaunchFailure"
        if self.state != "PENDING":
            return "DependencyNeverSatisfied" if self._is_stranded() else _REASON_OF_STATE.get(self.state, "None")
        wait = self.record.get("waits")
        if wait and wait["reason"] in ("held", "dependency"):
            return "JobHeldAdmin" if wait.get("by_admin") else _REASON_OF_WAIT[wait["reason"]]
        if self.waiting and self.record["tasks"]["running"] >= self.submission.get("throttle", inf):
            return "JobArrayTaskLimit"
        return _REASON_OF_WAIT.get(wait["reason"] or "", "None") if wait else "None"

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(run["node"] for run in self.runs if run["node"]))

    @property
    def started_at(self) -> float | None:
        return min((run["started_at"] for run in self.runs), default=None)

    @property
    def is_stopped(self) -> bool:
        """Whether cohortq ended it as it ran."""
        return bool(self.runs) and self.state in ("CANCELLED", "TIMEOUT", "PREEMPTED")

    @property
    def exit_status(self) -> str:
        """Its exit code, and the signal that ended it."""
        if self.state == "FAILED":
            return f"{self.record['exit_code'] or 1}:0"
        if self.is_stopped:
            return f"0:{SIGTERM:d}"
        return "0:125" if self.state == "OUT_OF_MEMORY" else "0:0"

    def total(self, resource: str) -> int:
        return sum(bundle.get(resource, 0) for bundle in self.submission["bundles"])


def slurm_jobs(
    record: WorkloadRecord, states: Collection[str], spans: list[Span] | None = None, *, each_task: bool = False
) -> Iterator[SlurmJob]:
    """A record's jobs in these states, or only those with an index in `spans`.

    The tasks that wait are one job, unless `spans` or `each_task` is given.
    """
    if "tasks" not in record:
        jobs: Iterable[SlurmJob] = [] if spans else [SlurmJob(record)]
    elif spans:
        jobs = _tasks(record, _common(record["submission"]["array"], spans))
    else:
        waiting = waiting_spans(record) if "PENDING" in states else []
        ended = _indexes(record["submission"]["array"]) if set(states) - ACTIVE_STATES else []
        jobs = chain(
            (job for job in _tasks(record, ended) if job.record["state"] in FINISHED),
            _tasks(record, running_indexes(record)),
            _tasks(record, _indexes(waiting))
            if each_task or not waiting
            else [SlurmJob(record | {"state": "pending"}, waiting)],
        )
    return (job for job in jobs if job.state in states)


def _indexes(spans: list[Span]) -> Iterator[int]:
    return (index for span in spans for index in range(*span))


def _common(spans: list[Span], others: list[Span]) -> Iterator[int]:
    return (index for index in _indexes(others) if any(index in range(*span) for span in spans))


def _tasks(array: WorkloadRecord, indexes: Iterable[int]) -> Iterator[SlurmJob]:
    open_runs: defaultdict[int, dict[str, RunRecord]] = defaultdict(dict)  # So that no task looks through them all.
    for key, run in array["open_runs"].items():
        open_runs[run["index"]][key] = run
    for index in indexes:
        yield SlurmJob(task_record(array | {"open_runs": open_runs.get(index, {})}, index))
