"""Giving waiting jobs back to RQ's own queues."""

from collections.abc import Mapping, Sequence

from ...events.transport.connection import Link
from ...events.transport.streams import Sender
from .tickets import TICKETS_PER_SCRIPT, Tickets


def hand_back(link: Link, queues: Sequence[str], workloads: Mapping[str, str]) -> int:
    """Put waiting jobs back in their RQ queues, cancel their workloads, and return how many there were.

    `workloads` maps a ticket's id to its workload's.
    """
    tickets = Tickets(link)
    given = tickets.give_back(tickets.of_queues(queues))
    cancel_workloads(link, [workloads[ticket.id] for ticket in given if ticket.id in workloads])
    return len(given)


def cancel_workloads(link: Link, workloads: Sequence[str]) -> None:
    sender = Sender(link)
    requests = [{"type": "workload.cancelled", "workload": job, "force": True} for job in workloads]
    for start in range(0, len(requests), TICKETS_PER_SCRIPT):
        sender.ask(requests[start : start + TICKETS_PER_SCRIPT])
