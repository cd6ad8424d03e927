"""Giving waiting jobs back to RQ's own queues."""

from collections.abc import Callable, Sequence

from ...events.ids import WorkloadId
from ...events.transport.connection import Link
from ...events.transport.streams import Sender
from ...projections.state.cluster import Cluster
from .tickets import TICKETS_PER_SCRIPT, Ticket, Tickets


def hand_back(link: Link, queues: Sequence[str], workload_of: Callable[[Ticket], str | None]) -> int:
    """Put waiting jobs back in their RQ queues, cancel their workloads, and return how many there were."""
    tickets = Tickets(link)
    given = tickets.give_back(tickets.of_queues(queues))
    cancel_workloads(link, list(filter(None, map(workload_of, given))))
    return len(given)


def submitted_as(link: Link, cluster: Cluster, ticket: Ticket) -> WorkloadId | None:
    """The workload, unfinished or lately ended, that has a ticket's key. Keys are each user's own."""
    return cluster.earlier_use(ticket.id, link.keys.account or ticket.request.get("user")) or None


def cancel_workloads(link: Link, workloads: Sequence[str]) -> None:
    sender = Sender(link)
    requests = [{"type": "workload.cancelled", "workload": job, "force": True} for job in workloads]
    for start in range(0, len(requests), TICKETS_PER_SCRIPT):
        sender.ask(requests[start : start + TICKETS_PER_SCRIPT])
