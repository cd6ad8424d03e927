"""Checking what a submission is to wait for, and writing it as the log holds it."""

from collections.abc import Callable, Collection, Iterator

from ...events import limits, log
from ...events.errors import Refused, refusals_about
from ...events.ids import WorkloadId
from ...events.moments import parse_time_ahead
from ...events.requests import Submit
from ...events.values.arrays import check_index
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.task_sets import TaskSet

FindTask = Callable[[str], tuple[WorkloadId, int | None]]  # From a JOB to its id, and its index if it is one task.

_JUST_NOW_S = 60  # `now` is read on the sender's clock, and a request takes a while to arrive.


def add_waits(cluster: Cluster, now: float, fact: log.WorkloadSubmitted, request: Submit, find: FindTask) -> None:
    """Add a submission's dependencies, and its time to begin."""
    after: dict[WorkloadId, None] = {}
    others: list[log.LoggedDependency] = []
    for dependency in _dependencies(cluster, fact, request, find):
        if dependency == {"workload": dependency["workload"], "until": "succeeded"}:
            after[dependency["workload"]] = None
        else:
            others.append(dependency)
    if after:
        fact["after"] = list(after)
    if others:
        fact["dependencies"] = others
    if request.after_futures:
        if request.detached or not request.client:
            raise Refused("after_futures: only its client can end that wait, so it needs one, and can't be detached.")
        fact["after_futures"] = request.after_futures
    if request.begin is not None:
        with refusals_about("begin"):
            fact["begin_at"] = parse_time_ahead(request.begin, now)


def _dependencies(
    cluster: Cluster, fact: log.WorkloadSubmitted, request: Submit, find: FindTask
) -> Iterator[log.LoggedDependency]:
    by_condition: dict[log.Condition, list[str] | None] = {
        "succeeded": request.after,
        "ended": request.after_any,
        "failed": request.after_failure,
        "started": request.after_start,
    }
    for until, jobs in by_condition.items():
        yield from (_on(*find(job), until) for job in dict.fromkeys(jobs or ()))
    for job in dict.fromkeys(request.after_each or ()):
        with refusals_about("after_each"):
            yield _on_each(cluster, fact, job, *find(job))
    tasks = TaskSet.of_spans(fact.get("array", ())) if request.after_by_index else TaskSet()
    for index, jobs in (request.after_by_index or {}).items():
        with refusals_about("after_by_index"):
            if not tasks.holds(index):
                check_index("this job", fact.get("array"), index)
            for job in dict.fromkeys(jobs):
                awaited = _own_task(fact, tasks, job, index) if job.startswith("[") else find(job)
                yield _on(*awaited, "succeeded") | {"for_index": index}
    if request.singleton:
        with refusals_about("singleton"):
            yield from (_on(namesake, None, "ended") for namesake in _namesakes(cluster, fact))


def _on(workload_id: WorkloadId, index: int | None, until: log.Condition) -> log.LoggedDependency:
    dependency: log.LoggedDependency = {"workload": workload_id, "until": until}
    return dependency if index is None else {**dependency, "index": index}


def _own_task(fact: log.WorkloadSubmitted, tasks: TaskSet, written: str, waiter: int) -> tuple[WorkloadId, int]:
    """A task of the same array, written as [3]. It must have a lower index, so that no tasks wait in a circle."""
    digits = written[1:].removesuffix("]")
    if not (written.endswith("]") and digits.isdecimal() and int(digits) < waiter and tasks.holds(int(digits))):
        raise Refused(f"task {waiter} can't run after {written}. Of its own array, it can name the tasks before it.")
    return fact["workload"], int(digits)


def _on_each(
    cluster: Cluster, fact: log.WorkloadSubmitted, job: str, workload_id: WorkloadId, index: int | None
) -> log.LoggedDependency:
    if index is not None or (array := cluster.array_of(workload_id)) is None:
        raise Refused(f"{job} is not an array. To run after it, use --after.")
    if "array" not in fact:
        raise Refused(f"only an array can follow {job} task by task. Give it --array, or use --after.")
    if (missing := TaskSet.of_spans(fact["array"]).first_missing_from(TaskSet.of_spans(array.spans))) is not None:
        raise Refused(f"{job} has no task {missing} for this job's task {missing} to run after.")
    return {"workload": workload_id, "until": "succeeded", "each": True}


def _namesakes(cluster: Cluster, fact: log.WorkloadSubmitted) -> Collection[WorkloadId]:
    """The unfinished jobs that have a submission's name and user."""
    if "name" not in fact:
        raise Refused("it waits for jobs of the same name, so give it a --name.")
    found = cluster.namesakes(name := fact["name"], fact.get("user"))
    if len(found) > limits.NAMESAKES_OF_SINGLETON:
        raise Refused(
            f"{len(found):,} jobs named {name!r} are unfinished, and the limit is {limits.NAMESAKES_OF_SINGLETON:,}. "
            "Use --after-any with the last of them."
        )
    return found


def late_begin_notice(fact: log.WorkloadSubmitted, now: float) -> str | None:
    """What to tell the user if the time to begin has passed, as its date may be mistyped."""
    if (ago_s := now - fact["begin_at"]) < _JUST_NOW_S:
        return None
    return f"Its time to begin passed {format_duration(round(ago_s))} ago, so it may start at once."
