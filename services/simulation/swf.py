"""Traces in the Standard Workload Format, played on one pool of processors."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from statistics import fmean, median
from typing import NamedTuple, NotRequired, TypedDict

from ...events import limits
from ...events.errors import Refused
from ...events.quota_specs import QueueStrategy
from ...projections.snapshot import copy_of_unfinished
from ...projections.state.workloads import Workload
from ..forecast.playing import forecast
from .cluster import VirtualCluster
from .nodes import Run

SLOWDOWN_BOUND_S = 10
MOST_PROCESSORS = 1 << 32

_QUEUE = "trace"
_FIELDS = {
    1: "job number",
    2: "submit time",
    4: "run time",
    5: "processors allocated",
    8: "processors requested",
    9: "time requested",
    12: "user",
}
_LEAST_FIELDS = 9
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]{0,15})?")


class Job(NamedTuple):
    number: int
    submit_s: float
    run_s: float
    processors: int
    limit_s: float | None
    user: int | None = None


@dataclass(slots=True)
class Trace:
    processors: int
    jobs: list[Job] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # The number of jobs, by the reason.


class Figures(TypedDict):
    strategy: QueueStrategy
    jobs: int
    processors: int
    mean_bounded_slowdown: float
    mean_wait_s: float
    worst_wait_s: float
    utilisation: float  # From 0 to 1, between the first submission and the last end.
    starts: dict[str, float]
    forecasts: NotRequired[dict[str, float]]  # The start that was expected at a job's submission.
    median_forecast_error_s: NotRequired[float | None]


def looks_like_trace(text: str) -> bool:
    return re.match(r"\s*(;|[0-9]+[ \t]+-?[0-9])", text) is not None


def parse_trace(text: str, source: str) -> Trace:
    trace, numbers = Trace(_machine_size(text, source)), set()
    for line, written in enumerate(text.split("\n"), 1):
        if words := written.partition(";")[0].split():
            job = _job(words, f"{source}, line {line}")
            if why := _unplayable(job, trace.processors):
                trace.left_out[why] += 1
            elif job.number in numbers:
                raise Refused(f"{source}, line {line}: job {job.number} is listed twice.")
            else:
                numbers.add(job.number)
                trace.jobs.append(job)
    if not trace.jobs:
        raise Refused(" ".join([f"{source} has no job to play.", *left_out_notices(trace)]))
    return trace


def left_out_notices(trace: Trace) -> list[str]:
    return [f"Jobs left out as they {why}: {jobs:,}." for why, jobs in trace.left_out.items()]


def _machine_size(text: str, source: str) -> int:
    """The header's `MaxProcs`, or else its `MaxNodes`, which is all that some traces of one processor a node give."""
    for key in "MaxProcs", "MaxNodes":
        size = re.search(rf";\s*{key}\s*:\s*(\S+)", text, re.IGNORECASE)
        if size and size[1] not in ("-1", "0", ";"):
            if not re.fullmatch(r"0*[1-9][0-9]{0,9}", size[1]) or int(size[1]) > MOST_PROCESSORS:
                raise Refused(f"{source}: {key} is {size[1][:40]!r}. Write a whole number up to {MOST_PROCESSORS}.")
            return int(size[1])
    raise Refused(f"{source} doesn't say how large the machine is. Add a line such as `; MaxProcs: 128`.")


def _job(words: list[str], where: str) -> Job:
    """Read one line of a trace. The format writes -1 for a value that is unknown."""
    if len(words) < _LEAST_FIELDS:
        raise Refused(
            f"{where}: a job needs at least {_LEAST_FIELDS} fields with spaces between, and has {len(words)}."
        )

    def number(position: int) -> float:
        word = words[position - 1]
        if not _NUMBER.fullmatch(word):
            raise Refused(f"{where}: field {position} ({_FIELDS[position]}) is {word[:40]!r}, which is not a number.")
        value = float(word)
        return int(value) if value.is_integer() else value

    def whole(position: int) -> int:
        if not isinstance(value := number(position), int):
            raise Refused(f"{where}: field {position} ({_FIELDS[position]}) is {value}, which is not whole.")
        return value

    job_number, submit_s, run_s, requested, limit_s = whole(1), number(2), number(4), whole(8), number(9)
    processors = requested if requested > 0 else whole(5)
    if limit_s > limits.DURATION_S:
        raise Refused(f"{where}: field 9 ({_FIELDS[9]}) is longer than the limit of 100 years.")
    user = whole(12) if len(words) >= 12 and number(12) >= 0 else None
    if limit_s <= 0:
        return Job(job_number, submit_s, run_s, processors, None, user)
    return Job(job_number, submit_s, min(run_s, limit_s), processors, limit_s, user)


