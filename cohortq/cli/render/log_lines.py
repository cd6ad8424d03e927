"""Printing the log's events, as lines for people or as they are stored."""

import sys
from collections.abc import Callable
from itertools import compress

import click

from ...events.log import Event
from ...events.moments import format_time
from ...projections.state.cluster import Cluster
from ...projections.views.narration import Narrator
from ...workers.access.history.history import LogBatch
from .terminal import say


def log_printer(cluster: Cluster, as_json: bool) -> Callable[[LogBatch, list[bool]], None]:
    """What prints the wanted events of a batch. It must be given each batch that follows this state, in order."""
    if as_json:
        return lambda batch, wanted: print_lines(list(compress(batch.lines, wanted)))
    narrator = Narrator(cluster)
    return lambda batch, wanted: _print_told(narrator, batch.events, wanted)


def print_lines(lines: list[bytes]) -> None:
    if lines and sys.stdout.isatty():
        say(b"\n".join(lines).decode())
    elif lines:
        click.echo(b"\n".join(lines))


def _print_told(narrator: Narrator, events: list[Event], wanted: list[bool]) -> None:
    told = narrator.tell_wanted(events, wanted)
    lines = [f"{event['seq']:>7}  {format_time(event['time'])}  {line}" for event, line in told]
    if lines:
        say("\n".join(lines))
