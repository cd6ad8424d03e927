"""`cohortq status`: who runs, how far behind they are, and what is wrong."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click

from ...events.errors import Unreachable
from ...events.transport.connection import Link
from ...events.transport.retry import reporting_errors
from ...events.values.amounts import format_amount
from ...projections.views.text import window_text
from ...workers.access.health import leader_of
from ...workers.access.locate import open_cluster
from ...workers.access.presence import START_UP_S, count_present, present
from ...workers.access.status import Status, status_of
from ...workers.access.views import PROJECTOR
from ..options import given_url, json_option, url_option
from ..render.records import first_names
from ..render.tables import fields
from ..render.terminal import say_json


@click.command("status")
@json_option
@url_option
def status(as_json: bool) -> int:
    """Show the leader, workers, lag and durability, and what is wrong. Exits 0 only if a leader is at work.

    Example: cohortq status --json
    """
    try:
        link = open_cluster(given_url())
        with reporting_errors(link):
            _let_workers_reconnect(link)
        found = status_of(link)
    except Unreachable as error:
        if as_json:
            say_json({"leader": None, "problems": [str(error)]})
        raise
    if as_json:
        say_json(asdict(found))
    else:
        click.echo(fields(_in_words(found)))
    return 0 if found.is_scheduling else 1


def _let_workers_reconnect(link: Link) -> None:
    """A server that has just restarted knows of no worker, until each has noticed."""
    server: Any = link.redis.info("server")
    give_up_at = time.monotonic() + START_UP_S - server["uptime_in_seconds"]
    while time.monotonic() < give_up_at and link.redis.exists(link.keys.log):
        if leader_of(link) in present(link, "scheduler:") and count_present(link, PROJECTOR):
            return
        time.sleep(0.05)


def _in_words(found: Status) -> Iterator[tuple[str, object]]:
    server = found.durability
    limit = f" of {format_amount('memory', server.maxmemory_bytes)}" if server.maxmemory_bytes else ""
    yield "Cluster", f"{found.cluster}, at {found.url}"
    yield "Leader", found.leader or "none"
    yield "Standbys", ", ".join(found.standbys) or "none"
    yield "Projectors", found.projectors
    yield "Nodes", ", ".join(f"{count:,} {state}" for state, count in found.nodes.items()) or "none"
    yield from (("Maintenance", line) for line in _maintenance(found))
    yield "Jobs", f"{found.unfinished:,} unfinished"
    yield "Log", f"{found.seq:,} events"
    yield "Lag", f"scheduler {found.scheduler_lag:,} messages, projector {found.projector_lag:,} events"
    yield from (("Consumer", f"{name!r}, {lag:,} events behind") for name, lag in found.consumer_lags.items())
    yield "Redis", f"{server.version}, using {format_amount('memory', server.used_memory_bytes)}{limit}"
    appending = "appendonly yes" if server.appendonly else "appendonly no"
    if server.appendonly and server.appendfsync:  # An account may not read the server's settings.
        appending += f", appendfsync {server.appendfsync}"
    yield "Durability", f"{appending}, maxmemory-policy {server.maxmemory_policy}"
    for when, text in found.incidents:
        yield "Incident", f"{datetime.fromtimestamp(when):%F %T} {text}"
    for problem in found.problems:
        yield "Problem", problem


def _maintenance(found: Status) -> Iterator[str]:
    """A line for each of the nodes' next windows, with the nodes that share it."""
    nodes: dict[str, list[str]] = {}
    for name, windows in sorted(found.maintenance.items(), key=lambda each: each[1][0]["starts_at"]):
        nodes.setdefault(window_text(windows[0]), []).append(name)
    return (f"{first_names(names)}: {text}" for text, names in nodes.items())
