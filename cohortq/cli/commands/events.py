"""`cohortq events`: the log, for people, as an export, or for a consumer that keeps a cursor."""

from contextlib import nullcontext
from typing import Any

import click

from ...events.errors import Refused
from ...events.moments import LATEST, When, parse_when
from ...workers.access.history import History, LiveHistory
from ...workers.access.history.cursor import open_cursor
from ...workers.access.history.export import origin_line
from ...workers.access.history.follower import follow_log
from ...workers.access.history.history import collector_paused
from ..consumer import Consumer
from ..event_filters import chosen_events, filter_options, read_filter
from ..history import check_in_log, open_history
from ..options import json_option, url_option
from ..render.log_lines import log_printer, print_lines
from ..render.terminal import exit_with_reader


@click.command()
@click.argument("file", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing events as they happen.")
@filter_options
@click.option("--since", metavar="WHEN", help="From this sequence number or time. With --cursor, only for a new one.")
@click.option("--until", metavar="WHEN", help="Up to this sequence number or time.")
@click.option("--cursor", "cursor_file", metavar="FILE", help="Go on after the last event that was handled.")
@click.option("--exec", "command", metavar="CMD", help="With --cursor: run this for each event, which is its stdin.")
@json_option
@url_option
def events(
    file: str | None,
    follow: bool,
    since: str | None,
    until: str | None,
    cursor_file: str | None,
    command: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Print the log of the cluster, or of an export. With --json and no filter, the output is an export.

    Example: cohortq events --job train --since '2h ago'
    """
    first = When(seq=0) if since is None else parse_when(since)
    last = LATEST if until is None else parse_when(until)
    if follow and (file or until):
        raise Refused("--follow reads a running cluster for ever, so it takes no FILE or --until.")
    if command is not None and not (cursor_file and command.strip()):
        raise Refused("--exec needs a command, and --cursor FILE, which keeps track of the events that it has handled.")
    if follow and not command:
        exit_with_reader()
    with open_history(file) as history, nullcontext() if follow else collector_paused():
        check_in_log(history, last)
        if first.seq != LATEST.seq and first.seq > 1:
            _check_since(history, first)
        choice = read_filter(history, **filters)
        if cursor_file is not None:
            with open_cursor(cursor_file, history) as cursor:
                Consumer(history, cursor, choice, follow, command, as_json).run(first, last)
            return
        start = choice.start(history, first)
        if as_json and start.position.seq and not (any(filters.values()) or since):
            print_lines([origin_line(start)])
        if follow and isinstance(history, LiveHistory):
            batches = follow_log(history.link, start.position.seq)
        else:
            batches = history.batches(start.position)
        print_wanted = log_printer(start.cluster, as_json)
        for batch, wanted in chosen_events(batches, choice.chooser(start.cluster), first, last):
            print_wanted(batch, wanted)


def _check_since(history: History, first: When) -> None:
    """Refuse a `--since` past the log's end, but for the very next event, at which a reader resumes."""
    try:
        check_in_log(history, When(seq=first.seq - 1))
    except Refused:
        check_in_log(history, first)  # Refuses too, and names the number that was typed.
