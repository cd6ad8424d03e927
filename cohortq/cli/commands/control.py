"""Waiting for jobs, and changing them."""

import re
from collections.abc import Sequence

import click

from ...events.errors import Refused
from ...events.signals import parse_signal_name
from ...events.transport.connection import Link
from ...events.values.durations import format_duration, parse_duration, parse_duration_with_unit, split_sign
from ...projections.views.records import FINISHED, UNFINISHED, WorkloadState
from ...projections.views.tasks import running_indexes, task_record, waiting_spans
from ...workers.access.views import Views
from ..options import blaming, given_cluster, json_option, url_option
from ..render.following import fate, follow_all, say_jobs
from ..render.terminal import notice
from ..requests import RawEvent, demand, for_tasks
from .listings import queue_names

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
    records = list({(each["id"], each.get("index")): each for each in map(views.job_or_task, jobs)}.values())
    for latest in follow_all(views, [record["id"] for record in records], timeout_s):
        by_id = {each["id"]: each for each in latest}
        records = [task_record(by_id[record["id"]], record.get("index")) for record in records]
        if all(record["state"] in FINISHED for record in records):  # A task ends before its array does.
            break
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
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--mine", is_flag=True, help="In the place of JOBs: all of your unfinished jobs.")
@click.option("-q", "--queue", "queues", multiple=True, metavar="QUEUE", help="With --mine: only this queue's.")
@click.option(
    "-s",
    "--state",
    "states",
    multiple=True,
    type=click.Choice(UNFINISHED, case_sensitive=False),
    help="With --mine: only the jobs, and tasks of arrays, in this state.",
)
@click.option("--force", is_flag=True, help="Cancel other users' jobs too.")
@url_option
@json_option
def cancel(
    jobs: Sequence[str], mine: bool, queues: Sequence[str], states: Sequence[WorkloadState], force: bool, as_json: bool
) -> None:
    """Cancel jobs, or single tasks. One that runs gets SIGTERM, and SIGKILL after its queue's grace period.

    Example: cohortq cancel train 42 'sweep[7]'
    """
    if bool(jobs) == mine:
        raise Refused(f"Name the jobs to cancel, or give --mine for all of yours{', but not both' * mine}.")
    if (queues or states) and not mine:
        raise Refused("--queue and --state choose among your jobs, so they need --mine in the place of JOBs.")
    request = {"type": "workload.cancelled", "force": force}
    if mine:
        _cancel_mine(request, queues, states or UNFINISHED, as_json)
    else:
        _change(jobs, request, as_json)


def _cancel_mine(request: RawEvent, queues: Sequence[str], states: Sequence[WorkloadState], as_json: bool) -> None:
    """Of an array that has both running and waiting tasks, only those in the given state are cancelled."""
    views = Views(given_cluster())
    views.catch_up()
    # Newest first, so that none fails for a dependency that was cancelled before it.
    ids, _ = views.ids(UNFINISHED, queue_names(views, queues), views.link.user)
    requests: list[RawEvent] = []
    if set(states) == set(UNFINISHED):
        requests = [request | {"workload": job} for job in ids]
    else:
        for record in views.records(ids):
            whole = request | {"workload": record["id"]}
            if (running := running_indexes(record)) and (waiting := waiting_spans(record)):
                chosen = running if "running" in states else [index for span in waiting for index in range(*span)]
                requests += for_tasks(whole, chosen)
            elif record["state"] in states:
                requests.append(whole)
    _send(views.link, requests, as_json)
    jobs, tasks = (
        sum("indexes" not in each for each in requests),
        sum(len(each.get("indexes", ())) for each in requests),
    )
    counts = [f"{count:,} {noun}{'s' * (count > 1)}" for count, noun in ((jobs, "job"), (tasks, "task")) if count]
    notice(f"Cancelled {' and '.join(counts)}." if counts else "You have no such job to cancel.")


@click.command()
@_jobs_argument
@click.option("--force", is_flag=True, help="Requeue other users' jobs too.")
@url_option
@json_option
def requeue(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Stop running jobs or tasks, and have them start again under the same id. That uses no retry and no restart.

    Example: cohortq requeue train
    """
    _change(jobs, {"type": "workload.requeued", "force": force}, as_json)


@click.command("signal")
@click.argument("job")
@click.argument("name", metavar="SIGNAL")
@click.option("--all-processes", is_flag=True, help="Send it to every process of the job, not only the main one.")
@click.option("--force", is_flag=True, help="Signal another user's job.")
@url_option
@json_option
def send_signal(job: str, name: str, all_processes: bool, force: bool, as_json: bool) -> None:
    """Send a SIGNAL, by name or number, to the main process of each running task of JOB.

    Example: cohortq signal train USR1
    """
    request = {"type": "workload.signalled", "signal": parse_signal_name(name), "all_processes": all_processes}
    _change((job,), request | {"force": force}, as_json)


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
    """Let held jobs start. Only an admin can release a job that an admin holds.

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
    try:
        _change(jobs, {"type": "workload.updated", "time": limit, "force": force}, as_json)
    except Refused as error:  # The scheduler names the field, and the user typed the flag.
        raise Refused(re.sub("^time:", "--time:", str(error), flags=re.MULTILINE)) from None


def _change(jobs: Sequence[str], request: RawEvent, as_json: bool) -> None:
    _send(given_cluster(), [request | {"workload": job} for job in dict.fromkeys(jobs)], as_json)


def _send(link: Link, requests: Sequence[RawEvent], as_json: bool) -> None:
    receipts = demand(link, requests)
    if as_json:
        views = Views(link)
        views.catch_up()
        changed = dict.fromkeys((receipt["workload"], receipt.get("index")) for receipt in receipts)
        records = views.records([job for job, _ in changed])
        say_jobs(list(map(task_record, records, [index for _, index in changed])))
