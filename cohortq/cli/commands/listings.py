"""`list`, `show`, `nodes` and `queues`."""

import gc
import shutil
import sys
import time
from collections.abc import Sequence

import click

from ...events.errors import Refused, unknown
from ...events.transport.connection import Link
from ...projections.views.records import FINISHED, UNFINISHED, WorkloadRecord, WorkloadState
from ...projections.views.text import described
from ...workers.access.running_use import with_latest_use
from ...workers.access.views import Views
from ..options import given_cluster, json_option, label_filter, url_option
from ..render.expected_start import estimates_of, notes_on
from ..render.records import job_details, jobs_table, nodes_table, queues_table
from ..render.terminal import exit_with_reader, inert, notice, say_json

ROWS = 100
REDRAW_S = 0.25


def _views() -> Views:
    views = Views(given_cluster())
    views.catch_up()
    return views


@click.command("list")
@click.option("-a", "--all", "everything", is_flag=True, help="Finished jobs too.")
@click.option("-q", "--queue", "queues", multiple=True, metavar="QUEUE", help="Only this queue's. Repeatable.")
@click.option(
    "-s",
    "--state",
    "states",
    multiple=True,
    type=click.Choice((*UNFINISHED, *FINISHED), case_sensitive=False),
    help="Only those in this state. Repeatable.",
)
@click.option("-u", "--user", help="Only this user's.")
@click.option("--mine", is_flag=True, help="Only your own.")
@label_filter
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, 1 << 31),
    metavar="N",
    help=f"At most N, or with 0 all. Default: {ROWS} in a table, and all with --json.",
)
@click.option("--start", is_flag=True, help="Add each waiting job's place in line, and an estimate of its start.")
@click.option("-w", "--watch", is_flag=True, help="Show it again whenever it changes, until Ctrl-C.")
@json_option
@url_option
def list_jobs(
    everything: bool,
    queues: Sequence[str],
    states: Sequence[WorkloadState],
    user: str | None,
    mine: bool,
    labels: dict[str, str],
    limit: int | None,
    start: bool,
    watch: bool,
    as_json: bool,
) -> None:
    """List unfinished jobs, and why each waits.

    Example: cohortq list --queue research --state pending
    """
    if mine and user:
        raise Refused("Give --mine or --user, but not both.")
    if watch:
        exit_with_reader()
    else:
        gc.disable()  # Records make no garbage, and the collector would walk all of them again and again.
    views, redraws = _views(), watch and sys.stdout.isatty() and not as_json
    if limit is None and not as_json:
        limit = max(1, shutil.get_terminal_size().lines - 3) if redraws else ROWS
    wanted = states or (*UNFINISHED, *(FINISHED if everything else ()))
    names, user = queue_names(views, queues), views.link.user if mine else user

    def read() -> tuple[list[WorkloadRecord], int]:
        """The newest jobs, and the total. Up to half of a cut list is kept for running jobs, which tend to be old."""
        ids, total = views.ids(wanted, names, user, limit or None, labels)
        if total > len(ids) > 1 and "running" in wanted:
            running, _ = views.ids(["running"], names, user, len(ids) // 2, labels)
            ids = list(dict.fromkeys(running + ids))[: len(ids)]
        return views.records(sorted(ids, key=int)), total

    for records, total in views.watch(read) if watch else [read()]:
        estimates = estimates_of(views.link, records) if start else None
        if redraws:
            click.clear()
        if as_json:
            say_json(
                [{**described(each), **estimates[each["id"]]} if estimates else described(each) for each in records]
            )
        else:
            click.echo(jobs_table(records, time.time(), estimates))
            for text in notes_on(estimates) if estimates else ():
                notice(text)
        if total > len(records):
            notice(f"{total - len(records):,} more are not shown. Narrow the list, or use --limit 0 for all.")
        elif not total and not as_json and wanted == UNFINISHED:
            notice("No job waits or runs. Add --all for those that have finished.")
        if watch:
            time.sleep(REDRAW_S)


def queue_names(views: Views, asked: Sequence[str]) -> list[str]:
    """The queues asked for, and their LocalQueues. A deleted queue is accepted while any of its jobs has a record."""
    known: dict[str, list[str]] = {}
    for queue in views.queues() if asked else ():
        known.setdefault(queue["name"], []).extend(queue["local_queues"])
        for local in queue["local_queues"]:
            known.setdefault(local, [])
    for name in asked:
        if name not in known and not views.ids((*UNFINISHED, *FINISHED), [name], limit=1)[1]:
            raise unknown("queue", name, known)
    return [*asked, *(local for name in asked for local in known.get(name, ()))]


@click.command("show")
@click.argument("job")
@click.option("--script", is_flag=True, help="Print its script, as it was when submitted.")
@json_option
@url_option
def show(job: str, script: bool, as_json: bool) -> None:
    """Show one job, by id or name, or one task of an array.

    Example: cohortq show train
    """
    link = given_cluster()
    record = with_latest_use(link, Views(link).job_or_task(job))
    if script:
        _print_script(link, record, as_json)
    elif as_json:
        say_json(described(record))
    else:
        click.echo(job_details(record, time.time()))


def _print_script(link: Link, record: WorkloadRecord, as_json: bool) -> None:
    from ..jobspec.stored_scripts import script_of

    if (text := script_of(link, record)) is None:
        raise Refused(f"Job {record['id']} has no stored script. Only `submit SCRIPT` and `run SCRIPT` store one.")
    if as_json:
        say_json({"script": text})
    else:
        click.echo(inert(text).encode() if sys.stdout.isatty() else text.encode(), nl=False)


@click.command("nodes")
@json_option
@url_option
def nodes(as_json: bool) -> None:
    """List nodes, what is free on them, and their GPUs.

    Example: cohortq nodes --json
    """
    records = _views().nodes()
    if as_json:
        say_json(records)
        return
    click.echo(nodes_table(records))
    if not records:
        notice("No node has joined. Start one with `cohortq worker node`.")


@click.command("queues")
@json_option
@url_option
def queues(as_json: bool) -> None:
    """List queues: their quota, and what they use, borrow and lend.

    Example: cohortq queues
    """
    records = _views().queues()
    if as_json:
        say_json(records)
    else:
        click.echo(queues_table(records))
