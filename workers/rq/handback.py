"""Giving waiting jobs back to RQ's own queues."""

from collections.abc import Mapping, Sequence

from ...events.transport.connection import Link
from ...events.transport.streams import Sender
from .tickets import IN_SCRIPT, Tickets


def hand_back(link: Link, queues: Sequence[str], workloads: Mapping[str, str]) -> int:
    """Returns how many jobs went back. `workloads` has each ticket's, which is cancelled, as it has nothing to run."""
    tickets = Tickets(link)
    given = tickets.give_back(tickets.of_queues(queues))
    cancel_workloads(link, [workloads[ticket.id] for ticket in given if ticket.id in workloads])
    return len(given)


def cancel_workloads(link: Link, workloads: Sequence[str]) -> None:
    sender = Sender(link)
    requests = [{"type": "workload.cancelled", "workload": job, "force": True} for job in workloads]
    for start in range(0, len(requests), IN_SCRIPT):
        sender.ask(requests[start : start + IN_SCRIPT])
