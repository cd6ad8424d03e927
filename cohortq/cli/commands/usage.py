"""`cohortq usage`: who held how many CPUs and GPUs for how long."""

import time
from math import inf

import click

from ...events.errors import Refused
from ...events.moments import format_time, parse_when
from ...projections.views.accounting import row_names_by
from ...workers.access.history import History
from ...workers.access.history.accounting import tally_usage
from ..history import check_in_log, open_history
from ..options import blaming, json_option, url_option
from ..render.terminal import notice, say_json
from ..render.usage import usage_csv, usage_table


@click.command()
@click.argument("file", required=False)
@click.option("--by", default="user", metavar="WHAT", help="user, queue or label:KEY. Default: user.")
@click.option("--since", metavar="WHEN", help="From this time or sequence number. Default: the log's start.")
@click.option("--until", metavar="WHEN", help="Up to this time or sequence number. Default: now, or an export's end.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, which is safe to open in a spreadsheet.")
@json_option
@url_option
def usage(file: str | None, by: str, since: str | None, until: str | None, as_csv: bool, as_json: bool) -> None:
    """Total the jobs, CPU-hours, GPU-hours and waits in the log of the cluster, or of an export.

    Hours are those for which work held what it asked for, whether or not it used that.

    Example: cohortq usage --by label:project --since '30d ago' --csv
    """
    if as_csv and as_json:
        raise Refused("Give --csv or --json, but not both.")
    with blaming("by"):
        row_name_of = row_names_by(by)
    with open_history(file) as history:
        first = -inf if since is None else _time_of(history, "since", since)
        last = inf if until is None else _time_of(history, "until", until)
        if first > last:
            raise Refused(f"--since is {format_time(first)}, which is after --until, {format_time(last)}.")
        _tell_if_log_begins_later(history, first)
        [rows] = tally_usage(history, row_name_of, [first, last], now=None if file else time.time())
    if as_json:
        say_json(rows)
    elif as_csv:
        click.echo(usage_csv(rows), nl=False)
    else:
        click.echo(usage_table(rows, by))
        if not rows:
            notice("No job ran in that time.")


def _time_of(history: History, flag: str, written: str) -> float:
    """The time of a moment. A sequence number stands for that of its event, or of the first that is still kept."""
    with blaming(flag):
        when = parse_when(written)
        check_in_log(history, when)
    if when.time < inf:
        return when.time
    if flag == "since" and when.seq <= history.origin_seq():
        return -inf
    return next((event["time"] for event in history.events(max(0, int(when.seq) - 1))), inf)


def _tell_if_log_begins_later(history: History, since: float) -> None:
    if history.origin_seq():
        if since < (kept_from := history.origin().cluster.now):
            notice(f"The log is kept only from {format_time(kept_from)}. What ran before that is not counted.")
    elif (first := next(history.events(), None)) and -inf < since < first["time"]:
        notice(f"The log begins at {format_time(first['time'])}, which is after --since.")
