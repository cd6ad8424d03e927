"""The RQ worker in a node's warm process: RQ's own, with our claims in place of its main loop.

It claims one job at a time and watches the horse that runs it, as `rq worker` does. So it is RQ's code that obeys stop
commands, enforces the hard timeout, sends heartbeats, notices crashes and records every outcome.
"""

# mypy: allow-untyped-calls

import logging
import os
import signal
import socket
import sys
import time
import zlib
from contextlib import suppress
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any, NoReturn

import redis
from rq import Queue, Retry, Worker
from rq.executions import Execution
from rq.job import Job
from rq.utils import now
from rq.worker import WorkerStatus

from ...events.errors import Refused, Unreachable
from ...events.transport.connection import Link, checked
from ...events.transport.retry import Retrier
from ..access.locate import open_cluster
from .application import Application, close_databases
from .fork_server import ForkServer
from .horse import Assignment, Horse, HorseReport, serve_jobs
from .results import PassThroughSerializer, SerializedResult, is_plain_success
from .tickets import Fields, Tickets, cancel_workloads

WORKER_TTL_S = 30  # RQ adds 60, which outlasts a warm process's idle life.
_PAUSE_S = 0.2
_REHEARSALS = 20
_TIMES = (b"created_at", b"enqueued_at", b"started_at", b"ended_at", b"last_heartbeat")  # In a job's hash.
_HORSES_TRIED = 3  # A reused horse may decline a job, and the next may have been killed while it waited.


def start_worker(application: Application) -> "SlotWorker":
    link = open_cluster()
    signal.signal(signal.SIGINT, lambda *_: None)  # RQ's `shutdown` command sends it. Only the node ends this process.
    worker = Retrier(link).until_done(lambda: SlotWorker(application, link))
    Retrier(link).until_done(worker.subscribe)
    signal.signal(signal.SIGTERM, worker.unregister_and_exit)
    return worker