def without_limits(trace: Trace) -> Trace:
    """The same jobs with the same run times, as if none had been given a time limit."""
    return replace(trace, jobs=[job._replace(limit_s=None) for job in trace.jobs])


def _unplayable(job: Job, processors: int) -> str | None:
    """Why a job is left out, or None if it can be played."""
    if job.run_s <= 0:
        return "have no run time"
    if job.submit_s < 0:
        return "have no submit time"
    if job.processors <= 0:
        return "request no processors"
    return "request more processors than the machine has" if job.processors > processors else None


def play_trace(trace: Trace, strategy: QueueStrategy, forecast_every: int | None = None) -> Figures:
    """With `forecast_every` at N, every Nth job that has to wait gets a forecast as it is submitted."""
    jobs = {f"job-{job.number}": job for job in sorted(trace.jobs, key=lambda job: job.submit_s)}
    starts: dict[Job, float] = {}
    forecasts: dict[Job, float] = {}
    waits = count(1)

    def run_of(workload: Workload, index: int) -> Run:
        job = jobs[workload.label]
        starts[job] = virtual.now
        return Run(job.run_s)

    virtual = VirtualCluster(run_of=run_of)
    queue = {"quota": {"cpu": trace.processors}, "strategy": strategy}
    virtual.publish({"type": "quotas.applied", "queues": {_QUEUE: queue}})
    for submit_s, arrivals in groupby(jobs.items(), key=lambda item: item[1].submit_s):
        virtual.advance(submit_s)
        receipts = virtual.publish(*(_submission(name, job) for name, job in arrivals))
        if forecast_every:
            waiting = (
                each for each in (virtual.cluster.workloads[r["workload"]] for r in receipts) if not each.granted
            )
            if asked := {each.id: jobs[each.label] for each in waiting if next(waits) % forecast_every == 0}:
                expected = forecast(copy_of_unfinished(virtual.cluster), submit_s, asked)["starts"]
                forecasts |= {job: expected[each] for each, job in asked.items() if each in expected}
    virtual.advance()
    figures = _figures(trace, strategy, starts)
    if forecast_every:
        errors_s = [abs(start - starts[job]) for job, start in forecasts.items()]
        figures["forecasts"] = {str(job.number): start for job, start in forecasts.items()}
        figures["median_forecast_error_s"] = median(errors_s) if errors_s else None
    return figures


def _submission(name: str, job: Job) -> dict[str, object]:
    return {
        "type": "workload.submitted",
        "name": name,
        "queue": _QUEUE,
        "external": True,
        "resources": {"cpu": job.processors},
        "time": job.limit_s,
        "user": None if job.user is None else f"user-{job.user}",
    }


def _figures(trace: Trace, strategy: QueueStrategy, starts: dict[Job, float]) -> Figures:
    waits = {job: starts[job] - job.submit_s for job in trace.jobs}
    span_s = max(starts[job] + job.run_s for job in trace.jobs) - min(job.submit_s for job in trace.jobs)
    slowdowns = ((wait + job.run_s) / max(job.run_s, SLOWDOWN_BOUND_S) for job, wait in waits.items())
    busy_s = sum(job.run_s * job.processors for job in trace.jobs) / trace.processors
    return {
        "strategy": strategy,
        "jobs": len(trace.jobs),
        "processors": trace.processors,
        "mean_bounded_slowdown": fmean(max(1, slowdown) for slowdown in slowdowns),
        "mean_wait_s": fmean(waits.values()),
        "worst_wait_s": max(waits.values()),
        "utilisation": busy_s / max(span_s, busy_s),
        "starts": {str(job.number): starts[job] for job in trace.jobs},
    }
