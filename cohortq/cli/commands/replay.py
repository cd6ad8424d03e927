"""`cohortq replay`: the cluster as it was, its passes one by one, a check of them, or a rerun under other quotas."""

from itertools import compress, groupby
from operator import itemgetter
from typing import Any

import click
import orjson

from ...events.errors import DamagedLog, Refused
from ...events.files.documents import read_documents
from ...events.moments import LATEST, When, format_time, parse_when
from ...projections.fold import fold
from ...projections.views.book_changes import fold_noting_changes
from ...projections.views.narration import Narrator
from ...projections.views.projection import Projection
from ...projections.views.text import described
from ...services.explain.explain import summary
from ...workers.access.history import History
from ...workers.access.history.history import collector_paused
from ..event_filters import EventFilter, filter_options, read_filter
from ..history import check_in_log, open_history
from ..options import json_option, url_option
from ..render.passes import pass_text
from ..render.records import jobs_table, nodes_table, queues_table
from ..render.terminal import notice, say, say_json

RECENT_EVENTS = 10_000  # A job that ended is shown if it did so within this many events.
ENDED_JOBS_SHOWN = 50
UNFINISHED_JOBS_SHOWN = 200


@click.command()
@click.argument("file", required=False)
@click.option("--until", metavar="WHEN", help="Stop at this sequence number or time: 1234, 03:10, '2h ago', ISO 8601.")
@click.option("--changes", is_flag=True, help="Print each pass: its facts, its decisions, and what it changed.")
@click.option("--from", "--since", "since", metavar="WHEN", help="With --changes: start at this number or time.")
@filter_options
@click.option("--verify", is_flag=True, help="Decide again, and exit 1 at the first difference from the log.")
@click.option("--with", "overrides", metavar="FILE", multiple=True, help="Rerun under this file's quotas and nodes.")
@json_option
@url_option
def replay(
    file: str | None,
    until: str | None,
    changes: bool,
    since: str | None,
    verify: bool,
    overrides: tuple[str, ...],
    as_json: bool,
    **filters: Any,
) -> int:
    """Show the cluster as it was, from its log or from FILE, an export made by `cohortq events --json`.

    Example: cohortq replay --until 03:10
    """
    first = When(seq=0) if since is None else parse_when(since)
    when = LATEST if until is None else parse_when(until)
    if verify and overrides:
        raise Refused("--verify checks what happened, and --with plays what didn't. Give one of them.")
    if changes and (verify or overrides):
        raise Refused("--changes prints the passes as they were logged, so it takes no --verify or --with.")
    if not changes and (since is not None or any(filters.values())):
        raise Refused("--from and the filters choose among the passes that --changes prints. Add --changes.")
    with collector_paused():
        if verify:
            return _verify(file, when, as_json)
        with open_history(file) as history:
            check_in_log(history, when)
            if changes:
                check_in_log(history, first)
                _print_passes(history, read_filter(history, **filters), first, when, as_json)
            elif overrides:
                _compare(history, when, overrides, as_json)
            else:
                _show(history, when, as_json)
    return 0


def _print_passes(history: History, choice: EventFilter, first: When, last: When, as_json: bool) -> None:
    """Print each pass that has a chosen event. A pass that either moment falls in counts whole."""
    cluster, position = choice.start(history, first)
    if 0 < first.seq <= position.seq or first.time < cluster.now:
        notice(f"The log is kept only from event {position.seq + 1} on.")
    chooses, narrator = choice.chooser(cluster), Narrator(cluster)
    for number, logged in groupby(history.events_until(last, position), itemgetter("pass")):
        events = list(logged)
        is_reached = first.at_or_before(events[-1])
        wanted = [chooses(event) and is_reached for event in events]
        told = [] if as_json else list(narrator.tell_wanted(events, wanted))
        if not any(wanted):
            fold(events, cluster)
        elif as_json:
            shown = list(compress(events, wanted))
            say_json(
                {
                    "pass": number,
                    "time": events[0]["time"],
                    "facts": [event for event in shown if "cause" not in event],
                    "decisions": [event for event in shown if "cause" in event],
                    "changes": fold_noting_changes(cluster, events, wanted),
                }
            )
        else:
            say(pass_text(told, fold_noting_changes(cluster, events, wanted)))


def _show(history: History, when: When, as_json: bool) -> None:
    state, recent = history.lead_up(when, RECENT_EVENTS)
    views = Projection(cluster := state.cluster)
    for event in recent:
        try:
            views.apply(event)
        except Exception as error:
            raise history.misfit(event, error) from error
    jobs = views.workloads(summary)
    if as_json:
        moment = {"seq": cluster.seq, "time": cluster.now}
        say_json(moment | {"nodes": views.nodes(), "queues": views.queues(), "jobs": list(map(described, jobs))})
        return
    ended = sorted((job for job in jobs if job["ended_seq"]), key=lambda job: job["ended_seq"] or 0)
    unfinished = sorted((job for job in jobs if not job["ended_seq"]), key=lambda job: job["state"] != "running")
    shown = sorted(ended[-ENDED_JOBS_SHOWN:] + unfinished[:UNFINISHED_JOBS_SHOWN], key=lambda job: int(job["id"]))
    heading = f"After event {cluster.seq}, at {format_time(cluster.now)}:" if cluster.seq else "Before the first event:"
    click.echo(
        "\n\n".join([heading, nodes_table(views.nodes()), queues_table(views.queues()), jobs_table(shown, cluster.now)])
    )
    if len(shown) < len(jobs):
        notice(f"{len(jobs) - len(shown):,} more jobs are left out. --json has them.")


def _verify(file: str | None, when: When, as_json: bool) -> int:
    from ...services.replay.verify import Verification, verify

    verification, failure = Verification(), None
    try:
        with open_history(file) as history:
            check_in_log(history, when)
            cluster, position = history.origin()
            verification = verify(cluster, history.events_until(when, position))
            failure = verification.difference and str(
                history.damage(verification.difference.seq, verification.difference.what)
            )
    except DamagedLog as error:
        failure = str(error)
    difference = verification.difference
    if as_json:
        result: dict[str, Any] = {"verified": not failure, "error": failure, "stretches": verification.stretches}
        say_json(result | ({"difference": difference._asdict(), "around": verification.around} if difference else {}))
    elif not failure:
        for each in verification.stretches:
            how = "every decision was made again" if each.decided_again else "only the invariants were checked"
            say(f"Events {each.first_seq} to {each.last_seq}, under rules {each.rules}: {how}.")
        say("Verified: there is no difference.")
    else:
        say(failure)
        if difference:
            for label, event in (("logged: ", difference.logged), ("decided:", difference.decided)):
                if event:
                    say(f"  {label} {orjson.dumps(event).decode()}")
            say("\nThe log around it:")
            for event in verification.around:
                say(f"{'>' if event['seq'] == difference.seq else ' '} {orjson.dumps(event).decode()}")
    return 1 if failure else 0


def _compare(history: History, when: When, files: tuple[str, ...], as_json: bool) -> None:
    from ...services.replay.whatif import overrides_in, what_if
    from ..render.comparison import comparison_text

    changes = overrides_in([document for file in files for document in read_documents(file)])
    for text in changes.notices:
        notice(text)
    cluster, position = history.origin()
    comparison = what_if(cluster, history.events_until(when, position), changes)
    if as_json:
        say_json(comparison)
    else:
        click.echo(comparison_text(comparison))