class SlotWorker(Worker):
    def __init__(self, application: Application, link: Link) -> None:
        name = f"cohortq-{token_hex(8)}"
        super().__init__(**application.load(), name=name, connection=link.redis, worker_ttl=WORKER_TTL_S)
        self._application, self._link = application, link
        self._queues = {queue.name: queue for queue in self.queues}
        self._tickets = Tickets(link)
        self._retrier = Retrier(link)
        self._claim = "", 0  # The ticket and grant of the current job.
        self._horse: Horse | None = None
        self._recording_success = False
        self._report = HorseReport()  # On the current job.
        self._job_as_restored: dict[str, object] = {}
        self.get_redis_server_version()
        self.register_birth()
        if not self.log.hasHandlers():
            self.log.setLevel(logging.WARNING)  # RQ would make three records for each job, which nothing prints.
        self._rehearse()
        close_databases()
        self._fork_server = ForkServer(self._horse_main)

    def _rehearse(self) -> None:
        """Run a job that does nothing, and records nothing, often enough for Python to optimize the code involved.

        Each horse would otherwise fill the interpreter's caches anew, and so copy the pages that they are on.
        """
        if self.job_class is Job and not self._application.serializer:  # The application's code must not see it.
            fields = {
                b"data": zlib.compress(self.serializer.dumps(("os.getpid", None, (), {}))),
                b"origin": self.queues[0].name.encode(),
                b"status": b"started",
                b"created_at": now().isoformat().encode(),
            }
            for _ in range(_REHEARSALS):
                self._perform(Assignment("", 0, "rehearsal", fields, "", 0.0))

    # In the slot.

    def run(self, ticket_id: str, grant: int) -> str | None:
        """Run a ticket's job. Return None if RQ has recorded it as finished, and otherwise why not."""
        self._claim, self._stopped_job_id, self._report = (ticket_id, grant), None, HorseReport()
        while (begun := self._retrier.until_done(self._begin)) == "suspended":
            time.sleep(_PAUSE_S)  # Until RQ is resumed, or the bridge cancels this workload.
        if isinstance(begun, str):
            return self._decline(begun)
        job, fields, execution = begun
        queue, started_at = self._queues[job.origin], job.started_at
        horse = self._hand_over(job, fields, execution)
        self.monitor_work_horse(job, queue, execution)
        self._report = horse.report or self._report
        if self._report.left_to_slot:
            job.started_at = started_at  # The monitor notes a later time, when a quick job may already have ended.
            self._record_success(job, queue, execution, self._report.result)
        failure = self._report.failure or (
            None if horse.report else "WorkHorseKilled: its process ended before it did."
        )
        if not horse.goes_on:
            self._dismiss_horse()
        if failure and self._retrier.until_done(lambda: self._tickets.has_finished(ticket_id)):
            return None  # What went wrong came after RQ had recorded the job's success.
        return failure

    def _begin(self) -> tuple[Job, Fields, Execution] | str:
        """Claim the job and mark it as started, or return why it must not run."""
        claim = self._tickets.claim(*self._claim)
        if claim.fields is None:
            return claim.verdict
        job = self._restored(claim.job, claim.fields)
        return job, claim.fields, self.prepare_execution(job)

    def _decline(self, verdict: str) -> str | None:
        """What `run` returns for a job that it could not claim."""
        if verdict == "withdrawn":
            with suppress(Refused, Unreachable):  # As the bridge would have, had it noticed first.
                cancel_workloads(self._link, [os.environ["COHORTQ_JOB"]])
            return "It has left RQ's list, or has expired there."
        return None if verdict == "finished" else "Another attempt has run it, or is running it."

    def prepare_execution(self, job: Job) -> Execution:
        """Write all that RQ writes before a job. RQ takes two transactions, and each would wait for the disk."""
        writes = self.connection.pipeline()
        execution = Execution.create(job, self.get_heartbeat_ttl(job), writes, self.name)
        job.prepare_for_execution(self.name, writes)
        writes.persist(job.key)
        self.set_state(WorkerStatus.BUSY, writes)
        self.heartbeat(pipeline=writes)
        self.executions = {execution.id: execution}  # First, as a stop command may follow the write at once.
        checked(self._link.transact([command for command, _ in writes.command_stack]))
        return execution

    def _hand_over(self, job: Job, fields: Fields, execution: Execution) -> Horse:
        """Give the job to the reused horse if there is one that takes it, and otherwise to a new one."""
        os.environ.update(RQ_WORKER_ID=self.name, RQ_JOB_ID=job.id)
        assignment = Assignment(*self._claim, job.id, fields, execution.id, execution.created_at.timestamp())
        for _ in range(_HORSES_TRIED):
            self._horse = self._horse or Horse(self._fork_server)
            if self._horse.give(assignment):
                break
            self._dismiss_horse()
        else:
            raise ChildProcessError("No process could be started for it. Its stderr may say why.")
        self._horse_pid = self._horse.pid
        if self._stopped_job_id == job.id:  # The command came before there was a horse to kill.
            self.kill_horse()
        return self._horse

    def _record_success(self, job: Job, queue: Queue, execution: Execution, result: bytes | None) -> None:
        """End `perform_job` as the horse would have."""
        job.serializer = PassThroughSerializer(self.serializer)
        try:
            super()._finalize_success(job, queue, execution, None if result is None else SerializedResult(result))
        except Exception:
            self._finalize_failure(job, queue, execution, sys.exc_info())

    def _dismiss_horse(self) -> None:
        if horse := self._horse:
            self._horse = None
            horse.dismiss()

    def wait_for_horse(self) -> tuple[int | None, int | None, Any]:
        assert self._horse
        self._horse.wait()
        if self._horse.status and os.WIFSIGNALED(self._horse.status):
            time.sleep(_PAUSE_S)  # If the node is ending the whole slot, the job is to run again and not to fail.
        return self._horse.pid, self._horse.status or os.EX_OK, None

    def kill_horse(self, sig: signal.Signals = signal.SIGKILL) -> None:
        if (horse := self._horse) and self.horse_pid:
            horse.kill()

    def maintain_heartbeats(self, job: Job, execution: Execution) -> None:
        with suppress(redis.RedisError):
            super().maintain_heartbeats(job, execution)

    def unregister_and_exit(self, number: int, _: object) -> NoReturn:
        with suppress(redis.RedisError):
            self.register_death()
        os._exit(128 + number)

    # In the horse.

    def _horse_main(self, slot: socket.socket) -> None:
        self._is_horse = True
        serve_jobs(slot, self._perform, reuse=self._application.reuse_process)

    def _perform(self, assignment: Assignment) -> HorseReport:
        self._claim, self._report = (assignment.ticket_id, assignment.grant), HorseReport()
        job = self._restored(assignment.job_id, assignment.fields)
        job.worker_name = self.name
        self._job_as_restored = vars(job).copy()
        execution = Execution(assignment.execution_id, job.id, self.connection, self.name)
        execution.created_at = datetime.fromtimestamp(assignment.began_at, UTC)
        self.perform_job(job, self._queues[job.origin], execution)
        close_databases()
        return self._report

    def prepare_job_execution(self, job: Job, remove_from_intermediate_queue: bool = False) -> None:
        """Do nothing, as the slot has already made these writes in `prepare_execution`."""

    def _finalize_success(self, job: Job, queue: Queue, execution: Execution, return_value: Any) -> None:
        """Leave a plain success for the slot to record.

        A new process would have to connect to Redis and copy every page that recording touches, which takes longer than
        all the rest. Sharing the slot's connection instead would let one job spoil it for the next.
        """
        if is_plain_success(job, self._job_as_restored, return_value):
            with suppress(Exception):  # RQ has its own way with a value that can't be serialized.
                result = None if return_value is None else bytes(self.serializer.dumps(return_value))
                self._report = HorseReport(left_to_slot=True, result=result)
                return
        super()._finalize_success(job, queue, execution, return_value)

    # In whichever of the two records the outcome.

    def _restored(self, job_id: str, fields: Fields) -> Job:
        """Make a job from its hash, sparing a new horse two slow steps of RQ's: a check of types, and `strptime`."""
        serializer = self.serializer if self._application.serializer else None  # None is the default, unchecked.
        job: Job = self.job_class(job_id, connection=self.connection, serializer=serializer)
        job.restore(fields | dict.fromkeys(_TIMES, b""))
        for name in _TIMES:
            if written := fields.get(name):
                setattr(job, name.decode(), datetime.fromisoformat(written.decode()))
        job.redis_server_version = self.get_redis_server_version()
        return job

    def _holds_claim(self) -> bool:
        return self._retrier.until_done(lambda: self._tickets.is_claimed_by(*self._claim))

    def handle_execution_ended(self, job: Job, queue: Queue, heartbeat_ttl: int) -> None:
        """RQ calls this before any callback or record. An attempt that no longer holds its claim gets no further."""
        if not self._holds_claim():
            raise _ClaimLost
        job.ended_at = job.last_heartbeat = now()

    def _finalize_failure(self, job: Job, queue: Queue, execution: Execution, exc_info: Any) -> None:
        self._report = HorseReport("Another attempt has taken its place.")
        with suppress(_ClaimLost):
            super()._finalize_failure(job, queue, execution, exc_info)

    def handle_job_success(self, job: Job, *args: Any, **kwargs: Any) -> None:
        """Record a success, waiting out any outage. If a reply is lost, the claim tells whether it was recorded."""
        repeats, self._recording_success = (job.repeats_left, job.repeat_intervals), True
        try:
            while True:
                with self._retrier:
                    super().handle_job_success(job, *args, **kwargs)
                    return
                job.repeats_left, job.repeat_intervals = repeats
                if not self._holds_claim():
                    return
        finally:
            self._recording_success = False

    def handle_job_retry(self, job: Job, queue: Queue, retry: Retry, *args: Any, **kwargs: Any) -> None:
        super().handle_job_retry(job, queue, retry, *args, **kwargs)
        used_up = job.get_status(refresh=False) == "failed"
        self._report = HorseReport(
            f"It returned a Retry, {'with no retries left' if used_up else 'so RQ runs it again'}."
        )

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        self._report = HorseReport(f"It raised {exc_info[0].__name__}.")
        super().handle_exception(job, *exc_info)

    def handle_job_failure(self, job: Job, queue: Queue, *args: Any, **kwargs: Any) -> None:
        if self._stopped_job_id == job.id:
            self._report = HorseReport("RQ's stop command ended it.")
        if self._holds_claim():
            super().handle_job_failure(job, queue, *args, **kwargs)

    def cleanup_execution(self, job: Job, pipeline: Any, execution: Execution | None = None) -> None:
        """RQ calls this in each transaction that records an outcome, so the claim ends in that same transaction."""
        super().cleanup_execution(job, pipeline, execution)
        self._tickets.release(self._claim[0], pipeline, finished=self._recording_success)
        self.set_state(WorkerStatus.IDLE, pipeline)


class _ClaimLost(Exception):
    """The job's outcome is recorded already, or is another attempt's to record."""
