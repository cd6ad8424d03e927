"""`cohortq events`: the log, for people or as an export."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from itertools import compress

import click

from ...events.errors import Refused, Unreachable, unknown
from ...events.log import EVENT_TYPES, Event
from ...events.moments import LATEST, Expired, When, format_time, parse_when
from ...projections.snapshot import Snapshot
from ...projections.views.narration import Narrator
from ...projections.views.selection import Selection
from ...workers.access.history import History, LiveHistory
from ...workers.access.history.export import origin_line
from ...workers.access.history.follower import follow_log
from ...workers.access.history.history import LogBatch, collector_paused
from ...workers.access.presence import is_present
from ...workers.access.views import PROJECTOR, Views
from ..history import check_in_log, open_history, reader_of
from ..options import json_option, label_filter, url_option
from ..render.terminal import exit_with_reader, say


@click.command()
@click.argument("file", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing events as they happen.")
@click.option("--job", metavar="JOB", help="Only those about this job.")
@click.option("--node", metavar="NODE", help="Only those about this node, and the work placed on it.")
@click.option("--queue", metavar="QUEUE", help="Only those about this queue, and its work.")
@label_filter
@click.option("--type", "types", metavar="TYPE", multiple=True, help="Only this type, or such as 'task.*'. Repeatable.")
@click.option("--since", metavar="WHEN", help="From this sequence number or time.")
@click.option("--until", metavar="WHEN", help="Up to this sequence number or time.")
@json_option
@url_option
def events(
    file: str | None,
    follow: bool,
    job: str | None,
    node: str | None,
    queue: str | None,
    labels: dict[str, str],
    types: tuple[str, ...],
    since: str | None,
    until: str | None,
    as_json: bool,
) -> None:
    """Print the log of the cluster, or of an export. With --json and no filter, the output is an export.

    Example: cohortq events --job train --since '2h ago'
    """
    first = When(seq=0) if since is None else parse_when(since)
    last = LATEST if until is None else parse_when(until)
    kinds = _types_matching(types)
    if follow and (file or until):
        raise Refused("--follow reads a running cluster for ever, so it takes no FILE or --until.")
    if follow:
        exit_with_reader()
    with open_history(file) as history, nullcontext() if follow else collector_paused():
        check_in_log(history, last)
        if first.seq != LATEST.seq and first.seq > 1:
            _check_since(history, first)
        workload = _find_job(history, job) if job else None
        start = _start(history, When(seq=int(workload)) if workload else first)
        selection, narrator = Selection(start.cluster, workload, node, queue, labels), Narrator(start.cluster)

        def is_wanted(event: Event) -> bool:
            chosen = selection.includes(event) and (not kinds or event["type"] in kinds)
            return chosen and first.at_or_before(event) and last.at_or_after(event)

        if as_json and start.position.seq and not (job or node or queue or labels or types or since):
            _print_lines([origin_line(start)])
        for batch in _batches(history, start, follow):
            wanted = list(map(is_wanted, batch.events))
            if as_json:
                _print_lines(list(compress(batch.lines, wanted)))
            else:
                _print_told(narrator, batch.events, wanted)
            if not last.at_or_after(batch.events[-1]):
                return


def _check_since(history: History, first: When) -> None:
    """Refuse a `--since` past the log's end, but for the very next event, at which a reader resumes."""
    try:
        check_in_log(history, When(seq=first.seq - 1))
    except Refused:
        check_in_log(history, first)  # Refuses too, and names the number that was typed.


def _types_matching(written: tuple[str, ...]) -> set[str]:
    kinds: set[str] = set()
    for pattern in (part.strip().lower() for each in written for part in each.split(",")):
        matching = {kind for kind in EVENT_TYPES if fnmatchcase(kind, pattern) or kind.startswith(f"{pattern}.")}
        if not matching:
            raise unknown("event type", pattern, EVENT_TYPES)
        kinds |= matching
    return kinds


def _find_job(history: History, job: str) -> str:
    """The id of the job that an id or a name stands for.

    An id is the `seq` of the submission, so it is looked up in the log, however old. A name is looked up in the views,
    or with no projector in the latest state, which is slower to build.
    """
    if job.isascii() and job.isdecimal() and len(job) < 19:
        event = next(history.events(max(0, int(job) - 1)), None)
        if event and event["type"] == "workload.submitted" and event["workload"] == job:
            return job
    if isinstance(history, LiveHistory) and is_present(history.link, PROJECTOR):
        with suppress(Refused, Unreachable):  # The log can be read without the views.
            return Views(history.link).workload(job)["id"]
    return history.state_at().cluster.known_job(job, reader_of(history))


def _start(history: History, first: When) -> Snapshot:
    """A snapshot from before the first event that is wanted. It has the names and queues of the jobs of that time."""
    try:
        return history.snapshot_before(When(first.seq - 1, first.time - 1))
    except Expired:
        return history.origin()


def _batches(history: History, start: Snapshot, follow: bool) -> Iterator[LogBatch]:
    if follow and isinstance(history, LiveHistory):
        return follow_log(history.link, start.position.seq)
    return history.batches(start.position)


def _print_lines(lines: list[bytes]) -> None:
    if lines and sys.stdout.isatty():
        say(b"\n".join(lines).decode())
    elif lines:
        click.echo(b"\n".join(lines))


def _print_told(narrator: Narrator, events: list[Event], wanted: list[bool]) -> None:
    lines = []
    for event, is_wanted in zip(events, wanted, strict=True):
        if is_wanted:
            lines.append(f"{event['seq']:>7}  {format_time(event['time'])}  {narrator.tell(event)}")
        else:
            narrator.note(event)
    if lines:
        say("\n".join(lines))
