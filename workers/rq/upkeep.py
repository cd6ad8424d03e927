"""What `rq worker` does between jobs. The bridge does it in a fork, as loading a job can run the application's code."""

import logging
import multiprocessing
from collections.abc import Callable
from typing import Any

from rq import Queue, Worker
from rq.job import JobStatus
from rq.scheduler import RQScheduler
from rq.utils import now

from ...events.log import Outcome
from .application import close_databases
from .tickets import Ticket, Tickets

logger = logging.getLogger(__name__)

_CHORE_TIMEOUT_S = 300.0


def run_in_fork(chore: Callable[..., object], *args: Any) -> None:
    """Run a function in a forked process, and wait for it. If it fails, it prints why and is tried again when due."""
    close_databases()
    process = multiprocessing.get_context("fork").Process(target=chore, args=args, daemon=True)
    process.start()
    process.join(_CHORE_TIMEOUT_S)
    process.kill()


def has_due_jobs(queue: Queue) -> bool:
    return bool(queue.scheduled_job_registry.get_jobs_to_schedule(chunk_size=1))


def enqueue_due_jobs(worker: Worker) -> None:
    """Run one tick of RQ's scheduler. Its locks are held for that tick only, so a killed bridge blocks no other."""
    classes = {name: getattr(worker, name) for name in ("job_class", "queue_class", "serializer")}

    class Scheduler(RQScheduler):
        connection = worker.connection  # The client that it would build itself doesn't follow Sentinel.

    scheduler: Any = Scheduler(worker.queues, worker.connection, logging_level="WARNING", **classes)
    scheduler.acquire_locks()
    try:
        scheduler.enqueue_scheduled_jobs()
    finally:
        scheduler.release_locks()


def record_endings(worker: Worker, tickets: Tickets, endings: list[tuple[Ticket, Outcome, str]]) -> None:
    """Record in RQ the jobs that no slot recorded, as their workloads were refused, cancelled or ended by a node."""
    for ticket, outcome, reason in endings:
        with tickets.lock(ticket):  # Every bridge of its queue sees the same ending.
            if status := tickets.take_out(ticket):
                _record(worker, ticket, status, outcome, reason)
            tickets.drop([ticket])


def _record(worker: Worker, ticket: Ticket, status: str, outcome: Outcome, reason: str) -> None:
    queue = next(queue for queue in worker.queues if queue.name == ticket.queue)
    if job := queue.fetch_job(ticket.job):
        logger.warning("RQ job %s %s: %s", job.id, "was cancelled" if outcome == "cancelled" else "failed", reason)
        job.ended_at = now()
        execution = next(iter(job.get_executions()), None)
        if outcome != "cancelled":
            worker.handle_job_failure(job, queue, exc_string=f"cohortq: {reason}", execution=execution)
        elif status == JobStatus.STARTED and execution:
            worker._stopped_job_id = job.id
            worker._handle_stopped_job(job, queue, execution)
        else:
            job.cancel()
