"""Running a job again."""

import click

from ...events.errors import Refused
from ...events.log import WorkloadSubmitted
from ...events.quota_specs import Toleration
from ...events.signals import format_signal
from ...events.values.amounts import all_in_units
from ...projections.state.task_sets import TaskSet
from ...projections.views.records import FINISHED
from ...projections.views.text import indexes_text
from ...workers.access.stages import (
    StageToRerun,
    Successor,
    all_tasks,
    failed_tasks,
    later_jobs,
    rerun_waits,
    stages_failed_by,
)
from ...workers.access.views import Views
from ..jobspec.rerun_environment import check_may_rerun, environment_of_rerun
from ..jobspec.stored_scripts import script_of
from ..options import given_cluster, json_option, url_option
from ..render.following import label
from ..render.records import first_names
from ..render.terminal import notice, say, say_json
from ..requests import RawEvent, demand

_KEPT = ("name", "labels", "strategy", "selector", "affinity", "bundle", "each", "throttle", "retries", "restarts")


@click.command()
@click.argument("job")
@click.option("--failed", is_flag=True, help="Only the tasks that failed, under the same indexes.")
@click.option("--downstream", is_flag=True, help="Also the jobs and tasks that failed because of it.")
@url_option
@json_option
def rerun(job: str, failed: bool, downstream: bool, as_json: bool) -> None:
    """Submit an ended JOB or task again, with its name, flags, directory and environment, and print the new id.

    Example: cohortq rerun --failed --downstream sweep
    """
    views = Views(given_cluster())
    first = _first_stage(views, job, failed)
    later = [] if first.record["state"] == "succeeded" else later_jobs(views, first.record)
    others = stages_failed_by(first, later)
    # All are read before any is sent, so that a pipeline isn't left half submitted for a missing environment.
    requests = [(stage, _request(views, stage)) for stage in [first, *(others if downstream else ())]]
    reruns: dict[str, Successor] = {}
    for stage, request in requests:
        [receipt] = demand(views.link, [request | rerun_waits(views, stage, reruns)])
        reruns[stage.record["id"]] = Successor(receipt["workload"], stage.tasks)
        if not as_json:
            say(receipt["workload"])
    if as_json:
        ids = [each.id for each in reruns.values()]
        say_json({"id": ids[0], "ids": ids} if downstream else {"id": ids[0]})
    if others and not downstream:
        names = first_names([each.record["name"] or f"job {each.record['id']}" for each in others])
        notice(f"Not run again, though they failed because of it: {names}. --downstream takes such jobs along.")


def _first_stage(views: Views, job: str, only_failed: bool) -> StageToRerun:
    record = views.job_or_task(job)
    check_may_rerun(views.link, record)
    if record["kind"] != "command":
        raise Refused(f"{label(record)} is not a command, so only its producer can run it again.")
    if record["state"] not in FINISHED:
        raise Refused(f"{label(record)} is still {record['state']}. Wait for it, or cancel it first.")
    if only_failed and not failed_tasks(record):
        raise Refused(f"{label(record)} has no failed task. Leave --failed out to run all of it again.")
    if "index" in record:
        return StageToRerun(views.workload(record["id"]), TaskSet.of([record["index"]]))
    return StageToRerun(record, failed_tasks(record) if only_failed else all_tasks(record))


def _request(views: Views, stage: StageToRerun) -> RawEvent:
    """The event that submits a stage again, without what it waits for."""
    record, link = stage.record, views.link
    submitted = views.submission(record)
    if "caller" in submitted["program"]:
        raise Refused(
            f"{label(record)} had a terminal or stdin, which isn't stored. Start it again with `cohortq run`."
        )
    request = _as_requested(submitted) | {"priority": record["priority"], "script": script_of(link, record)}
    if "array" in submitted:
        request["array"] = indexes_text(stage.tasks.spans())
    return request | environment_of_rerun(link, record)


def _as_requested(submitted: WorkloadSubmitted) -> RawEvent:
    """A logged submission, as a producer would write it."""
    request = {field: value for field, value in submitted.items() if field in _KEPT}
    if files := submitted["program"].get("files"):
        request |= {"output": files["output"], "error": files["error"], "append": files["append"]}
    return request | {
        "type": "workload.submitted",
        "command": submitted["program"]["command"],
        "batch": "batch" in submitted["program"],
        "chdir": submitted["program"].get("chdir"),
        "queue": None if "group" in submitted else submitted["queue"],
        "group": submitted.get("group"),
        "bundles": list(map(all_in_units, submitted["bundles"])),
        "tolerations": list(map(_toleration, submitted.get("tolerations", ()))),
        "time": submitted.get("time_s"),
        "lost_after": submitted.get("lost_after_s"),
        "signal": format_signal(submitted["program"]["signal"]) if "signal" in submitted["program"] else None,
    }


def _toleration(logged: Toleration) -> dict[str, object]:
    return {**logged, "operator": "Exists", "value": ""} if logged["value"] is None else {**logged}
