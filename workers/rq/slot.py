"""What runs in a node's warm process: RQ's own worker, less its main loop.

It claims one job at a time and watches over the horse that runs it, as `rq worker` does. So stop commands, the hard
timeout, heartbeats and crashes are handled, and all is recorded, by RQ's code.
"""

# mypy: allow-untyped-calls

import os
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from secrets import token_hex
from typing import Any, NoReturn

import redis
from rq import Queue, Worker
from rq.executions import Execution
from rq.job import Job
from rq.utils import now
from rq.worker import WorkerStatus

from ...events.transport.connection import Link, checked, connect
from ...events.transport.retry import Retrier
from .application import Application, close_databases
from .horse import Horse
from .tickets import Fields, Tickets

WORKER_TTL_S = 30  # RQ adds 60, which outlasts a warm process's idle life.
_PAUSE_S = 0.2


def perform(application: Application, url: str, cluster: str, ticket_id: str, grant: int) -> None:
    """Run and record a ticket's job. Unless that succeeds this raises, so that the workload fails too."""
    if raised := _worker(application, url, cluster).run(ticket_id, grant):
        raise type(raised, (Exception,), {})()


@cache
def _worker(application: Application, url: str, cluster: str) -> "SlotWorker":
    link = connect(url, cluster)
    worker = Retrier(link).until_done(lambda: SlotWorker(application, link))
    Retrier(link).until_done(worker.subscribe)
    signal.signal(signal.SIGINT, lambda *_: None)  # RQ's `shutdown` command. Only the node ends this process.
    signal.signal(signal.SIGTERM, worker.leave)
    return worker


class SlotWorker(Worker):
    def __init__(self, application: Application, link: Link) -> None:
        name = f"cohortq-{token_hex(8)}"
        super().__init__(**application.load(), name=name, connection=link.redis, worker_ttl=WORKER_TTL_S)
        self._application, self._link = application, link
        self._queues = {queue.name: queue for queue in self.queues}
        self._tickets = Tickets(link)
        self._retrier = Retrier(link)
        self._claim = "", 0  # The ticket and grant of the job in hand.
        self._horse: Horse | None = None
        self._raised: str | None = None
        self.get_redis_server_version()
        self.register_birth()

    def run(self, ticket_id: str, grant: int) -> str | None:
        """Returns what went wrong, as the name of an exception."""
        self._claim = ticket_id, grant
        while (begun := self._retrier.until_done(self._begin)) == "suspended":
            time.sleep(_PAUSE_S)  # Until RQ is resumed, or the bridge hands the job back.
        if isinstance(begun, str):
            return None if begun == "finished" else "NoLongerQueued"
        job, fields, execution = begun
        horse = self._hand_over(job, fields, execution)
        self.monitor_work_horse(job, self._queues[job.origin], execution)
        raised = "WorkHorseKilled" if horse.exit else horse.answer()
        if raised or self._application.fork_each_job:  # A job that failed may have left anything half done.
            horse.dismiss()
            self._horse = None
        return raised

    def _begin(self) -> tuple[Job, Fields, Execution] | str:
        claim = self._tickets.claim(*self._claim)
        if claim.fields is None:
            return claim.verdict
        job = self._restored(claim.job, claim.fields)
        return job, claim.fields, self.prepare_execution(job)

    def prepare_execution(self, job: Job) -> Execution:
        """All that RQ writes before a job, in one transaction where it takes two. Each would wait for the disk."""
        writes = self.connection.pipeline()
        execution = Execution.create(job, self.get_heartbeat_ttl(job), writes, self.name)
        job.prepare_for_execution(self.name, writes)
        writes.persist(job.key)
        self.set_state(WorkerStatus.BUSY, writes)
        self.heartbeat(pipeline=writes)
        checked(self._link.transact([command for command, _ in writes.command_stack]))
        self.executions = {execution.id: execution}
        return execution

    def _restored(self, job_id: str, fields: Fields) -> Job:
        job: Job = self.job_class(job_id, connection=self.connection, serializer=self.serializer)
        job.restore(fields)
        job.redis_server_version = self.get_redis_server_version()
        return job

    def _hand_over(self, job: Job, fields: Fields, execution: Execution) -> Horse:
        os.environ.update(RQ_WORKER_ID=self.name, RQ_JOB_ID=job.id)
        order = self._claim, job.id, fields, execution.id, execution.created_at.timestamp()
        if self._horse and not self._horse.give(*order):
            self._horse.dismiss()
            self._horse = None
        if not self._horse:
            close_databases()
            self._horse = Horse(self._perform)
            self._horse.give(*order)
        self._horse_pid = self._horse.pid
        return self._horse

    def wait_for_horse(self) -> tuple[int | None, int | None, Any]:
        assert self._horse
        self._horse.wait()
        if self._horse.exit and os.WIFSIGNALED(self._horse.exit[1]):
            time.sleep(_PAUSE_S)  # If the node is ending the whole slot, the job is to run again and not to fail.
        return self._horse.exit or (self._horse.pid, os.EX_OK, None)

    def kill_horse(self, sig: signal.Signals = signal.SIGKILL) -> None:
        if self._horse and self._horse_pid:
            self._horse.kill()

    def maintain_heartbeats(self, job: Job, execution: Execution) -> None:
        with suppress(redis.RedisError):
            super().maintain_heartbeats(job, execution)

    def leave(self, number: int, _: object) -> NoReturn:
        with suppress(redis.RedisError):
            self.register_death()
        os._exit(128 + number)

    def handle_job_failure(self, job: Job, queue: Queue, *args: Any, **kwargs: Any) -> None:
        if self._holds_claim():
            super().handle_job_failure(job, queue, *args, **kwargs)

    def cleanup_execution(self, job: Job, pipeline: Any, execution: Execution | None = None) -> None:
        """RQ calls this in each transaction that records an outcome."""
        super().cleanup_execution(job, pipeline, execution)
        self._tickets.release(self._claim[0], pipeline)
        self.set_state(WorkerStatus.IDLE, pipeline)

    def _holds_claim(self) -> bool:
        return self._retrier.until_done(lambda: self._tickets.is_claimed_by(*self._claim))

    # The rest runs in the horse.

    def _perform(
        self, claim: tuple[str, int], job_id: str, fields: Fields, execution_id: str, began_at: float
    ) -> str | None:
        self._is_horse, self._claim, self._raised = True, claim, None
        job = self._restored(job_id, fields)
        execution = Execution(execution_id, job_id, self.connection, self.name)
        execution.created_at = datetime.fromtimestamp(began_at, UTC)
        self.perform_job(job, self._queues[job.origin], execution)
        close_databases()
        return self._raised

    def prepare_job_execution(self, job: Job, remove_from_intermediate_queue: bool = False) -> None:
        """It is written already, and only this copy of the job has to know."""
        job.worker_name = self.name

    def handle_execution_ended(self, job: Job, queue: Queue, heartbeat_ttl: int) -> None:
        """An attempt that was superseded runs no callback and records nothing."""
        if not self._holds_claim():
            os._exit(os.EX_OK)
        job.ended_at = job.last_heartbeat = now()

    def handle_job_success(self, job: Job, *args: Any, **kwargs: Any) -> None:
        """Only the claim can tell whether a transaction whose reply was lost took effect."""
        repeats = job.repeats_left, job.repeat_intervals
        while True:
            with self._retrier:
                super().handle_job_success(job, *args, **kwargs)
                return
            job.repeats_left, job.repeat_intervals = repeats
            if not self._holds_claim():
                return

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        self._raised = exc_info[0].__name__
        super().handle_exception(job, *exc_info)
