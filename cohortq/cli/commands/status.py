"""`cohortq status`: who runs, how far behind they are, and what is wrong."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

import click

from ...events.errors import Unreachable
from ...events.transport.connection import Link
from ...events.transport.retry import reporting_errors
from ...events.transport.streams import log_head
from ...events.transport.urls import redacted
from ...events.values.amounts import format_amount
from ...projections.views.records import WindowRecord
from ...projections.views.text import window_text
from ...workers.access import incidents
from ...workers.access.health import Durability, Stalls, durability_of, leader_of, load_of, stalls_of, unread_messages
from ...workers.access.history.consumer_groups import consumer_reports
from ...workers.access.locate import led_clusters, never_led, open_cluster
from ...workers.access.presence import START_UP_S, count_present, present
from ...workers.access.views import PROJECTOR, Views
from ..options import given_url, json_option, url_option
from ..render.records import first_names
from ..render.tables import fields
from ..render.terminal import say_json


@dataclass(frozen=True)
class Status:
    cluster: str
    url: str
    leader: str | None
    standbys: list[str]
    projectors: int
    nodes: dict[str, int]  # How many, by state.
    unfinished: int
    seq: int
    scheduler_lag: int  # Messages in the inbox.
    projector_lag: int  # Events that the views lack.
    durability: Durability
    incidents: list[tuple[float, str]]  # Each with its time.
    stalled_scheduler: str | None
    stalled_nodes: list[str]
    maintenance: dict[str, list[WindowRecord]]  # By node.
    consumer_lags: dict[str, int]  # By consumer group, the events that it has yet to handle.
    problems: list[str] = field(default_factory=list)


@click.command("status")
@json_option
@url_option
def status(as_json: bool) -> int:
    """Show the leader, workers, lag and durability, and what is wrong. Exits 0 only if a leader is at work.

    Example: cohortq status --json
    """
    try:
        found = _look(open_cluster(given_url()))
    except Unreachable as error:
        if as_json:
            say_json({"leader": None, "problems": [str(error)]})
        raise
    if as_json:
        say_json(asdict(found))
    else:
        click.echo(fields(_in_words(found)))
    return 0 if found.leader and not found.stalled_scheduler else 1


def _look(link: Link) -> Status:
    with reporting_errors(link):
        _let_workers_reconnect(link)
        views, holder, schedulers = Views(link), leader_of(link), present(link, "scheduler:")
        projected, head, stalls = views.position(), log_head(link).seq, stalls_of(link)
        nodes, consumers = views.nodes(), consumer_reports(link)
        found = Status(
            cluster=link.keys.cluster,
            url=redacted(link.url),
            leader=holder if holder in schedulers else None,  # A killed leader's lease outlives it.
            standbys=[name for name in schedulers if name != holder],
            projectors=count_present(link, PROJECTOR),
            nodes=dict(Counter(node["state"] for node in nodes)),
            unfinished=load_of(link).workloads,
            seq=head,
            scheduler_lag=unread_messages(link),
            projector_lag=max(0, head - projected),
            durability=durability_of(link),
            incidents=incidents.recent(link),
            stalled_scheduler=stalls.scheduler,
            stalled_nodes=stalls.nodes,
            maintenance={node["name"]: node["maintenance"] for node in nodes if "maintenance" in node},
            consumer_lags={group.name: group.lag_events for group in consumers},
        )
        found.problems.extend(problem for group in consumers for problem in group.problems())
        found.problems.extend(f"Node {node['name']}: {node['gpu_fault']}" for node in nodes if "gpu_fault" in node)
        found.problems.extend(
            f"Node {node['name']} is unreachable. `cohortq nodes` says until when its jobs are waited for."
            for node in nodes
            if node["state"] == "unreachable"
        )
        if not (head or schedulers):
            found.problems.append(never_led(link, led_clusters(link)))
    found.problems.extend(_problems(found))
    return found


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
    appending = (
        f"appendonly yes, appendfsync {server.appendfsync or 'hidden'}" if server.appendonly else "appendonly no"
    )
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


def _problems(found: Status) -> Iterator[str]:
    yield from Stalls(found.stalled_scheduler, found.stalled_nodes).problems()
    if not found.leader:
        yield "No scheduler leads, so nothing starts. Run `cohortq worker scheduler`."
    if not found.projectors:
        yield "No projector runs, so views go stale and the log is not trimmed. Run `cohortq worker projector`."
    elif "ready" not in found.nodes and not found.projector_lag:
        yield "No node is ready. Run `cohortq worker node`, or see `cohortq nodes`."
    yield from found.durability.problems()
