"""A pipeline that is run again: which stages failed because of a job, and what each rerun has to wait for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...events.log import Condition, LoggedDependency, dependencies_of
from ...projections.state.task_sets import TaskSet
from ...projections.views.records import FINISHED, UNFINISHED, WorkloadRecord
from ...projections.views.tasks import task_record
from .views import Views

_FIELD_OF: dict[Condition, str] = {
    "succeeded": "after",
    "ended": "after_any",
    "failed": "after_failure",
    "started": "after_start",
}


class StageToRerun(NamedTuple):
    """A job, and those of its tasks that are to run again. A job that is no array has the one task 0."""

    record: WorkloadRecord
    tasks: TaskSet


class Successor(NamedTuple):
    """The job that a rerun waits for in the place of an earlier one."""

    id: str
    tasks: TaskSet


def all_tasks(record: WorkloadRecord) -> TaskSet:
    return TaskSet.of_spans(record["submission"].get("array", [[0, 1, 1]]))


def failed_tasks(record: WorkloadRecord) -> TaskSet:
    return TaskSet.of_spans(record.get("failed_indexes", [[0, 1, 1]] * (record["state"] == "failed")))


def _unsuccessful_tasks(record: WorkloadRecord) -> TaskSet:
    if "tasks" not in record:
        return all_tasks(record) if record["state"] in ("failed", "cancelled") else TaskSet()
    tasks = failed_tasks(record)
    tasks.add(TaskSet.of_spans(record.get("cancelled_indexes", [])))
    return tasks


def later_jobs(views: Views, record: WorkloadRecord) -> list[WorkloadRecord]:
    """The jobs of the same user that may have failed because of this one, oldest first."""
    ids, _ = views.ids(("failed", *UNFINISHED), user=record["user"])
    return views.records([each for each in reversed(ids) if int(each) > int(record["id"])])


def stages_failed_by(first: StageToRerun, later: list[WorkloadRecord]) -> list[StageToRerun]:
    """The commands among `later` that failed because a stage's tasks didn't succeed, directly or through others."""
    stages = {first.record["id"]: first}
    for record in later:
        tasks = TaskSet()
        for dependency in dependencies_of(record["submission"]) if record["kind"] == "command" else ():
            if dependency["until"] == "succeeded" and (cause := stages.get(dependency["workload"])):
                more = _failed_on(record, dependency, cause)
                more.cut(tasks)
                tasks.add(more)
        if tasks:
            stages[record["id"]] = StageToRerun(record, tasks)
    return list(stages.values())[1:]


def _failed_on(record: WorkloadRecord, dependency: LoggedDependency, cause: StageToRerun) -> TaskSet:
    """A job's tasks that failed on one dependency, which a rerun of the stage `cause` can meet."""
    failed, made_up = failed_tasks(record), _unsuccessful_tasks(cause.record).within(cause.tasks)
    if "each" in dependency:
        return failed.within(made_up)
    if "index" in dependency:
        can_be_met = made_up.holds(dependency["index"])
    else:
        can_be_met = bool(made_up) and failed_tasks(cause.record).first_missing_from(cause.tasks) is None
    if not can_be_met:
        return TaskSet()
    return failed.within(TaskSet.of([dependency["for_index"]])) if "for_index" in dependency else failed


def rerun_waits(views: Views, stage: StageToRerun, reruns: Mapping[str, Successor]) -> dict[str, Any]:
    """The fields that have a stage's rerun wait. `reruns` has the stages that were submitted again before it.

    It waits for those, and for the latest job of the same name as any other that it still needs.
    """
    dependencies = dependencies_of(stage.record["submission"])
    earlier = {each["id"]: each for each in views.records(list({each["workload"] for each in dependencies}))}
    fields: dict[str, Any] = {}
    for dependency in dependencies:
        awaited, own = earlier.get(dependency["workload"]), dependency.get("for_index")
        if awaited is None or (own is not None and not stage.tasks.holds(own)):
            continue
        if successor := reruns.get(awaited["id"]) or _still_needed(views, stage, dependency, awaited):
            job, field = successor.id, _FIELD_OF[dependency["until"]]
            if "each" in dependency and stage.tasks.first_missing_from(successor.tasks) is None:
                field = "after_each"  # Otherwise only some tasks were run again, and it waits for all of those.
            elif "index" in dependency:
                job = f"{job if successor.tasks.holds(dependency['index']) else awaited['id']}[{dependency['index']}]"
            if own is None:
                fields.setdefault(field, []).append(job)
            else:
                fields.setdefault("after_by_index", {}).setdefault(str(own), []).append(job)
    return fields


def _still_needed(
    views: Views, stage: StageToRerun, dependency: LoggedDependency, awaited: WorkloadRecord
) -> Successor | None:
    """What a stage must wait for in the place of a job that isn't run again with it, unless that has done its part."""
    state = task_record(awaited, dependency.get("index"))["state"]
    if "each" in dependency:
        is_needed = bool(stage.tasks.within(_unsuccessful_tasks(awaited)))
    else:
        is_needed = dependency["until"] == "succeeded" and state in ("failed", "cancelled")
    if is_needed and awaited["name"]:
        awaited = views.find(awaited["name"], awaited["user"]) or awaited
    return Successor(awaited["id"], all_tasks(awaited)) if is_needed or state not in FINISHED else None
