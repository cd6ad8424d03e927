"""Submitting jobs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ..jobspec.flags import job_options
from ..jobspec.spec import JobCommand, print_changes, read_job_spec
from ..options import given_cluster, json_option, url_option
from ..render.terminal import say, say_json

if TYPE_CHECKING:
    from ...services.dry_run import DryRun


@click.command(cls=JobCommand)
@job_options
@click.option(
    "--dry-run", is_flag=True, help="Submit nothing. Say where it would run, or why and how long it would wait."
)
@url_option
@json_option
def submit(command: list[str], file: str | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Submit a command, a SCRIPT or a FILE of jobs, and print each job's id once it is durably accepted.

    Example: cohortq submit --name sweep --array 0-499%8 --mem 4G -- python sweep.py
    """
    submission = read_job_spec(command, file, flags)
    link = given_cluster(start=True)
    if dry_run:
        rehearsal = submission.rehearse(link, with_waits=True)
        print_changes(rehearsal["receipts"][0])
        fates = list(_fates(rehearsal, len(submission.quotas)))
        starts = [fate["expected_start"] for fate in fates]
        result: object = {"jobs": fates, "expected_start": min(filter(None, starts), default=None)}
        lines = [fate["text"] for fate in fates]
    else:
        lines, _ = submission.send(link)
        result = {"id": lines[0], "ids": lines}
    if as_json:
        say_json(result)
    else:
        say("\n".join(lines))


def _fates(rehearsal: "DryRun", first_job: int) -> Iterator[dict[str, Any]]:
    """What would become of each job, in the order of submission."""
    labels, failures = rehearsal["labels"], {ended["workload"]: ended for ended in rehearsal["failed"]}
    nodes: dict[str, list[str]] = {}
    victims: dict[str, list[str]] = {}
    for admitted in rehearsal["admitted"]:
        nodes.setdefault(admitted["workload"], []).extend(spot["node"] for spot in admitted["spots"])
    for stopped in rehearsal["stopped"]:
        if stopped["type"] == "workload.preempted":
            victims.setdefault(stopped["by"], []).append(labels[stopped["workload"]])
    for receipt in rehearsal["receipts"][first_job:]:
        job = receipt["workload"]
        where, waits = list(dict.fromkeys(nodes.get(job, ()))), rehearsal["waiting"].get(job)
        start, place = (waits["expected_start"], waits["place_in_line"]) if waits else (None, None)
        if receipt.get("repeated"):
            text = f"Job {job} has this key already, so nothing would be submitted."
        elif job in failures:
            fate = "fail" if failures[job]["outcome"] == "failed" else "be cancelled"
            text = f"{labels[job]} would {fate}. {failures[job].get('reason')}"
        elif waits:
            text = f"{labels[job]} would wait. {waits['text']} {waits['estimate']}"
        else:
            preempting = f", preempting {', '.join(dict.fromkeys(victims[job]))}" if job in victims else ""
            text = f"{labels[job]} would {'run on ' + ', '.join(where) if where else 'be admitted'} now{preempting}."
            start = rehearsal["time"]
        yield {
            "nodes": where,
            "reason": waits and waits["reason"],
            "text": text,
            "expected_start": start,
            "place_in_line": place,
        }
