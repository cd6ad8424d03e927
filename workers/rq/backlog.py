"""Reading one of RQ's lists, to find the jobs that need a ticket and the tickets whose jobs have gone.

RQ pushes only to the two ends of a list, so new jobs are found by reading from each end up to the first job that has a
ticket. That costs the same however many wait, and shows which were put `at_front`. A job can leave from anywhere, and
nothing says which did, so now and then the whole list is compared with its tickets.
"""

import time
from collections import deque
from typing import NamedTuple

from rq import Queue

from .tickets import Tickets, in_batches

COMPARED_PER_S = 5000  # A longer list is compared less often, so that the cost stays the same.
_COMPARED_ANYWAY_S = 60  # Until then, a list that has as many jobs as waiting tickets is taken to agree with them.
_FIRST_READ = 32


class NewJobs(NamedTuple):
    """Neighbours in a list that have no tickets, in order."""

    ids: list[str]
    lead: int = 0  # If they are to overtake others, the lead of the last. Each one before it leads by one more.


class Backlog:
    def __init__(self, queue: Queue, tickets: Tickets) -> None:
        self.queue, self._tickets = queue, tickets
        self._found: deque[NewJobs] = deque()
        self._compared_at = time.monotonic()

    def next_batch(self) -> NewJobs | None:
        """Return some jobs that need tickets, or None if there are none."""
        if not self._found:
            self._read_ends()
        return self._found.popleft() if self._found else None

    def _read_ends(self) -> None:
        behind, ticketed = self._read_end(front=False)
        if ticketed:
            in_front, ticketed = self._read_end(front=True)
            if not ticketed:  # The jobs between have just started, so this is the whole list.
                behind = in_front
            elif in_front:
                self._note(in_front, lead=self._tickets.lead_of(self.queue, ticketed) + 1)
        self._note(behind)

    def _read_end(self, *, front: bool) -> tuple[list[str], str | None]:
        """Return the jobs without tickets at one end, in the list's order, and the job with one next to them."""
        length = _FIRST_READ
        while True:
            inwards = self.queue.get_job_ids(0, length) if front else self.queue.get_job_ids(-length)[::-1]
            count = self._tickets.count_unticketed(self.queue, inwards)
            if count < length:
                new = inwards[:count]
                return new if front else new[::-1], inwards[count] if count < len(inwards) else None
            length *= 8

    def _note(self, ids: list[str], lead: int = 0) -> None:
        following = len(ids)
        for batch in in_batches(ids):
            following -= len(batch)
            self._found.append(NewJobs(list(batch), lead and lead + following))

    def compare(self) -> tuple[list[str], list[str]]:
        """If it is time to, return the ids of the waiting tickets whose jobs are in the list, and of the others.

        This also finds the jobs that need tickets but lie between two that have them, as when a preempted job was put
        back just after another was put `at_front`. Those in the front half of the list overtake the others.
        """
        job_count, ticket_count = self._tickets.counts(self.queue)
        interval_s = job_count / COMPARED_PER_S + (_COMPARED_ANYWAY_S if job_count == ticket_count else 0)
        if time.monotonic() < self._compared_at + interval_s:
            return [], []
        waiting, ids = self._tickets.waiting(self.queue), self.queue.job_ids
        self._compared_at = time.monotonic()
        ticketed = [place for place, job in enumerate(ids) if job in waiting]
        if ticketed and not self._found:
            between = [place for place in range(ticketed[0], ticketed[-1]) if ids[place] not in waiting]
            self._note([ids[place] for place in between if 2 * place < len(ids)], lead=1)
            self._note([ids[place] for place in between if 2 * place >= len(ids)])
        listed = [waiting.pop(job) for job in ids if job in waiting]
        return listed, list(waiting.values())
