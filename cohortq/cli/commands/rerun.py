"""Running a job again."""

import click

from ...events import limits
from ...events.errors import Refused
from ...events.log import WorkloadSubmitted
from ...events.quota_specs import Toleration
from ...events.signals import format_signal
from ...events.values.amounts import all_in_units
from ...projections.views.records import FINISHED, WorkloadRecord
from ...projections.views.text import indexes_text
from ...workers.access.views import Views
from ..options import given_cluster, json_option, url_option
from ..render.following import label
from ..render.terminal import say, say_json
from ..requests import RawEvent, demand
from ..rerun_environment import check_may_rerun, environment_of_rerun

_KEPT = ("name", "labels", "strategy", "selector", "affinity", "bundle", "each", "throttle", "retries", "restarts")


@click.command()
@click.argument("job")
@click.option("--failed", is_flag=True, help="Only the tasks that failed, under the same indexes.")
@url_option
@json_option
def rerun(job: str, failed: bool, as_json: bool) -> None:
    """Submit an ended JOB again, with its name, flags, directory and environment, and print the new id.

    Example: cohortq rerun --failed sweep
    """
    link = given_cluster()
    views = Views(link)
    record = views.workload(job)
    check_may_rerun(link, record)
    if record["kind"] != "command":
        raise Refused(f"{label(record)} is not a command, so only its producer can run it again.")
    if record["state"] not in FINISHED:
        raise Refused(f"{label(record)} is still {record['state']}. Wait for it, or cancel it first.")
    submitted = views.submission(record)
    request = _as_requested(submitted) | {"priority": record["priority"], "after": _unmet(views, submitted)}
    if failed:
        request |= _only_failed(record)
    request |= environment_of_rerun(link, record)
    [receipt] = demand(link, [request])
    if as_json:
        say_json({"id": receipt["workload"]})
    else:
        say(receipt["workload"])


def _as_requested(submitted: WorkloadSubmitted) -> RawEvent:
    """A logged submission, as a producer would write it."""
    request = {field: value for field, value in submitted.items() if field in _KEPT}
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
        "array": indexes_text(submitted["array"]) if "array" in submitted else None,
    }


def _toleration(logged: Toleration) -> dict[str, object]:
    return {**logged, "operator": "Exists", "value": ""} if logged["value"] is None else {**logged}


def _unmet(views: Views, submitted: WorkloadSubmitted) -> list[str]:
    """The dependencies that didn't succeed. They are given by name, so that a rerun of one takes its place."""
    dependencies = views.records(submitted.get("after", []))
    return [_full_name(each) for each in dependencies if each["state"] != "succeeded"]


def _full_name(record: WorkloadRecord) -> str:
    """USER/NAME, so that the caller's own job of that name doesn't take another user's place. Or else the id."""
    name = f"{record['user']}/{record['name']}" if record["user"] else record["name"]
    return name if name and record["name"] and len(name) <= limits.NAME_LENGTH else record["id"]


def _only_failed(record: WorkloadRecord) -> RawEvent:
    if spans := record.get("failed_indexes"):
        return {"array": indexes_text(spans)}
    if record["state"] != "failed":
        raise Refused(f"{label(record)} has no failed task. Leave --failed out to run all of it again.")
    return {}
