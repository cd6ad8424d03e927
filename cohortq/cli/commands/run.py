"""Running a job as if it were a command of this machine."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, TextIO

import click

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...projections.views.records import WorkloadRecord, runs_of
from ...projections.views.text import unhandled_warning
from ...projections.views.used import request_advice
from ...workers.access.output import Attempt, NodeAway, OutputReader
from ...workers.access.views import Views
from ..jobspec.flags import job_options
from ..jobspec.spec import JobCommand, read_job_spec
from ..options import given_cluster, json_option, url_option
from ..render.following import WaitTeller, attempt_of, exit_code, fate, label, say_jobs
from ..render.progress import show_progress
from ..render.terminal import Unwritable, notice, on_stop_signals, say
from ..requests import ask

_ADVICE_LINES = 6


@click.command(cls=JobCommand)
@job_options
@url_option
@json_option
def run(command: list[str], file: str | None, as_json: bool, **flags: Any) -> None:
    """Submit a job and follow it. Its stdout, stderr and exit code become ours, and Ctrl-C cancels it.

    An array, or a FILE of jobs, gets a progress bar and a summary. With --json, stdout has only the jobs' records.

    Example: cohortq run --gpus 1 --time 2h -- python train.py
    """
    submission = read_job_spec(command, file, flags)
    link = given_cluster(start=True)
    ids: list[str] = []
    relay = _Relay(link, sys.stderr if as_json else sys.stdout)
    try:
        with _signals_put_off():
            ids, notices = submission.send(link)
        waits = WaitTeller(link, notices)
        if submission.from_file or submission.jobs[0].keys() & {"array", "each"}:
            records = show_progress(link, ids, waits, notice if as_json else say)
        else:
            records = [relay.follow(ids[0], waits)]
    except _Stopped as stopped:
        on_stop_signals(signal.SIG_DFL)
        _cancel(link, ids)
        relay.finish()
        raise SystemExit(128 + stopped.number) from None
    _advise(records)
    if as_json:
        say_jobs(records)
    raise SystemExit(next(filter(None, map(exit_code, records)), 0))


def _advise(records: Sequence[WorkloadRecord]) -> None:
    """Say which requests were far off what the jobs used."""
    lines = (f"cohortq: {label(record)} {advice}" for record in records for advice in request_advice(record))
    for line in islice(lines, _ADVICE_LINES):
        notice(line)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, _: object = None) -> None:
    raise _Stopped(number)


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """Delay a first Ctrl-C until the block ends, as a job can't be cancelled before its id is known."""
    received = []

    def put_off(number: int, _: object) -> None:
        received.append(number)
        on_stop_signals(signal.SIG_DFL)

    on_stop_signals(put_off)
    yield
    on_stop_signals(_stop)
    if received:
        _stop(received[0])


def _cancel(link: Link, ids: Sequence[str]) -> None:
    # Last first, so that none fails for a dependency that was cancelled before it.
    requests = [{"type": "workload.cancelled", "workload": workload_id} for workload_id in reversed(ids)]
    if [receipt for receipt in ask(link, requests) if not receipt.keys() & {"error", "notices"}]:
        notice(f"Cancelled job {ids[0]}." if len(ids) == 1 else "Cancelled the jobs that had not ended.")


class _Relay:
    """Passes on the output of one job's attempts, in turn, with a thread for each rank."""

    def __init__(self, link: Link, stdout: TextIO) -> None:
        self._link, self._stdout = link, stdout
        self._unwritable: Unwritable | None = None
        self._threads: dict[Attempt, threading.Thread] = {}
        self._latest = 0  # The number of the attempt whose node is still waited for, if it doesn't answer.

    def follow(self, workload_id: str, waits: WaitTeller) -> WorkloadRecord:
        attempts = 1
        for record in Views(self._link).follow(workload_id):
            self._latest = record["attempts"]  # Even if it was lost, as it goes on if its node is back in time.
            for run in runs_of(record):
                if run["attempt"] > attempts:
                    self._join()
                    attempts = run["attempt"]
                    waits.start_over()
                    why = f" The last one ended: {record['reason'].rstrip('.')}." if record["reason"] else ""
                    notice(f"{label(record)} starts attempt {attempts}, on {run['node']}.{why}")
                if (attempt := attempt_of(record, run)) not in self._threads:
                    self._threads[attempt] = threading.Thread(
                        target=self._copy, args=(run["node"], attempt, record["submission"].get("owner")), daemon=True
                    )
                    self._threads[attempt].start()
            if record["state"] == "pending" and "waits" in record:
                waits.tell(record)
        self.finish()
        if self._unwritable:
            raise self._unwritable
        if record["state"] != "succeeded" and not _exited_by_itself(record):
            notice(f"cohortq: {fate(record)}")
        elif cause := unhandled_warning(record):
            notice(f"cohortq: {label(record)} failed: {cause}")
        return record

    def finish(self) -> None:
        """Wait for the last output of a job that has ended."""
        self._latest = 0
        self._join()

    def _join(self) -> None:
        for thread in self._threads.values():
            thread.join()

    def _copy(self, node: str, attempt: Attempt, owner: str | None) -> None:
        stdout, stderr = (partial(_write, stream.fileno()) for stream in (self._stdout, sys.stderr))
        with OutputReader(self._link, owner=owner) as reader:
            while True:
                try:
                    return reader.copy(node, attempt, stdout, stderr, follow=True)
                except Refused as error:
                    return notice(f"cohortq: {error}")
                except NodeAway:
                    if attempt.number != self._latest:
                        return notice(f"cohortq: {node} doesn't answer, so some of the output may be missing.")
                except Unwritable as error:  # Cancel the job, as a local command ends when its output can't be written.
                    self._unwritable = error
                    list(ask(self._link, [{"type": "workload.cancelled", "workload": attempt.workload}]))
                    return None


def _write(descriptor: int, chunk: bytes) -> None:
    """Unbuffered, so that output shows as it comes."""
    try:
        while chunk:
            chunk = chunk[os.write(descriptor, chunk) :]
    except OSError as error:
        raise Unwritable(error) from None


def _exited_by_itself(record: WorkloadRecord) -> bool:
    """Whether the job failed by its own exit code. That needs no message from us, as with a local command."""
    if record["state"] != "failed" or not record["exit_code"] or not record["ended_runs"]:
        return False
    return not record["ended_runs"][-1].keys() & {"ending", "rank"}
