"""What `cohortq status` and the dashboard's header say: who runs, how far behind they are, and what is wrong."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...events.transport.connection import Link
from ...events.transport.retry import reporting_errors
from ...events.transport.streams import log_head
from ...events.transport.urls import redacted
from ...projections.views.records import WindowRecord
from . import incidents
from .health import Durability, Stalls, durability_of, leader_of, load_of, stalls_of, unread_messages
from .history.consumer_groups import consumer_reports
from .locate import led_clusters, never_led
from .presence import count_present, present
from .views import PROJECTOR, Views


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

    @property
    def is_scheduling(self) -> bool:
        """Whether a leader is at work."""
        return bool(self.leader) and not self.stalled_scheduler


def status_of(link: Link) -> Status:
    """Look at a cluster, and wait for no worker. Raises `Unreachable` if Redis is away."""
    with reporting_errors(link):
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


def _problems(found: Status) -> Iterator[str]:
    yield from Stalls(found.stalled_scheduler, found.stalled_nodes).problems()
    if not found.leader:
        yield "No scheduler leads, so nothing starts. Run `cohortq worker scheduler`."
    if not found.projectors:
        yield "No projector runs, so views go stale and the log is not trimmed. Run `cohortq worker projector`."
    elif "ready" not in found.nodes and not found.projector_lag:
        yield "No node is ready. Run `cohortq worker node`, or see `cohortq nodes`."
    yield from found.durability.problems()
