"""Waiting for jobs, and changing them."""

import click

from ...events.values.durations import format_duration, parse_duration, parse_duration_with_unit, split_sign
from ...projections.views.records import FINISHED
from ...workers.access.views import Views
from ..options import blaming, given_cluster, json_option, url_option
from ..render.following import fate, follow_all, say_jobs
from ..render.terminal import notice
from ..requests import RawEvent, demand

_TIMED_OUT = 124  # As timeout(1) exits.

_jobs_argument = click.argument("jobs", metavar="JOB...", nargs=-1, required=True)


@click.command()
@_jobs_argument
@click.option("--timeout", metavar="DURATION", help="Give up after this long, and exit 124. The jobs go on.")
@url_option
@json_option
def wait(jobs: tuple[str, ...], timeout: str | None, as_json: bool) -> None:
    """Wait for jobs to end. Exits 0 if all succeeded, and 1 if any didn't.

    Example: cohortq wait train evaluate --timeout 2h
    """
    with blaming("timeout"):
        timeout_s = None if timeout is None else parse_duration(timeout)
    views = Views(given_cluster())
    records = [views.workload(job) for job in jobs]
    for latest in follow_all(views, [record["id"] for record in records], timeout_s):
        records = latest
    if as_json:
        say_jobs(records)
    unsuccessful = [record for record in records if record["state"] != "succeeded"]
    for record in unsuccessful:
        notice(fate(record))
    if timeout_s is not None and any(record["state"] not in FINISHED for record in records):
        notice(f"Timed out after {format_duration(timeout_s)}.")
        raise SystemExit(_TIMED_OUT)
    raise SystemExit(1 if unsuccessful else 0)


@click.command()
@_jobs_argument
@click.option("--force", is_flag=True, help="Cancel other users' jobs too.")
@url_option
@json_option
def cancel(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Cancel jobs. One that runs gets SIGTERM, and SIGKILL after its queue's grace period.

    Example: cohortq cancel train 42
    """
    _change(jobs, {"type": "workload.cancelled", "force": force}, as_json)


@click.command()
@_jobs_argument
@url_option
@json_option
def hold(jobs: tuple[str, ...], as_json: bool) -> None:
    """Keep jobs from starting until they are released. Tasks that already run go on.

    Example: cohortq hold sweep
    """
    _change(jobs, {"type": "workload.updated", "held": True}, as_json)


@click.command()
@_jobs_argument
@url_option
@json_option
def release(jobs: tuple[str, ...], as_json: bool) -> None:
    """Let held jobs start.

    Example: cohortq release sweep
    """
    _change(jobs, {"type": "workload.updated", "held": False}, as_json)


@click.command(context_settings={"ignore_unknown_options": True})  # So that -5 is a priority and not a flag.
@click.argument("job")
@click.argument("value", metavar="PRIORITY")
@url_option
@json_option
def priority(job: str, value: str, as_json: bool) -> None:
    """Give JOB another PRIORITY: a number or a priority class. Higher goes first.

    Example: cohortq priority train 10
    """
    _change((job,), {"type": "workload.updated", "priority": value}, as_json)


@click.command()
@_jobs_argument
@click.option("--time", "limit", metavar="DURATION", required=True, help="The new limit, or a change: +2h, -30m.")
@click.option("--force", is_flag=True, help="Change other users' jobs too. On a personal cluster, pass max_time.")
@url_option
@json_option
def update(jobs: tuple[str, ...], limit: str, force: bool, as_json: bool) -> None:
    """Change the time limit of waiting or running jobs, up to their queue's max_time. It counts from their start.

    Example: cohortq update train --time +2h
    """
    with blaming("time"):
        parse_duration_with_unit(split_sign(limit)[1])
    _change(jobs, {"type": "workload.updated", "time": limit, "force": force}, as_json)


def _change(jobs: tuple[str, ...], request: RawEvent, as_json: bool) -> None:
    link = given_cluster()
    receipts = demand(link, [request | {"workload": job} for job in dict.fromkeys(jobs)])
    if as_json:
        views = Views(link)
        views.catch_up()
        say_jobs(views.records([receipt["workload"] for receipt in receipts]))
